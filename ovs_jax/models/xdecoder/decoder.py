"""X-Decoder's pixel decoder (a transformer and a feature pyramid) and query decoder."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Bool, DTypeLike, Float
from ovs_jax.models.layers import Attention, Conv, Norm, feed_forward, small_normal
from ovs_jax.models.mask2former.decoder import QueryDecoder
from ovs_jax.models.mask2former.pyramid import PixelDecoderConfig
from ovs_jax.ops.blocks import compute_sine_positions
from ovs_jax.ops.linear import einsum, normalize


class PixelDecoder(nn.Module):
    """Returns the feature levels at strides 32, 16 and 8, and the mask features at stride 4."""

    config: PixelDecoderConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> tuple[list[Array], Float[Array, "_ _ channels"]]:
        config, dtype, width = self.config, self.dtype, self.config.width
        conv = functools.partial(Conv, width, dtype=dtype)
        x = conv(name="input_proj")(maps[-1])
        shape, positions, x = x.shape, compute_sine_positions(*x.shape), x.reshape(-1, width)
        for i in range(config.layers):
            name = f"transformer.encoder.layers.{i}"
            attend = Attention(config.heads, dtype, name=f"{name}.self_attn")
            x = Norm(name=f"{name}.norm1")(x + attend(x + positions, x + positions, x))
            x = feed_forward(x, config.hidden, dtype, name, "norm2")

        levels: list[Array] = []
        x = x.reshape(shape)
        for i in range(len(maps), 0, -1):
            if i < len(maps):
                lateral = conv(groups=config.groups, name=f"adapter_{i}")(maps[i - 1])
                x = lateral + x.repeat(2, axis=0).repeat(2, axis=1)
            x = nn.relu(conv(3, padding=1, groups=config.groups, name=f"layer_{i}")(x))
            levels.append(x)
        return levels[:-1], conv(3, padding=1, name="mask_features")(x)


class Predictor(QueryDecoder):
    """The last query is global: it is isolated in self-attention, and pools the other queries."""

    @nn.nowrap
    def create_embedder(self, pixels: Array) -> Callable[[Array, Array], Array]:
        matrix = self.param("class_embed", small_normal, (pixels.shape[-1], self.config.dim))
        return lambda states, _: einsum("qc,cd->qd", states, matrix)

    def transform_states(self, states: Float[Array, "proposals channels"]) -> Array:
        normalized = normalize(states)
        weights = jax.nn.softmax(einsum("qc,c->q", normalized[:-1], normalized[-1]))
        return jnp.concat([states[:-1], einsum("q,qc->c", weights, states[:-1])[None]])

    def get_self_attention_mask(self) -> Bool[Array, "proposals proposals"]:
        is_last = np.arange(self.config.queries) == self.config.queries - 1
        return is_last[:, None] != is_last
