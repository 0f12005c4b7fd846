"""Winograd's 3x3 convolution with 4x fewer products: F(4x4, 3x3) of Lavin and Gray (2016).

Along each axis, 3 taps and 6 cells are transformed to 6 points, multiplied, and transformed to 4
outputs. The transforms amplify rounding errors, so they require float32.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from ovs_jax.core.types import Array, DTypeLike, Float, ndarray
from ovs_jax.ops.barriers import to_row_major
from ovs_jax.ops.linear import apply_linear, sum_pairwise

_MIN_CELLS, _MIN_CHANNELS = 1024, 64  # Below these, the transforms cost more than they save.


def _create_vandermonde(count: int) -> Float[ndarray, "6 count"]:
    """Returns the matrix that evaluates `count` coefficients at five points and at infinity."""
    return np.vstack([np.vander([0, 1, -1, 0.5, -2], count, increasing=True), np.eye(count)[-1]])


_INPUT_TRANSFORM = np.linalg.inv(_create_vandermonde(6)).T.astype(np.float32)
_KERNEL_TRANSFORM = _create_vandermonde(3).astype(np.float32)
_OUTPUT_TRANSFORM = _create_vandermonde(4).T.astype(np.float32)


def is_applicable(x: Array, weight: Array, dtype: DTypeLike) -> bool:
    is_large = len(x) * x.shape[1] >= _MIN_CELLS and min(weight.shape[:2]) >= _MIN_CHANNELS
    return is_large and jnp.dtype(dtype) == jnp.float32


def convolve_3x3(x: Array, weight: Array) -> Float[Array, "rows cols features"]:
    """Pads with zeros, and processes one row of points at a time to keep intermediates small."""
    rows, cols = (-(-side // 4) for side in x.shape[:2])
    padding = [(1, 4 * rows + 3 - x.shape[0]), (1, 4 * cols + 3 - x.shape[1]), (0, 0)]
    padded = to_row_major(jnp.pad(x.astype(jnp.float32), padding))
    tiles = padded.reshape(rows + 1, 4, cols + 1, 4, -1)
    taps = to_row_major(weight.astype(jnp.float32).transpose(2, 3, 0, 1))

    def convolve_point_row(factors: tuple[Array, Array]) -> Float[Array, "rows cols 4 features"]:
        terms = (factors[0][i] * tiles[i // 4 :, i % 4][:rows] for i in range(6))
        strip = optimization_barrier(sum_pairwise(terms))
        strip_taps = optimization_barrier(sum_pairwise(factors[1][i] * taps[i] for i in range(3)))
        points = (
            apply_linear(
                sum_pairwise(input_row[i] * strip[:, i // 4 :, i % 4][:, :cols] for i in range(6)),
                sum_pairwise(kernel_row[i] * strip_taps[i] for i in range(3)),
                jnp.float32,
            )
            for input_row, kernel_row in zip(_INPUT_TRANSFORM, _KERNEL_TRANSFORM, strict=True)
        )
        terms = (_OUTPUT_TRANSFORM[:, i, None] * y[:, :, None] for i, y in enumerate(points))
        return optimization_barrier(sum_pairwise(terms))

    strips = jax.lax.map(convolve_point_row, (_INPUT_TRANSFORM, _KERNEL_TRANSFORM))
    strips = strips.reshape(6, rows, 1, 4 * cols, -1)
    y = sum_pairwise(_OUTPUT_TRANSFORM[:, i, None, None] * strips[i] for i in range(6))
    return optimization_barrier(y).reshape(4 * rows, 4 * cols, -1)[: x.shape[0], : x.shape[1]]
