"""The decoder of `siglip`, which grows masks from seed pixels and embeds them with SigLIP.

A few hundred images cannot train learned queries, so the decoder starts from pretrained features.
Pixel embeddings come from DINOv2, seeds from farthest point sampling, and a seed's initial mask
from cosine similarity. A mask's embedding is its pooled SigLIP features plus a learned correction.

COCO's segments are whole objects. To support object parts, each proposal also has assignment
weights: a soft partition of the image by similarity of appearance to the seeds. They contribute
half of the pooled features, and weight the proposals in the semantic result.
"""

import dataclasses
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.device import get_activation_dtype
from ovs_jax.core.types import Array, DTypeLike, Float, Int, UInt8, ndarray
from ovs_jax.models.interface import Proposals
from ovs_jax.models.layers import Block, Conv3x3, LayerNorm, Linear, TransformerConfig, gelu_tanh
from ovs_jax.ops.linear import add, contract, einsum, normalize
from ovs_jax.ops.reductions import softmax_over_maps
from ovs_jax.ops.resize import from_patches, gather_neighbours, resize, to_patches
from ovs_jax.ops.sampling import sample_farthest_points

CELL = 16
"""The side of a DINOv2 patch, in canvas pixels."""

STRIDE = 4
"""The side of a mask pixel, in canvas pixels."""

SEED_STEP = 2
"""The stride of the seeds and the intermediate masks, in mask pixels."""

_FACTOR = CELL // STRIDE  # The upsampling factor from patches to mask pixels.

_ASSIGNMENT_OFFSET = np.array([0.3, 0, 0, 0])  # Lowers the sharpness of the assignment kernels.

_MEAN_FRACTION = 0.5
"""The fraction of the mean patch that is subtracted, since all patches encode the main subject.

It is not learned: training would move it into the correction, which harms unseen classes.
"""


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """The decoder's sizes.

    Attributes:
        width: Channels of the patch features and the queries.
        guide: Channels of the image features that guide the upsampling.
        embedding: Channels of the pixel embeddings for masks.
        appearance: Channels of the pixel embeddings for assignment weights.
        proposals: Masks per image. No parameter depends on this.
        training_proposals: Masks per image during training.
        rounds: Refinement iterations per mask.
        clues: How many of the last channels of `Features.cells` form the auxiliary features.
    """

    width: int = 192
    guide: int = 24
    embedding: int = 48
    appearance: int = 48
    proposals: int = 96
    training_proposals: int = 64
    rounds: int = 2
    clues: int = 384


class Features(NamedTuple):
    """The frozen encoders' output.

    Attributes:
        canvas: The image.
        cells: DINOv2's patch tokens from several blocks, concatenated with the deepest last.
        patches: SigLIP's patch tokens, each passed through the pooling head, on SigLIP's grid.
    """

    canvas: UInt8[Array, "height width 3"]
    cells: Float[Array, "rows cols channels"]
    patches: Float[Array, "_ _ dim"]


class AuxiliaryOutputs(NamedTuple):
    """The outputs that only the loss uses.

    Attributes:
        seeds: Each proposal's index into the flattened seed grid.
        seed_iou_logits: The logit of the IoU predicted for each seed's mask.
        auxiliary_mask_logits: The mask logits before each refinement, on the seed grid.
        correction: The learned offset to each proposal's unit SigLIP embedding.
    """

    seeds: Int[Array, " proposals"]
    seed_iou_logits: Float[Array, " proposals"]
    auxiliary_mask_logits: list[Float[Array, "proposals pixels"]]
    correction: Float[Array, "proposals dim"]


