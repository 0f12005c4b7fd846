"""Cache blocking along the leading axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ovs_jax.core.types import Array

_CACHE_CAPACITY = 3_000_000
"""The number of float32 values that fit the last-level cache with their bfloat16 copies."""


def count_chunks(row_count: int, values_per_row: int) -> int:
    """Returns a number of chunks that each fit the cache, preferring one that needs no padding."""
    minimum = min(-(-row_count * values_per_row // _CACHE_CAPACITY), row_count)
    return next((n for n in range(minimum, 2 * minimum) if row_count % n == 0), minimum)


def map_chunks(function: Callable[[Array], Array], x: Array, values_per_row: int) -> Array:
    """Pads the last chunk, where `lax.map(batch_size=)` would compile `function` a second time."""
    if (count := count_chunks(len(x), values_per_row)) == 1:
        return function(x)
    padded = jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1))
    y = jax.lax.map(function, padded.reshape(count, -1, *x.shape[1:]))
    return y.reshape(-1, *y.shape[2:])[: len(x)]
