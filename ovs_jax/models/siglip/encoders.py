"""The frozen encoders: SigLIP (Zhai et al., 2023) and DINOv2 (Oquab et al., 2023)."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from ovs_jax.core.types import Array, DTypeLike, Float, Int
from ovs_jax.models import layers
from ovs_jax.models.layers import LayerNorm, Linear, TransformerConfig, small_normal
from ovs_jax.ops.attention import attention
from ovs_jax.ops.linear import add
from ovs_jax.ops.resize import resize, to_patches


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    """A vision transformer on patches of `patch` pixels, with an optional class token.

    Its position embeddings cover `grid` x `grid` patches, and are resized to each input.
    """

    transformer: TransformerConfig
    patch: int
    grid: int
    class_token: bool = False


@dataclasses.dataclass(frozen=True)
class TextConfig:
    """SigLIP's text encoder, for `vocabulary` token ids and prompts padded to `length`."""

    transformer: TransformerConfig
    vocabulary: int
    length: int


class VisionEncoder(nn.Module):
    """Returns the patch tokens after each of `blocks`, each passed through the final norm."""

    config: VisionConfig
    dtype: DTypeLike = jnp.float32
    blocks: tuple[int, ...] = (-1,)

    @nn.compact
    def __call__(self, pixels: Float[Array, "height width 3"]) -> list[Float[Array, "_ _ _"]]:
        config, width = self.config, self.config.transformer.width
        x = Linear(width, self.dtype, name="patches")(to_patches(pixels, config.patch))
        rows, cols = x.shape[:2]
        positions = self.param("positions", small_normal, (config.grid, config.grid, width))
        x = add(x, resize(positions, (rows, cols), "cubic")).reshape(-1, width)
        if config.class_token:
            x = jnp.concat([self.param("class_token", small_normal, (1, width)).astype(x.dtype), x])
        outputs = layers.Transformer(config.transformer, self.dtype, name="blocks")(x)
        norm = LayerNorm(config.transformer.epsilon, name="norm")
        return [norm(outputs[i][-rows * cols :]).reshape(rows, cols, width) for i in self.blocks]


class PoolingHead(nn.Module):
    """SigLIP's attention pooling. `embed` is separate, so that masks can replace the attention."""

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        width = self.config.width
        self.probe = self.param("probe", small_normal, (1, width))
        self.query = Linear(width, self.dtype)
        self.key = Linear(width, self.dtype)
        self.value = Linear(width, self.dtype)
        self.out = Linear(width, self.dtype)
        self.norm = LayerNorm(self.config.epsilon)
        self.mlp = layers.Mlp(self.config.hidden, self.config.activation, self.dtype)

    def __call__(self, x: Array) -> tuple[Float[Array, " dim"], Float[Array, "rows cols dim"]]:
        """Returns the image embedding, and each patch's value vector."""
        values = self.value(x)
        query, key, value = (
            y.reshape(-1, self.config.heads, self.config.width // self.config.heads)
            for y in (self.query(self.probe), self.key(x), values)
        )
        return self.embed(attention(query, key, value, values.dtype).reshape(-1)), values

    def embed(self, pooled: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
        """Projects pooled value vectors to the text embedding space."""
        x = self.out(pooled)
        return x + self.mlp(self.norm(x))


class SiglipTextEncoder(nn.Module):
    """Embeds one padded prompt. Padding is not masked, and the last token is the output."""

    config: TextConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, tokens: Int[Array, " tokens"]) -> Float[Array, " dim"]:
        config, width = self.config, self.config.transformer.width
        x: Array = self.param("tokens", small_normal, (config.vocabulary, width))[tokens]
        x += self.param("positions", small_normal, (config.length, width))
        x = layers.Transformer(config.transformer, self.dtype, name="blocks")(x)[-1]
        x = LayerNorm(config.transformer.epsilon, name="norm")(x[-1])
        return Linear(width, self.dtype, name="head")(x)
