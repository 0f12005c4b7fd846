"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp

from ovs_jax.core import device
from ovs_jax.core.types import Array, DTypeLike, Float
from ovs_jax.ops import cudnn
from ovs_jax.ops.cpu.attention import attend_by_head, is_faster_by_head
from ovs_jax.ops.linear import contract, einsum


@device.allow_rematerialization
def attention(
    query: Float[Array, "queries heads channels"],
    key: Float[Array, "tokens heads channels"],
    value: Float[Array, "tokens heads channels"],
    dtype: DTypeLike = jnp.float32,
    bias: Float[Array, "... queries tokens"] | None = None,
) -> Float[Array, "queries heads channels"]:
    """Multiplies in `dtype`, adds `bias` to the logits, and computes the softmax in float32."""
    if device.is_cpu():
        query, key, value = (x.astype(dtype) for x in (query * query.shape[-1] ** -0.5, key, value))
        attend = attend_by_head if is_faster_by_head(query, key, bias) else _attend_scaled
        return attend(query, key, value, bias)
    query, key, value = (x.astype(dtype) for x in (query, key, value))
    if cudnn.is_supported(query, key):
        return cudnn.attend(query, key, value, bias, _attend)
    return _attend(query, key, value, bias)


def _attend(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
    return _attend_scaled(query * query.shape[-1] ** -0.5, key, value, bias)


def _attend_scaled(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
    """A CPU fuses the two products and the softmax only if no other operation separates them."""
    logits = einsum("qhc,khc->hqk", query, key, query.dtype)
    weights = jax.nn.softmax(logits if bias is None else logits + bias)
    return contract("hqk,khc->qhc", weights, value, query.dtype)
