"""SAN's implementation of `Family`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Float, Int, Params
from ovs_jax.data.augment import augment_scale_jitter, jitter_colours
from ovs_jax.data.sample import Sample
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.models.interface import Encoded, PaddedImage, TrainConfig, Weights
from ovs_jax.models.layers import TransformerConfig, apply_module, gelu_erf, init_module, quick_gelu
from ovs_jax.models.mask2former.decoder import DecoderLayerOutput
from ovs_jax.models.mask2former.family import INITIAL_SCALE, Published, PublishedConfig
from ovs_jax.models.san.clip import ClipConfig, Extractor, RecognitionHead
from ovs_jax.models.san.side import SideConfig, SideNetwork
from ovs_jax.models.text import prompts
from ovs_jax.models.text.clip import TextConfig
from ovs_jax.ops.linear import normalize
from ovs_jax.ops.resize import max_pool
from ovs_jax.postprocessing.mask2former import MaskPostprocessor

EXTRACTOR, HEAD, SIDE = "clip_visual_extractor", "clip_rec_head", "side_adapter_network"
SCALE, VOID = "ov_classifier.logit_scale", "ov_classifier.bg_embed"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SanConfig(PublishedConfig):
    clip: ClipConfig
    side: SideConfig


def _configure_clip(width: int, depth: int) -> TransformerConfig:
    return TransformerConfig(width, depth, width // 64, 4 * width, quick_gelu, epsilon=1e-5)


B16 = SanConfig(
    clip=ClipConfig(_configure_clip(768, 12), head_depth=3, patch=16, grid=14, input_scale=0.5),
    side=SideConfig(TransformerConfig(240, depth=8, heads=6, hidden=960, activation=gelu_erf)),
    text=TextConfig(_configure_clip(512, 12), dim=512),
    templates=prompts.VILD_TEMPLATES,
    edges=(640, 2560),
    crop=640,
    recipe=TrainConfig(
        steps=10_000,
        batch_size=4,
        learning_rate=1e-4,
        weight_decay=1e-4,
        clip_norm=0.01,
        schedule="polynomial",
        beta2=0.999,
        undecayed=r"pos_embed|query_embed|\.norm\d",
    ),
)
L14 = dataclasses.replace(
    B16,
    clip=ClipConfig(_configure_clip(1024, 24), head_depth=6, patch=14, grid=24, input_scale=0.7),
    text=TextConfig(_configure_clip(768, 12), dim=768),
)


class Features(NamedTuple):
    """The frozen encoder's output.

    Attributes:
        canvas: The image, which is also the side network's input.
        fused: CLIP's patch tokens at four evenly spaced depths, for the side network.
        contexts: CLIP's tokens at the input of each block of the `RecognitionHead`.
    """

    canvas: PaddedImage
    fused: list[Float[Array, "rows cols channels"]]
    contexts: list[Float[Array, "tokens channels"]]


def _select_fused(grid: tuple[int, ...], tokens: list[Array]) -> list[Array]:
    return [x[1:].reshape(*grid, -1) for x in tokens[:: len(tokens) // 3]]


class San(Published):
    """A side network predicts masks, and biases the attention of a frozen CLIP to classify them."""

    config: SanConfig
    tasks = ("semantic",)
    text_prefix = "ov_classifier"
    base_rules = MaskPostprocessor()
    by_class = True

    def create_modules(self, config: SanConfig, dtype: str) -> None:
        self.extractor = Extractor(config.clip, dtype)
        self.head = RecognitionHead(config.clip, config.text.dim, dtype)
        clip_heads = config.clip.transformer.heads
        self.side = SideNetwork(config.side, clip_heads, dtype, self.options.exact)

    @property
    def query_count(self) -> int:
        return self.config.side.queries

    def init_networks(self, key: Array, pixels: Array) -> tuple[Params, Params]:
        keys, clip = jax.random.split(key, 4), self.config.clip
        image: Params = {SCALE: jnp.float32(INITIAL_SCALE)}
        decoder: Params = {VOID: jax.random.normal(keys[0], (1, self.config.text.dim))}
        (grid, tokens), image[EXTRACTOR] = init_module(self.extractor, keys[1], pixels)
        bias = jnp.zeros((clip.transformer.heads, 1, len(tokens[0]) - 1))
        _, image[HEAD] = init_module(self.head, keys[2], tokens[:1] * clip.head_depth, bias)
        _, decoder[SIDE] = init_module(self.side, keys[3], pixels, _select_fused(grid, tokens))
        return image, decoder

    def encode_image(self, frozen: Params, canvas: PaddedImage) -> Encoded:
        pixels, dtype = self.standardize_pixels(canvas), self.options.dtype
        grid, tokens = apply_module(self.extractor, frozen[EXTRACTOR], pixels)
        contexts = apply_module(self.head, frozen[HEAD], tokens[-1], method="compute_contexts")
        arrays = jax.tree.map(lambda x: x.astype(dtype), (_select_fused(grid, tokens), contexts))
        return Encoded(Features(canvas, *arrays), normalize(tokens[-1][0]))

    def decode_layers(self, weights: Weights, features: Features) -> list[DecoderLayerOutput]:
        pixels = self.standardize_pixels(features.canvas)
        side_outputs, _ = apply_module(self.side, weights.decoder[SIDE], pixels, features.fused)
        outputs = []
        for logits, bias, queries in side_outputs:
            pooled = max_pool(bias, features.fused[0].shape[:2])
            pooled = pooled.reshape(-1, *pooled.shape[2:]).transpose(1, 2, 0)
            embeddings = apply_module(self.head, weights.frozen[HEAD], features.contexts, pooled)
            outputs.append(DecoderLayerOutput(logits, embeddings, queries))
        return outputs

    def get_frame(self, features: Features) -> Int[Array, "2 2"]:
        return jnp.stack([jnp.array(features.canvas.shape[:2]), features.canvas.valid_size])

    def get_logit_scales(self, weights: Weights) -> Float[Array, " views"]:
        return jnp.exp(weights.frozen[SCALE])[None]

    def get_void_embedding(self, weights: Weights, text: TextEmbeddings) -> Float[Array, " dim"]:
        return weights.decoder[VOID][0]

    def augment_sample(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Scales the short edge to between 0.5 and 1.5 times `crop_size`, in steps of 0.1."""
        side = self.crop_size
        scale = rng.integers(5, 16) / 10 * side / min(sample.labels.shape)
        return augment_scale_jitter(jitter_colours(sample, rng), rng, scale=scale, side=side)
