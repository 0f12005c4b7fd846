"""Mask2Former's masked query decoder, which FC-CLIP and X-Decoder share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Bool, DTypeLike, Float
from ovs_jax.models.layers import MASKED_LOGIT, Attention, MlpHead, Norm, feed_forward, unit_normal
from ovs_jax.ops.blocks import compute_mask_logits, compute_sine_positions, unmask_blocked_queries
from ovs_jax.ops.linear import add
from ovs_jax.ops.resize import Kernel, resize


class DecoderLayerOutput(NamedTuple):
    """One layer's masks, unnormalized class embeddings and query states.

    Inference uses only the last layer's output, and the compiler removes the others.
    """

    mask_logits: Float[Array, "proposals rows cols"]
    embeddings: Float[Array, "proposals dim"]
    queries: Float[Array, "proposals channels"]


@dataclasses.dataclass(frozen=True)
class QueryConfig:
    """The decoder's sizes.

    Attributes:
        queries: The number of queries.
        dim: The text embedding size.
        hidden: The hidden size of the MLPs.
        layers: The number of layers, which attend to the feature levels in round-robin order.
        kernel: The interpolation that resizes masks to the feature levels.
    """

    queries: int
    dim: int
    hidden: int = 2048
    layers: int = 9
    heads: int = 8
    kernel: Kernel = "linear"


class QueryDecoder(nn.Module):
    """Each query attends only within its previous mask. Subclasses define the class embedding."""

    config: QueryConfig
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def create_embedder(self, pixels: Array) -> Callable[[Array, Array], Array]:
        """Returns the function from query states and mask logits to class embeddings."""
        raise NotImplementedError

    def transform_states(self, states: Float[Array, "proposals channels"]) -> Array:
        """Modifies the normalized queries for the prediction heads, but not for the next layer."""
        return states

    def get_self_attention_mask(self) -> Bool[Array, "proposals proposals"] | None:
        """Returns True for the pairs of queries that do not attend to each other."""
        return None

    def get_cross_attention_mask(self, logits: Array) -> Bool[Array, "proposals cells"]:
        """Returns True for the cells of a feature level that are outside each query's mask."""
        return logits.reshape(len(logits), -1) < 0

    @nn.compact
    def __call__(
        self, levels: Sequence[Float[Array, "_ _ channels"]], pixels: Float[Array, "_ _ channels"]
    ) -> list[DecoderLayerOutput]:
        config, dtype, width = self.config, self.dtype, pixels.shape[-1]
        x: Array = self.param("query_feat.weight", unit_normal, (config.queries, width))
        positions = self.param("query_embed.weight", unit_normal, (config.queries, width))
        level_embeddings = self.param("level_embed.weight", unit_normal, (len(levels), width))
        norm, mask_head = Norm(name="decoder_norm"), MlpHead(width, width, name="mask_embed")
        embed, self_mask = self.create_embedder(pixels), self.get_self_attention_mask()
        # Resizing commutes with the mask product, so `pixels` is resized instead of each mask.
        scaled = [resize(jax.lax.stop_gradient(pixels), y.shape[:2], config.kernel) for y in levels]

        def attend(scope: str, name: str, x: Array, key: Array, value: Array, mask: Any) -> Array:
            bias = None if mask is None else mask * np.float32(MASKED_LOGIT)
            attention = Attention(config.heads, dtype, name=f"{scope}.{name}")
            return Norm(name=f"{scope}.norm")(x + attention(x + positions, key, value, bias))

        outputs = []
        for i in range(config.layers + 1):
            states = self.transform_states(norm(x))
            kernels = mask_head(states)
            logits = compute_mask_logits(kernels, pixels, dtype)
            outputs.append(DecoderLayerOutput(logits, embed(states, logits), x))
            if i == config.layers:
                break

            level = i % len(levels)
            logits = compute_mask_logits(kernels, scaled[level], dtype)
            mask = unmask_blocked_queries(self.get_cross_attention_mask(logits))
            memory = add(levels[level].reshape(-1, width), level_embeddings[level])
            keys = add(memory, compute_sine_positions(*levels[level].shape))
            scope = f"transformer_cross_attention_layers.{i}"
            x = attend(scope, "multihead_attn", x, keys, memory, mask)
            scope = f"transformer_self_attention_layers.{i}"
            x = attend(scope, "self_attn", x, x + positions, x, self_mask)
            x = feed_forward(x, config.hidden, dtype, f"transformer_ffn_layers.{i}", "norm")
        return outputs
