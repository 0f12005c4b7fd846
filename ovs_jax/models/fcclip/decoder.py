"""FC-CLIP's trainable part: a deformable pixel decoder and a mask-pooling query decoder."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, DTypeLike, Float, ndarray
from ovs_jax.models.layers import Conv, Linear, MlpHead, Norm, feed_forward, unit_normal
from ovs_jax.models.mask2former.decoder import QueryDecoder
from ovs_jax.models.mask2former.family import INITIAL_SCALE
from ovs_jax.models.mask2former.pyramid import PixelDecoderConfig
from ovs_jax.ops.blocks import compute_sine_positions, pool_by_mask, project_to_float32
from ovs_jax.ops.linear import add
from ovs_jax.ops.resize import resize
from ovs_jax.ops.sampling import deformable_attention

_SAMPLES = 4
Grids = tuple[tuple[int, int], ...]


def _split_levels(
    tokens: Float[Array, "tokens ..."], grids: Grids
) -> list[Float[Array, "_ _ ..."]]:
    parts = jnp.split(tokens, np.cumsum([rows * cols for rows, cols in grids[:-1]]))
    return [x.reshape(*grid, *x.shape[1:]) for x, grid in zip(parts, grids, strict=True)]


def _init_sampling_offsets(heads: int, levels: int) -> Float[ndarray, "heads levels samples 2"]:
    """Returns one direction per head, at distances of 1 to `_SAMPLES` cells."""
    angles = 2 * np.pi * np.arange(heads) / heads
    steps = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    steps /= np.abs(steps).max(axis=1, keepdims=True)
    return steps[:, None, None] * np.ones((levels, 1, 1)) * np.arange(1, _SAMPLES + 1)[:, None]


class DeformableAttention(nn.Module):
    """Each token attends to `_SAMPLES` points per feature level, at predicted offsets."""

    heads: int
    grids: Grids
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Array, positions: Array) -> Float[Array, "tokens channels"]:
        (tokens, width), query = x.shape, add(x, positions)
        initial = _init_sampling_offsets(self.heads, len(self.grids))
        shape, size = initial.shape, initial.size
        weight = self.param("sampling_offsets.weight", nn.initializers.zeros, (size, width))
        bias = self.param("sampling_offsets.bias", lambda _: jnp.float32(initial.ravel()))
        offsets = (project_to_float32(query, weight, self.dtype) + bias).reshape(tokens, *shape)
        sizes = np.array(self.grids, np.float32)[:, ::-1]
        centres = np.vstack([(np.indices(g).reshape(2, -1).T + 0.5) / g for g in self.grids])
        points = centres[:, None, None, None, ::-1].astype(np.float32) + offsets / sizes[:, None]

        logits = Linear(size // 2, self.dtype, gain=0, name="attention_weights")(query)
        logits = logits.astype(jnp.float32).reshape(tokens, self.heads, -1)
        weights = jax.nn.softmax(logits).reshape(points.shape[:-1])
        values = Linear(width, self.dtype, name="value_proj")(x).reshape(tokens, self.heads, -1)
        output = deformable_attention(_split_levels(values, self.grids), points, weights)
        return Linear(width, self.dtype, name="output_proj")(output.reshape(tokens, width))


class PixelDecoder(nn.Module):
    """Returns the feature levels at strides 32, 16 and 8, and the mask features at stride 4."""

    config: PixelDecoderConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> tuple[list[Array], Float[Array, "_ _ channels"]]:
        config, dtype, width = self.config, self.dtype, self.config.width
        finest, *coarse = maps
        grids = tuple((x.shape[0], x.shape[1]) for x in coarse[::-1])
        embeddings = self.param("transformer.level_embed", unit_normal, (len(grids), width))
        positions = jnp.concat(
            [compute_sine_positions(*g, width) + x for g, x in zip(grids, embeddings, strict=True)]
        )
        levels = []
        for i, x in enumerate(coarse[::-1]):
            x = Conv(width, dtype=dtype, name=f"input_proj.{i}.0")(x)
            levels.append(Norm(groups=config.groups, name=f"input_proj.{i}.1")(x))
        x = jnp.concat([level.reshape(-1, width) for level in levels])
        for i in range(config.layers):
            name = f"transformer.encoder.layers.{i}"
            attend = DeformableAttention(config.heads, grids, dtype, name=f"{name}.self_attn")
            x = Norm(name=f"{name}.norm1")(x + attend(x, positions))
            x = feed_forward(x, config.hidden, dtype, name, "norm2")

        levels = _split_levels(x, grids)
        x = Conv(width, dtype=dtype, groups=config.groups, name="adapter_1")(finest)
        x += resize(levels[-1], x.shape[:2])
        x = nn.relu(Conv(width, 3, padding=1, dtype=dtype, groups=config.groups, name="layer_1")(x))
        return levels, Conv(width, dtype=dtype, name="mask_features")(x)


class Predictor(QueryDecoder):
    """Computes a class embedding from a query and the mean of the features in its mask."""

    @nn.nowrap
    def create_embedder(self, pixels: Array) -> Callable[[Array, Array], Array]:
        width = pixels.shape[-1]
        self.param("logit_scale", nn.initializers.constant(INITIAL_SCALE), ())
        norm, linear = Norm(name="_mask_pooling_proj.0"), Linear(width, name="_mask_pooling_proj.1")
        head = MlpHead(width, self.config.dim, name="class_embed")
        pool = functools.partial(pool_by_mask, x=pixels, dtype=self.dtype)
        return lambda states, logits: head(linear(norm(pool(logits > 0))) + states)
