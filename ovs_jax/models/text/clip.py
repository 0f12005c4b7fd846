"""CLIP's causal text encoder, which FC-CLIP, SAN and X-Decoder use with their own weights."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, DTypeLike, Float, Int
from ovs_jax.models.layers import CLIP, MASKED_LOGIT, Block, Norm, TransformerConfig, small_normal
from ovs_jax.models.text.clip_tokenizer import END, LENGTH
from ovs_jax.ops.linear import einsum


@dataclasses.dataclass(frozen=True)
class TextConfig:
    """The encoder's sizes, and its parameter names in a family's checkpoint.

    `dim` is the embedding size. `prefix` precedes every name except `projection_name`.
    """

    transformer: TransformerConfig
    dim: int
    padding_id: int = 0
    prefix: str = ""
    blocks_name: str = "transformer.resblocks"
    projection_name: str = "text_projection"


class ClipTextEncoder(nn.Module):
    """Embeds one prompt. Tokens after `END` have no effect, so padding may be truncated."""

    config: TextConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, tokens: Int[Array, " tokens"]) -> Float[Array, " dim"]:
        config, blocks, prefix = self.config, self.config.transformer, self.config.prefix
        width = blocks.width
        table = self.param(f"{prefix}token_embedding.weight", small_normal, (END + 1, width))
        positions = self.param(f"{prefix}positional_embedding", small_normal, (LENGTH, width))
        x: Array = jnp.asarray(table)[tokens] + positions[: len(tokens)]
        bias = np.triu(np.full((len(tokens), len(tokens)), MASKED_LOGIT, np.float32), 1)
        for i in range(blocks.depth):
            x = Block(blocks, self.dtype, CLIP, name=f"{prefix}{config.blocks_name}.{i}")(x, bias)
        x = Norm(blocks.epsilon, name=f"{prefix}ln_final")(x[jnp.argmax(tokens)])
        projection = self.param(config.projection_name, small_normal, (width, config.dim))
        return einsum("c,cd->d", x, projection)
