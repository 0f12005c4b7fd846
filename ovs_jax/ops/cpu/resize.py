"""Application of one resize matrix per axis, in float32."""

import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from ovs_jax.core.types import Array, ndarray
from ovs_jax.ops.barriers import to_row_major
from ovs_jax.ops.linear import apply_linear, einsum, sum_pairwise


def upsample_maps(maps: Array, row_weights: Array, col_weights: Array) -> Array:
    resized_rows = to_row_major(einsum("Yy,qyx->qYx", row_weights, maps))
    return apply_linear(resized_rows, col_weights, jnp.float32)


def resize(x: Array, row_weights: ndarray, col_weights: ndarray) -> Array:
    """Resizes the rows by a matrix product, and the columns by gathering the nonzero taps."""
    x = optimization_barrier(einsum("Yy,yxc->Yxc", row_weights, optimization_barrier(x)))
    tap_count = np.count_nonzero(col_weights, axis=1).max()
    taps = np.argsort(col_weights == 0, axis=1, kind="stable")[:, :tap_count]
    weights = np.take_along_axis(col_weights, taps, axis=1)
    terms = (x[:, taps[:, i]] * weights[:, i, None] for i in range(tap_count))
    return optimization_barrier(sum_pairwise(terms))
