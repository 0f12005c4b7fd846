"""CLIP's ConvNeXt image encoder (Liu et al., 2022), with timm's parameter names."""

import flax.linen as nn
import jax.numpy as jnp

from ovs_jax.core.types import Array, DTypeLike, Float
from ovs_jax.models.layers import Conv, DepthwiseConv, Linear, Norm, gelu_erf, mlp
from ovs_jax.ops.blocks import add_residual

_EPSILON = 1e-6


class Block(nn.Module):
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "rows cols channels"]) -> Float[Array, "rows cols channels"]:
        width = x.shape[-1]
        y = Norm(_EPSILON, name="norm")(DepthwiseConv(7, name="conv_dw")(x))
        scale = self.param("gamma", nn.initializers.constant(0.1), (width,))
        return add_residual(x, mlp(y, 4 * width, gelu_erf, self.dtype, scale=scale))


class ConvNeXt(nn.Module):
    """Returns the feature maps at strides 4, 8, 16 and 32. The width doubles at each stage."""

    width: int
    depths: tuple[int, ...]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pixels: Float[Array, "height width 3"]) -> list[Float[Array, "_ _ _"]]:
        x = Conv(self.width, 4, 4, dtype=self.dtype, name="stem.0")(pixels)
        x = Norm(_EPSILON, name="stem.1")(x)
        maps = []
        for i, depth in enumerate(self.depths):
            if i:
                name = f"stages.{i}.downsample"
                x = Norm(_EPSILON, name=f"{name}.0")(x)
                x = Conv(self.width << i, 2, 2, dtype=self.dtype, name=f"{name}.1")(x)
            for j in range(depth):
                x = Block(self.dtype, name=f"stages.{i}.blocks.{j}")(x)
            maps.append(x)
        return maps


class Projector(nn.Module):
    """Projects pooled features of the last stage to the text embedding space."""

    dim: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "proposals channels"]) -> Float[Array, "proposals dim"]:
        x = Norm(_EPSILON, name="trunk.head.norm")(x)
        x = gelu_erf(Linear(2 * self.dim, self.dtype, name="head.mlp.fc1")(x))
        return Linear(self.dim, self.dtype, use_bias=False, name="head.mlp.fc2")(x)
