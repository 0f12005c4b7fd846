"""SAN's trainable part: a small transformer that predicts masks and attention biases for CLIP."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from ovs_jax.core.types import Array, DTypeLike, Float
from ovs_jax.models.layers import TIMM, Block, Conv, MlpHead, Norm, TransformerConfig, small_normal
from ovs_jax.ops.blocks import compute_mask_logits
from ovs_jax.ops.linear import add, contract
from ovs_jax.ops.resize import resize

PATCH = 16
_SUPERVISED_BLOCK_COUNT = 2


@dataclasses.dataclass(frozen=True)
class SideConfig:
    """The side network's sizes.

    `grid` is the side of the position embedding table in patches, and `head_width` is the channel
    count of the mask and attention bias heads.
    """

    transformer: TransformerConfig
    queries: int = 100
    grid: int = 40
    head_width: int = 256


class SideLayerOutput(NamedTuple):
    mask_logits: Float[Array, "proposals rows cols"]
    bias: Float[Array, "rows cols heads proposals"]
    queries: Float[Array, "proposals channels"]


class MaskDecoder(nn.Module):
    """Predicts each query's mask, and its bias for each of CLIP's attention heads."""

    width: int
    heads: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, queries: Array, x: Float[Array, "rows cols channels"]) -> SideLayerOutput:
        width, dtype = self.width, self.dtype
        kernels = MlpHead(width, width, name="query_mlp")(queries)
        pixels = MlpHead(width, width, dtype, pointwise=True, name="pix_mlp")(x)
        keys = MlpHead(width, self.heads * width, dtype, pointwise=True, name="attn_mlp")(x)
        bias = contract("nc,qc->nq", keys.reshape(-1, width), kernels, dtype)
        weight = self.param("bias_scaling.weight", nn.initializers.ones, (1, 1))
        bias = bias * weight + self.param("bias_scaling.bias", nn.initializers.zeros, (1,))
        bias = bias.reshape(*x.shape[:2], self.heads, -1)
        return SideLayerOutput(compute_mask_logits(kernels, pixels, pixels.dtype), bias, queries)


class SideNetwork(nn.Module):
    """Returns the last blocks' predictions, and the embedded tokens with each block's output.

    With `exact`, the position embeddings are not resized for a grid of equal area and different
    shape. This misaligns them, as in the official code.
    """

    config: SideConfig
    clip_heads: int
    dtype: DTypeLike = jnp.float32
    exact: bool = False

    @nn.compact
    def __call__(
        self, pixels: Float[Array, "height width 3"], fused: Sequence[Float[Array, "_ _ channels"]]
    ) -> tuple[list[SideLayerOutput], list[Float[Array, "tokens channels"]]]:
        config, blocks, dtype = self.config, self.config.transformer, self.dtype
        count, width = config.queries, blocks.width
        x = Conv(width, PATCH, PATCH, dtype=dtype, name="vit_model.patch_embed.proj")(pixels)
        grid = x.shape[:2]
        table: Array = self.param("vit_model.pos_embed", small_normal, (1, config.grid**2, width))
        if not (self.exact and grid[0] * grid[1] == config.grid**2):
            table = resize(table.reshape(config.grid, config.grid, -1), grid, "cubic")
        queries, query_positions = (
            self.param(name, small_normal, (1, count, width))[0]
            for name in ("query_embed", "query_pos_embed")
        )
        positions = jnp.concat([query_positions, table.reshape(-1, width)])
        x = add(jnp.concat([queries.astype(x.dtype), x.reshape(-1, width)]), positions)

        tokens = []
        for i in range(blocks.depth + 1):
            if i:
                x = add(x, positions) if i > 1 else x
                x = Block(blocks, dtype, TIMM, name=f"vit_model.blocks.{i - 1}")(x)
            if i < len(fused):
                name = f"fusion_layers.layer_{i}.input_proj"
                y = Norm(1e-6, name=f"{name}.0")(fused[i])
                y = Conv(width, dtype=dtype, name=f"{name}.1")(y)
                x += jnp.pad(resize(y, grid).reshape(-1, width), ((count, 0), (0, 0)))
            tokens.append(x)
        decoder = MaskDecoder(config.head_width, self.clip_heads, dtype, name="mask_decoder")
        supervised = tokens[-_SUPERVISED_BLOCK_COUNT:]
        return [decoder(x[:count], x[count:].reshape(*grid, -1)) for x in supervised], tokens
