"""Convolutions without XLA's kernel, which is 50x slower if depthwise and 100x inside a loop."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from ovs_jax.core.types import Array, DTypeLike
from ovs_jax.ops.barriers import to_row_major
from ovs_jax.ops.cpu import chunking, winograd
from ovs_jax.ops.linear import apply_linear, flatten_kernel, sum_pairwise, take_rows

_SIMD_LANES = 16


def convolve(x: Array, weight: Array, stride: int, padding: int, dtype: DTypeLike) -> Array:
    """Uses Winograd's algorithm where it is faster, and otherwise im2col on bands of rows."""
    size = weight.shape[-1]
    if (size, stride, padding) == (3, 1, 1) and winograd.is_applicable(x, weight, dtype):
        return winograd.convolve_3x3(x, weight)
    matrix = flatten_kernel(weight, dtype)
    rows, cols = ((side + 2 * padding - size) // stride + 1 for side in x.shape[:2])
    band_count = chunking.count_chunks(rows, cols * matrix.shape[1] // 2)
    band_height = -(-rows // band_count)
    bottom_padding = padding + (band_count * band_height - rows) * stride
    widths = [(padding, bottom_padding), (padding, padding), (0, 0)]
    x = optimization_barrier(jnp.pad(x.astype(jnp.float32), widths))
    pitch, cells = x.shape[1], x.reshape(-1, x.shape[2])
    starts = stride * (pitch * np.arange(band_height)[:, None] + np.arange(cols)).reshape(-1, 1)
    taps = (pitch * np.arange(size)[:, None] + np.arange(size)).reshape(-1)

    def convolve_band(index: Array) -> Array:
        indices = optimization_barrier(index * band_height * stride * pitch + starts + taps)
        patches = optimization_barrier(take_rows(cells, indices).astype(dtype))
        return apply_linear(patches.reshape(len(starts), -1), matrix, dtype)

    return jax.lax.map(convolve_band, jnp.arange(band_count)).reshape(-1, cols, len(matrix))[:rows]


def convolve_depthwise(x: Array, weight: Array) -> Array:
    """Sums shifted maps, in planes of one SIMD vector's channels so that a window stays cached."""
    (rows, cols, channels), size = x.shape, weight.shape[-1]
    lanes = math.gcd(channels, _SIMD_LANES)
    planes = optimization_barrier(x).reshape(rows, cols, -1, lanes).transpose(2, 0, 1, 3)
    planes = to_row_major(jnp.pad(planes, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)]))
    taps = to_row_major(weight.reshape(-1, lanes, size * size).swapaxes(1, 2))
    y = sum_pairwise(
        planes[:, i : i + rows, j : j + cols] * taps[:, None, None, i * size + j]
        for i, j in np.ndindex(size, size)
    )
    return to_row_major(to_row_major(y).transpose(1, 2, 0, 3)).reshape(x.shape)
