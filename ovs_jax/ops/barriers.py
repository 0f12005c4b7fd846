"""Control of fusion and cache blocking on a CPU. These have no effect on an accelerator."""

from collections.abc import Callable

import jax

from ovs_jax.core.device import is_cpu
from ovs_jax.core.types import Array
from ovs_jax.ops.cpu import chunking


def optimization_barrier[T](tree: T) -> T:
    """Materializes the arrays of `tree` on a CPU.

    Otherwise XLA recomputes them in each consumer, or fuses them into a library call that stores
    every intermediate. A depthwise convolution is then 10x slower.
    """
    return jax.lax.optimization_barrier(tree) if is_cpu() else tree


def to_row_major(x: Array) -> Array:
    """An `optimization_barrier` that also forces a row-major layout, even after a transpose."""
    flat = optimization_barrier(optimization_barrier(x).reshape(-1))
    return optimization_barrier(flat.reshape(x.shape))


def map_chunks(function: Callable[[Array], Array], x: Array, values_per_row: int) -> Array:
    """Applies a row-wise `function`, whose intermediates have `values_per_row`, to `x`."""
    return chunking.map_chunks(function, x, values_per_row) if is_cpu() else function(x)
