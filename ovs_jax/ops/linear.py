"""Mixed-precision matrix products, and the primitives that the other operations share."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from ovs_jax.core.device import get_activation_dtype
from ovs_jax.core.types import Array, DTypeLike, Float
from ovs_jax.ops.barriers import optimization_barrier

ALIGNMENT = 8
"""Tensor cores run at full speed only on sizes that are multiples of this."""


def einsum(
    subscripts: str,
    a: Array,
    b: Array,
    dtype: DTypeLike = jnp.float32,
    output_dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """Multiplies in `dtype`. float32 has full precision, which is not a GPU's or TPU's default."""
    precision = "highest" if jnp.dtype(dtype) == jnp.float32 else None
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=output_dtype)


def contract(subscripts: str, a: Array, b: Array, dtype: DTypeLike) -> jax.Array:
    """`einsum` whose result is an activation: `dtype` on an accelerator, float32 on a CPU.

    On a CPU, a bfloat16 product is twice as fast with a float32 result as with a bfloat16 one.
    """
    return einsum(subscripts, a, b, dtype, get_activation_dtype(dtype))


def apply_linear(
    x: Float[Array, "... channels"], weight: Float[Array, "features channels"], dtype: DTypeLike
) -> Float[Array, "... features"]:
    """Returns `x @ weight.T`. On a CPU, it is not fused with its producers or consumers."""
    rows = optimization_barrier(x.astype(dtype)).reshape(-1, x.shape[-1])
    weight = optimization_barrier(weight.astype(dtype))
    y = optimization_barrier(contract("ni,oi->no", rows, weight, dtype))
    return optimization_barrier(y.reshape(*x.shape[:-1], len(weight)))


def flatten_kernel(weight: Float[Array, "features channels size size"], dtype: DTypeLike) -> Array:
    """Returns the weight of `apply_linear` for patches ordered by row, column and channel."""
    return optimization_barrier(weight.transpose(0, 2, 3, 1).astype(dtype)).reshape(len(weight), -1)


def add(x: Array, y: Array | float) -> jax.Array:
    """Returns `x + y` in the dtype of `x`, so that a float32 parameter promotes no activation."""
    return jnp.add(x, jnp.asarray(y, x.dtype))


def sum_pairwise(terms: Iterable[Array]) -> Array:
    """Sums `terms` as a binary tree, which avoids a long dependency chain."""
    terms = list(terms)
    half = len(terms) // 2
    return sum_pairwise(terms[:half]) + sum_pairwise(terms[half:]) if half else terms[0]


def take_rows(table: Array, indices: Array) -> Array:
    """Returns `table[indices]` without a bounds check. `indices` must be in [0, len(table))."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def normalize(x: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Scales vectors to unit length, in float32. Zero stays zero, with a finite gradient."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-12)
