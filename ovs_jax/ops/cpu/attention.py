"""Attention as a loop over heads, for inputs that XLA's fusion handles slowly."""

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from ovs_jax.core.types import Array
from ovs_jax.ops.linear import apply_linear, einsum

_FUSED_HEAD_MULTIPLE = 32  # XLA fuses attention well only for such head sizes, without a bias.
_MAX_UNFUSED_HEAD_LOGITS = 500_000
_MAX_TOTAL_LOGITS = 8_000_000  # Above this, each call maps new memory from the operating system.


def is_faster_by_head(query: Array, key: Array, bias: Array | None) -> bool:
    is_fused = bias is None and query.shape[-1] % _FUSED_HEAD_MULTIPLE == 0
    head_logits = len(query) * len(key)
    is_slow = not is_fused and head_logits > _MAX_UNFUSED_HEAD_LOGITS
    return is_slow or head_logits * query.shape[1] > _MAX_TOTAL_LOGITS


def attend_by_head(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
    """`query` must already be scaled."""
    head_biases = bias if bias is not None and bias.ndim == 3 else None
    shared_bias = optimization_barrier(bias if head_biases is None else None)

    def attend_head(inputs: tuple[Array, Array, Array, Array | None]) -> Array:
        query, key, value, head_bias = inputs
        logits = apply_linear(query, key, query.dtype)
        if (bias := shared_bias if head_bias is None else head_bias) is not None:
            logits = optimization_barrier(logits + bias)
        maximum = optimization_barrier(jax.lax.stop_gradient(logits).max(axis=1, keepdims=True))
        weights = optimization_barrier(jnp.exp(logits - maximum).astype(query.dtype))
        total = weights.astype(jnp.float32).sum(axis=1, keepdims=True)
        return optimization_barrier(einsum("qk,kc->qc", weights, value, query.dtype)) / total

    heads = (x.swapaxes(0, 1) for x in (query, key, value))
    return jax.lax.map(attend_head, (*heads, head_biases)).swapaxes(0, 1)
