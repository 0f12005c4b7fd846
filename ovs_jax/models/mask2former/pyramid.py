"""The base of FC-CLIP and X-Decoder: a feature pyramid, a pixel decoder and a query decoder."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Float, Int, Params, ndarray
from ovs_jax.models.interface import Encoded, PaddedImage, Weights
from ovs_jax.models.layers import apply_module, init_module
from ovs_jax.models.mask2former.decoder import DecoderLayerOutput, QueryConfig
from ovs_jax.models.mask2former.family import MULTIPLE, Published, PublishedConfig
from ovs_jax.ops import TASKS
from ovs_jax.ops.linear import normalize

PIXEL_DECODER, PREDICTOR = "sem_seg_head.pixel_decoder", "sem_seg_head.predictor"


@dataclasses.dataclass(frozen=True)
class PixelDecoderConfig:
    """The sizes of a pixel decoder's transformer, and the group count of its GroupNorms."""

    width: int
    hidden: int
    layers: int = 6
    heads: int = 8
    groups: int = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class PyramidConfig(PublishedConfig):
    pixel_decoder: PixelDecoderConfig
    predictor: QueryConfig

    def fit_to(self, tensors: Mapping[str, ndarray]) -> Self:
        """Reads the query count, which differs between the official checkpoints."""
        shape = np.shape(tensors.get(f"{PREDICTOR}.query_feat.weight", ()))
        queries = shape[0] if len(shape) == 2 else self.predictor.queries
        predictor = dataclasses.replace(self.predictor, queries=queries)
        return dataclasses.replace(self, predictor=predictor)


class Features(NamedTuple):
    """The feature maps at strides 4, 8, 16 and 32, and `PaddedImage.valid_size`."""

    maps: list[Float[Array, "_ _ _"]]
    valid_size: Int[Array, " 2"]


class Pyramid(Published):
    """Runs a subclass's three modules. `encoder_prefix` is the encoder's state dict prefix."""

    encoder_prefix: ClassVar[str]
    tasks = TASKS
    encoder: nn.Module
    pixel_decoder: nn.Module
    predictor: nn.Module

    @property
    def query_count(self) -> int:
        return self.config.predictor.queries

    def init_networks(self, key: Array, pixels: Array) -> tuple[Params, Params]:
        keys = jax.random.split(key, 3)
        maps, encoder = init_module(self.encoder, keys[0], pixels)
        decoded, pixel_decoder = init_module(self.pixel_decoder, keys[1], maps)
        _, predictor = init_module(self.predictor, keys[2], *decoded)
        return {self.encoder_prefix: encoder}, {PIXEL_DECODER: pixel_decoder, PREDICTOR: predictor}

    def encode_image(self, frozen: Params, canvas: PaddedImage) -> Encoded:
        pixels = self.standardize_pixels(canvas)
        *_, last = maps = apply_module(self.encoder, frozen[self.encoder_prefix], pixels)
        rows, cols = (
            (canvas.valid_size[i] / MULTIPLE - np.arange(last.shape[i])).clip(0, 1)
            for i in range(2)
        )
        pooled = jnp.mean(last * (rows[:, None] * cols)[..., None], axis=(0, 1))
        features = Features([x.astype(self.options.dtype) for x in maps], canvas.valid_size)
        return Encoded(features, normalize(pooled))

    def decode_layers(self, weights: Weights, features: Features) -> list[DecoderLayerOutput]:
        decoded = apply_module(self.pixel_decoder, weights.decoder[PIXEL_DECODER], features.maps)
        return apply_module(self.predictor, weights.decoder[PREDICTOR], *decoded)

    def get_frame(self, features: Features) -> Int[Array, "2 2"]:
        return jnp.stack([MULTIPLE * jnp.array(features.maps[-1].shape[:2]), features.valid_size])
