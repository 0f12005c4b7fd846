"""CLIP's vision transformer, split at the block where SAN adds its mask tokens."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.device import get_activation_dtype
from ovs_jax.core.types import Array, DTypeLike, Float
from ovs_jax.models.layers import CLIP, Block, Conv, Norm, TransformerConfig, small_normal
from ovs_jax.ops.linear import add, einsum
from ovs_jax.ops.resize import resize

_MASKED_BIAS = -100.0


@dataclasses.dataclass(frozen=True)
class ClipConfig:
    """The encoder's sizes.

    Attributes:
        head_depth: How many of the last blocks form the `RecognitionHead`.
        patch: The patch size in pixels.
        grid: The side of the position embedding table, in patches.
        input_scale: The factor by which the input image is resized.
    """

    transformer: TransformerConfig
    head_depth: int
    patch: int
    grid: int
    input_scale: float


class Extractor(nn.Module):
    """Returns the patch grid's shape, the embedded tokens and each block's output."""

    config: ClipConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, pixels: Array) -> tuple[tuple[int, ...], list[Float[Array, "tokens _"]]]:
        config, blocks, scale = self.config, self.config.transformer, self.config.input_scale
        size = tuple(int(side * scale) for side in pixels.shape[:2])
        x = resize(pixels.astype(get_activation_dtype(self.dtype)), size, step=1 / scale)
        patch = config.patch
        x = Conv(blocks.width, patch, patch, dtype=self.dtype, use_bias=False, name="conv1")(x)
        grid = x.shape[:2]
        table = self.param("positional_embedding", small_normal, (1 + config.grid**2, blocks.width))
        x = add(x, resize(table[1:].reshape(config.grid, config.grid, -1), grid, "cubic"))
        class_token = self.param("class_embedding", small_normal, (blocks.width,)) + table[:1]
        x = jnp.concat([class_token.astype(x.dtype), x.reshape(-1, blocks.width)])
        tokens = [Norm(blocks.epsilon, name="ln_pre")(x)]
        for i in range(blocks.depth - config.head_depth):
            tokens.append(Block(blocks, self.dtype, CLIP, name=f"resblocks.{i}")(tokens[-1]))
        return grid, tokens


class RecognitionHead(nn.Module):
    """The last blocks. Each mask's copy of the class token attends to the patches with a bias.

    The image tokens never attend to these copies, so `encode_image` computes them once.
    """

    config: ClipConfig
    dim: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        blocks = self.config.transformer
        for i in range(self.config.head_depth):
            setattr(self, f"resblocks.{i}", Block(blocks, self.dtype, CLIP))
        self.ln_post = Norm(blocks.epsilon)
        self.proj = self.param("proj", small_normal, (blocks.width, self.dim))

    def compute_contexts(self, tokens: Array) -> list[Float[Array, "tokens channels"]]:
        """Returns the image tokens at the input of each block."""
        contexts = [tokens]
        for i in range(self.config.head_depth - 1):
            contexts.append(getattr(self, f"resblocks.{i}")(contexts[-1]))
        return contexts

    def __call__(
        self, contexts: list[Array], bias: Float[Array, "heads proposals patches"]
    ) -> Float[Array, "proposals dim"]:
        heads, count, _ = bias.shape
        # A mask token attends neither to the other mask tokens nor to the class token.
        others = _MASKED_BIAS * (1 - np.eye(count, count + 1, dtype=np.float32))
        bias = jnp.concat([jnp.broadcast_to(others, (heads, *others.shape)), bias], axis=-1)
        x: Array = jnp.tile(contexts[0][:1].astype(get_activation_dtype(self.dtype)), (count, 1))
        for i, context in enumerate(contexts):
            x = getattr(self, f"resblocks.{i}")(x, bias, context)
        return einsum("qc,cd->qd", self.ln_post(x), self.proj)