class MaskKernels(NamedTuple):
    """Masks as cosine similarity to `direction`, minus a squared distance from `centre`."""

    direction: Float[Array, "proposals embedding"]
    centre: Float[Array, "proposals 2"]
    shape: Float[Array, "proposals 4"]  # Sharpness, threshold, and vertical and horizontal decay.

    def compute_logits(self, pixels: Array, coords: Array) -> Float[Array, "proposals pixels"]:
        sharpness = 14 * jnp.exp(self.shape[:, :1])
        threshold = 0.55 + 0.25 * self.shape[:, 1:2]
        decay = 4 * jnp.exp(2 * self.shape[:, 2:].clip(-4, 3))
        if pixels.dtype != jnp.float32:  # Coordinates need float32, so they are added separately.
            vectors = pixels.reshape(-1, pixels.shape[-1])
            cosines = einsum("qc,pc->qp", self.direction, vectors, pixels.dtype)
            rows, cols = (
                decay[:, i, None] * (coords[..., i].ravel() - self.centre[:, i, None]) ** 2
                for i in range(2)
            )
            return sharpness * (cosines - threshold) - rows - cols
        # The squared distance is expanded, so that the whole mask is one matrix product.
        bias = -sharpness * threshold - jnp.sum(decay * self.centre**2, axis=1, keepdims=True)
        left = jnp.concat([sharpness * self.direction, 2 * decay * self.centre, -decay], axis=1)
        right = jnp.concat([pixels, coords, coords**2], axis=-1)
        return einsum("qc,pc->qp", left, right.reshape(-1, left.shape[1])) + bias


def _get_centres(rows: int, cols: int) -> Float[ndarray, "rows cols 2"]:
    """Returns cell centres relative to the canvas centre, scaled to a canvas area of 1."""
    centres = np.indices((rows, cols)).transpose(1, 2, 0) + 0.5 - np.array([rows, cols]) / 2
    return (centres / np.sqrt(rows * cols)).astype(np.float32)


def _average(weights: Float[Array, "proposals pixels"], x: Array) -> Float[Array, "proposals _"]:
    """Returns weighted means of `x`, multiplied in its dtype."""
    sums = einsum("qp,pc->qc", weights, x.reshape(-1, x.shape[-1]), x.dtype)
    return sums / (weights.astype(x.dtype).sum(axis=1, keepdims=True, dtype=jnp.float32) + 1e-12)


def _compute_coverage(masks: Array, cells: Array) -> Float[Array, "proposals cells"]:
    """Returns the fraction of each cell of the coarser map `cells` that each mask covers."""
    fractions = resize(masks.astype(cells.dtype).transpose(1, 2, 0), cells.shape[:2], "area")
    return fractions.reshape(-1, len(masks)).T


