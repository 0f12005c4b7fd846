"""Reductions over the leading axis of a stack of maps."""

import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from ovs_jax.core.types import Array, DTypeLike
from ovs_jax.ops.linear import contract

_MAX_UNROLLED_MAPS = 8


def find_maximum(x: Array) -> tuple[Array, Array]:
    """Uses only comparisons and `max`, since XLA does not vectorize `argmax`."""
    if len(x) <= _MAX_UNROLLED_MAPS:
        index, maximum = jnp.zeros(x.shape[1:], jnp.int32), x[0]
        for i in range(1, len(x)):
            index, maximum = jnp.where(x[i] > maximum, i, index), jnp.maximum(x[i], maximum)
        return index, maximum
    maximum = optimization_barrier((x := optimization_barrier(x)).max(axis=0))
    ranks = jnp.expand_dims(np.arange(len(x), 0, -1, dtype=np.float32), range(1, x.ndim))
    ranks = optimization_barrier(jnp.where(x == maximum, ranks, 0))
    return len(x) - optimization_barrier(ranks.max(axis=0)).astype(jnp.int32), maximum


def combine_maps(weights: Array, maps: Array, dtype: DTypeLike) -> Array:
    flat = optimization_barrier(maps.astype(dtype)).reshape(len(maps), -1)
    sums = contract("om,mp->op", optimization_barrier(weights.astype(dtype)), flat, dtype)
    return optimization_barrier(optimization_barrier(sums).reshape(-1, *maps.shape[1:]))
