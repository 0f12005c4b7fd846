"""Reductions over many maps."""

import jax
import jax.numpy as jnp

from ovs_jax.core.device import is_cpu
from ovs_jax.core.types import Array, DTypeLike, Float, Int
from ovs_jax.ops.cpu import reductions as cpu
from ovs_jax.ops.linear import ALIGNMENT, contract


def find_maximum(x: Float[Array, "maps ..."]) -> tuple[Int[Array, "..."], Float[Array, "..."]]:
    """Returns argmax and max over the first axis."""
    return cpu.find_maximum(x) if is_cpu() else (x.argmax(axis=0), x.max(axis=0))


def combine_maps(
    weights: Float[Array, "outputs maps"], maps: Float[Array, "maps rows cols"], dtype: DTypeLike
) -> Float[Array, "outputs rows cols"]:
    """Returns weighted sums of `maps`, in the activation dtype of `dtype`."""
    if is_cpu():
        return cpu.combine_maps(weights, maps, dtype)
    # Without a reshape, XLA keeps the layout of `maps`, whose first axis may be the minor one.
    aligned = jnp.pad(weights, [(0, -len(weights) % ALIGNMENT), (0, 0)])
    return contract("om,myx->oyx", aligned, maps, dtype)[: len(weights)]


def softmax_over_maps(x: Float[Array, "maps ..."]) -> Float[Array, "maps ..."]:
    """On a GPU, the barrier saves a minute of compile time spent on fusing the producers of `x`."""
    return jax.nn.softmax(x if is_cpu() else jax.lax.optimization_barrier(x), axis=0)


def sum_by_index(indices: Int[Array, "..."], values: Array, count: int) -> Array:
    """Returns the sum of `values` at each index below `count`. Larger indices are dropped."""
    dtype = jnp.float32 if jnp.issubdtype(values.dtype, jnp.floating) else jnp.int32
    indices, values = indices.ravel().astype(jnp.int32), values.ravel().astype(dtype)
    if is_cpu():  # A scatter would serialize an accelerator's threads.
        return jnp.zeros(count, values.dtype).at[indices].add(values, mode="drop")
    return jnp.where(indices == jnp.arange(count)[:, None], values, 0).sum(axis=1)