class Trunk(nn.Module):
    """Fuses the features of both encoders on DINOv2's grid."""

    width: int

    @nn.compact
    def __call__(self, features: Features) -> Float[Array, "rows cols width"]:
        grid, dtype = features.cells.shape[:2], features.cells.dtype
        x = 0.4 * Linear(self.width, dtype, name="cells")(features.cells)  # Input RMS is about 2.5.
        patches = Linear(self.width, dtype, gain=0.3, name="patches")(features.patches)
        patches = resize(patches, grid)
        x = add(x, patches + Linear(self.width, name="places")(_get_centres(*grid)))
        for i in range(2):
            y = Conv3x3(self.width // 2, dtype, name=f"conv_{i}")(LayerNorm(name=f"norm_{i}")(x))
            x += Linear(self.width, dtype, gain=0.1, name=f"out_{i}")(gelu_tanh(y))
        return LayerNorm(name="norm")(x)


class Upsampler(nn.Module):
    """Guided upsampling: each pixel attends to the nine nearest cells by image similarity."""

    config: DecoderConfig

    @nn.compact
    def __call__(self, x: Float[Array, "_ _ width"], features: Features) -> tuple[Array, Array]:
        """Returns each mask pixel's unit embeddings for masks and for assignment weights."""
        rows, cols = x.shape[:2]
        width, dtype = self.config.guide, x.dtype
        linear = functools.partial(Linear, dtype=dtype)
        colours = linear(width, name="colours")(to_patches(features.canvas / 64 - 2, STRIDE))
        layout = from_patches(linear(_FACTOR**2 * width, gain=0.1, name="layout")(x), _FACTOR)
        guide = colours + Conv3x3(width, dtype, gain=0.5, name="edges")(gelu_tanh(colours + layout))

        queries = to_patches(guide, _FACTOR).reshape(rows, cols, _FACTOR**2, width)
        keys = queries.mean(axis=2) + linear(width, gain=0.1, name="key")(x)
        keys = gather_neighbours(keys, "edge")
        similarity = einsum("yxpc,yxnc->yxpn", queries, keys, dtype)
        similarity -= 0.5 * jnp.sum(keys.astype(jnp.float32) ** 2, axis=-1)[:, :, None]
        neighbours = 3 * _get_centres(3, 3).reshape(-1, 2)
        offsets = _get_centres(_FACTOR, _FACTOR).reshape(-1, 1, 2) - neighbours
        decay = -jnp.exp(self.param("nearness", nn.initializers.constant(0.7), ()))
        weights = jax.nn.softmax(similarity / width**0.5 + decay * np.sum(offsets**2, axis=-1))

        def upsample(cells: Array, name: str) -> Array:
            blended = contract("yxpn,yxnc->yxpc", weights, gather_neighbours(cells, "edge"), dtype)
            detail = linear(cells.shape[-1], gain=0.1, name=name)(gelu_tanh(guide))
            pixels = from_patches(blended.reshape(rows, cols, -1), _FACTOR) + detail
            return normalize(pixels).astype(dtype)

        # Appearance stays near a random projection of DINOv2, which distinguishes object parts.
        raw = 0.4 * linear(self.config.appearance, name="raw")(features.cells)
        raw = jax.lax.stop_gradient(raw - raw.mean(axis=(0, 1)))
        appearance = raw + 0.3 * linear(self.config.appearance, gain=0, name="appearance")(x)
        embedding = linear(self.config.embedding, name="embedding")(x)
        return upsample(embedding, "embedding_detail"), upsample(appearance, "appearance_detail")


class MaskEmbedder(nn.Module):
    """Embeds masks in SigLIP's text embedding space."""

    width: int

    @nn.compact
    def __call__(
        self,
        masks: Float[Array, "proposals rows cols"],
        assignments: Float[Array, "proposals rows cols"],
        queries: Float[Array, "proposals width"],
        features: Features,
    ) -> tuple[Float[Array, "proposals _"], ...]:
        """Returns each mask's unit SigLIP embedding, its correction, and its DINOv2 features."""
        patches, cells = features.patches, features.cells
        saliency = Linear(1, gain=0, name="salience")(patches).reshape(-1)
        by_mask, by_assignment = (
            _average(_compute_coverage(region, patches) ** 2 * jnp.exp(saliency), patches)
            for region in (masks, assignments)
        )
        pooled = (by_mask + by_assignment) / 2
        embeddings = normalize(pooled - _MEAN_FRACTION * patches.mean((0, 1), dtype=jnp.float32))

        dino_features = _average(_compute_coverage(assignments, cells) ** 2, cells)
        inputs = [jax.nn.standardize(pooled), jax.nn.standardize(dino_features), queries]
        hidden = Linear(self.width, name="clues")(jnp.concat(inputs, axis=1))
        hidden += Linear(self.width, gain=0.1, name="mix")(gelu_tanh(hidden))
        dim = patches.shape[-1]
        correction = Linear(dim, gain=0, name="correction")(hidden) * 0.1 / dim**0.5
        return embeddings, correction, dino_features


class Decoder(nn.Module):
    """Predicts mask proposals. Per-pixel arrays are `dtype` activations; the others are float32."""

    config: DecoderConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, features: Features, *, training: bool = False
    ) -> tuple[Proposals, AuxiliaryOutputs]:
        config = self.config
        features = Features(*(x.astype(get_activation_dtype(self.dtype)) for x in features))
        x = Trunk(config.width, name="trunk")(features)
        fine, fine_appearance = Upsampler(config, name="upsampler")(x, features)
        fine_coords = _get_centres(*fine.shape[:2])
        grid = fine[::SEED_STEP, ::SEED_STEP].shape[:2]
        pixels, appearance, coords = (
            y[::SEED_STEP, ::SEED_STEP].reshape(-1, y.shape[-1])
            for y in (fine, fine_appearance, fine_coords)
        )

        seed_logits = resize(Linear(1, gain=0, name="cell_promise")(x), grid).reshape(-1)
        seed_logits += Linear(1, gain=0, name="pixel_promise")(pixels)[:, 0]
        priority = jax.lax.stop_gradient(jax.nn.sigmoid(seed_logits) ** 0.5)
        points = jax.lax.stop_gradient(jnp.hstack([pixels, 0.6 * appearance, 0.7 * coords]))
        count = config.training_proposals if training else config.proposals
        seeds = sample_farthest_points(points.astype(x.dtype), priority, count)

        row, col = (index * SEED_STEP // _FACTOR for index in jnp.divmod(seeds, grid[1]))
        queries = x[row, col].astype(jnp.float32)
        queries += Linear(config.width, name="seed")(jnp.hstack([pixels[seeds], appearance[seeds]]))
        origin = jnp.asarray(coords)[seeds]
        kernels = MaskKernels(pixels[seeds], origin, 0.2 * Linear(4, gain=0, name="shape")(queries))

        mask_logits = []
        block = TransformerConfig(config.width, depth=1, heads=4, hidden=2 * config.width)
        for i in range(config.rounds):
            mask_logits.append(kernels.compute_logits(pixels, coords))
            masks = jax.lax.stop_gradient(jax.nn.sigmoid(mask_logits[-1]))
            mean_pixel = _average(masks, pixels)
            centre = _average(masks, coords)
            spread = jnp.abs(_average(masks, coords**2) - centre**2) ** 0.5
            area = 0.3 * jnp.log(masks.mean(axis=1, keepdims=True) + 1e-4)
            content = _average(_compute_coverage(masks.reshape(-1, *grid), x), x)
            summary = [content, 4 * mean_pixel, 4 * centre, 8 * (centre - origin), 8 * spread, area]
            queries += Linear(config.width, name=f"summary_{i}")(jnp.concat(summary, axis=1))
            queries = LayerNorm(name=f"norm_{i}")(Block(block, name=f"block_{i}")(queries))
            rotation = 0.05 * Linear(config.embedding, gain=0, name=f"turn_{i}")(queries)
            kernels = MaskKernels(
                normalize(kernels.direction + mean_pixel + rotation),
                centre + 0.02 * Linear(2, gain=0, name=f"shift_{i}")(queries),
                kernels.shape + 0.2 * Linear(4, gain=0, name=f"shape_{i}")(queries),
            )

        logits = kernels.compute_logits(fine, fine_coords).reshape(-1, *fine.shape[:2])
        shape = 0.3 * jnp.tanh(Linear(4, gain=0, name="home")(queries)) * np.array([1, 3, 1, 1])
        assignment_kernels = MaskKernels(appearance[seeds], origin, shape - _ASSIGNMENT_OFFSET)
        affinity = assignment_kernels.compute_logits(fine_appearance, fine_coords)
        affinity = affinity.reshape(logits.shape)
        # Clipped at 1, the mask logit excludes outside pixels without ranking those inside.
        assignments = softmax_over_maps(affinity + jnp.minimum(logits, 1))

        coarse = np.s_[:, ::SEED_STEP, ::SEED_STEP]
        regions = jax.lax.stop_gradient((jax.nn.sigmoid(logits[coarse]), assignments[coarse]))
        embedder = MaskEmbedder(config.width, name="namer")
        embeddings, correction, dino_features = embedder(*regions, queries, features)
        iou = jax.nn.sigmoid(Linear(1, gain=0, name="quality")(queries)[:, 0])
        auxiliary_features = normalize(dino_features[:, -config.clues :])
        embeddings = normalize(embeddings + correction)[:, None]
        proposals = Proposals(logits, embeddings, auxiliary_features, assignments, iou)
        return proposals, AuxiliaryOutputs(seeds, seed_logits[seeds], mask_logits, correction)
