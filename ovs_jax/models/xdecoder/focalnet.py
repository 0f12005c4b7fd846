"""X-Decoder's image encoder, FocalNet (Yang et al., 2022)."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from ovs_jax.core.types import Array, DTypeLike, Float
from ovs_jax.models.layers import Conv, DepthwiseConv, Linear, Norm, gelu_erf, mlp
from ovs_jax.ops.blocks import Layer, add_residual, aggregate_focal_contexts


@dataclasses.dataclass(frozen=True)
class FocalConfig:
    """The encoder's sizes.

    Attributes:
        width: The channel count of the first stage. It doubles at each stage.
        depths: Blocks per stage.
        kernels: The kernel sizes of the successive context convolutions.
        stem_padding: The padding of the first convolution.
        post_norm: Selects Focal-T's block, with 3x3 convolutions and norms after the residual sums.
    """

    width: int
    depths: tuple[int, ...]
    kernels: tuple[int, ...]
    stem_padding: int
    post_norm: bool = True


class Modulation(nn.Module):
    """Multiplies each token by a gated sum of contexts with increasing receptive fields."""

    kernels: tuple[int, ...]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "rows cols channels"]) -> Float[Array, "rows cols channels"]:
        width, levels = x.shape[-1], len(self.kernels) + 1
        x = Linear(2 * width + levels, self.dtype, name="f")(x)
        query, context, gates = jnp.split(x, [width, 2 * width], axis=-1)
        convolutions = [
            DepthwiseConv(size, use_bias=False, name=f"focal_layers.{i}.0")
            for i, size in enumerate(self.kernels)
        ]
        aggregated = aggregate_focal_contexts(context, gates, convolutions, gelu_erf)
        modulator = Conv(width, dtype=self.dtype, name="h")(aggregated)
        return Linear(width, self.dtype, name="proj")(query * modulator)


class Block(nn.Module):
    config: FocalConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "rows cols channels"]) -> Float[Array, "rows cols channels"]:
        width = x.shape[-1]
        branches: tuple[Layer, ...] = (
            Modulation(self.config.kernels, self.dtype, name="modulation"),
            lambda x: mlp(x, 4 * width, gelu_erf, self.dtype),
        )
        for i, branch in enumerate(branches, start=1):
            scale = self.param(f"gamma_{i}", nn.initializers.constant(0.1), (width,))
            norm = Norm(name=f"norm{i}")
            if self.config.post_norm:
                x = add_residual(x, DepthwiseConv(3, name=f"dw{i}")(x))
                x = add_residual(x, scale * branch(x), norm)
            else:
                x = add_residual(x, scale * norm(branch(x)))
        return x


class FocalNet(nn.Module):
    """Returns the feature maps at strides 4, 8, 16 and 32."""

    config: FocalConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "height width 3"]) -> list[Float[Array, "_ _ _"]]:
        config, maps = self.config, []
        for i, depth in enumerate(config.depths):
            name = f"layers.{i - 1}.downsample" if i else "patch_embed"
            size, stride, padding = (3, 2, 1) if i else (7, 4, config.stem_padding)
            x = Conv(config.width << i, size, stride, padding, self.dtype, name=f"{name}.proj")(x)
            x = Norm(name=f"{name}.norm")(x)
            for j in range(depth):
                x = Block(config, self.dtype, name=f"layers.{i}.blocks.{j}")(x)
            maps.append(Norm(name=f"norm{i}")(x))
        return maps
