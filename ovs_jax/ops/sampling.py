"""Sampling of maps at arbitrary points, and of point sets."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.device import is_cpu
from ovs_jax.core.types import Array, Float, Int
from ovs_jax.ops.barriers import optimization_barrier, to_row_major
from ovs_jax.ops.batching import merge_batch_axes
from ovs_jax.ops.linear import sum_pairwise, take_rows


def compute_bilinear_corners(
    points: Float[Array, "... 2"], grid: tuple[int, ...]
) -> Iterator[tuple[Int[Array, "..."], Float[Array, "..."]]]:
    """Yields the flat indices and bilinear weights of the four cells around each point.

    A point is (x, y), normalized to [0, 1]. Cells outside the map have weight 0.
    """

    def compute_axis_taps(coordinates: Array, length: int) -> list[tuple[Array, Array]]:
        position = coordinates * length - 0.5
        low = jnp.floor(position)
        taps = (low, 1 - (position - low)), (low + 1, position - low)
        return [
            (cell.clip(0, length - 1).astype(jnp.int32), weight * ((cell >= 0) & (cell < length)))
            for cell, weight in taps
        ]

    col_taps = compute_axis_taps(points[..., 0], grid[1])
    for row, row_weight in compute_axis_taps(points[..., 1], grid[0]):
        for col, col_weight in col_taps:
            yield row * grid[1] + col, row_weight * col_weight


def sample_bilinear(
    x: Float[Array, "rows cols ..."], points: Float[Array, "points 2"]
) -> Float[Array, "points ..."]:
    """PyTorch's `grid_sample` with zero padding. `map_coordinates` cannot gather whole rows."""
    flat, axes = x.reshape(-1, *x.shape[2:]), range(1, x.ndim - 1)
    corners = compute_bilinear_corners(points, x.shape)
    return sum_pairwise(take_rows(flat, i) * jnp.expand_dims(weight, axes) for i, weight in corners)


def sample_farthest_points(
    points: Float[Array, "points channels"], priorities: Float[Array, " points"], count: int
) -> Int[Array, " count"]:
    """Greedily selects the point with the largest priority times squared distance to the selected.

    Distances are capped at 1, and are accumulated in float32.
    """
    squared_norms = jnp.sum(points.astype(jnp.float32) ** 2, axis=1)

    def select_point(distances: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        index = jnp.argmax(distances * priorities)
        # A CPU takes 4x as long for a matrix product.
        products = jnp.sum(points * points[index].astype(jnp.float32), axis=1)
        return jnp.minimum(distances, squared_norms + squared_norms[index] - 2 * products), index

    unroll = 1 if is_cpu() else 8  # An accelerator launches kernels for the loop counter too.
    return jax.lax.scan(select_point, jnp.ones_like(priorities), length=count, unroll=unroll)[1]


@jax.jit
def deformable_attention(
    values: Sequence[Float[Array, "_ _ heads channels"]],
    points: Float[Array, "queries heads levels samples 2"],
    weights: Float[Array, "queries heads levels samples"],
) -> Float[Array, "queries heads channels"]:
    """Returns each head's weighted sum of samples from all levels (Zhu et al., 2021).

    `points` and the sum are float32. The result has the dtype of `values`.
    """
    can_pack = values[0].dtype == jnp.bfloat16 and values[0].shape[-1] % 2 == 0
    return (_sum_packed if can_pack else _sum_unpacked)(values, points, weights)


class _Samples(NamedTuple):
    """One level's values, and the indices and weights with which they are gathered.

    Attributes:
        table: The values, padded with zeros so that the corners need no bounds check.
        cells: For each sample, the flat index in `table` of its top left corner.
        corner_weights: For each corner, in row-major order, each sample's weight.
    """

    table: Array
    cells: Sequence[Int[Array, "queries heads"]]
    corner_weights: Sequence[Sequence[Float[Array, "queries heads"]]]


def _locate_samples(values: Sequence[Array], points: Array, weights: Array) -> list[_Samples]:
    heads = values[0].shape[2]
    points = to_row_major(points.transpose(2, 4, 3, 0, 1))
    weights = to_row_major(weights.transpose(2, 3, 0, 1))
    levels = []
    for level, (x, y), weight in zip(values, points, weights, strict=True):
        rows, cols = level.shape[:2]
        table = optimization_barrier(jnp.pad(level, [(1, 2), (1, 2), (0, 0), (0, 0)]))
        x, y = (x * cols + 0.5).clip(0, cols + 1), (y * rows + 0.5).clip(0, rows + 1)
        cell = y.astype(jnp.int32) * (cols + 3) + x.astype(jnp.int32)
        x_fraction, y_fraction = x - jnp.floor(x), y - jnp.floor(y)
        corner_weights = [
            list(optimization_barrier(weight * row_weight * col_weight))
            for row_weight in (1 - y_fraction, y_fraction)
            for col_weight in (1 - x_fraction, x_fraction)
        ]
        cells = list(optimization_barrier(cell * heads + jnp.arange(heads)))
        levels.append(_Samples(table, cells, corner_weights))
    return levels


def _sum_samples(levels: Sequence[_Samples], unpack: Callable[[Array], list[Array]]) -> list[Array]:
    """Sums all gathers in one fusion. `unpack` converts rows to groups of float32 channels."""
    sums = []
    for table, cells, corner_weights in levels:
        cols, heads, channels = table.shape[-3:]
        offsets = [(i * cols + j) * heads for i in range(2) for j in range(2)]
        rows = table.reshape(-1, channels)
        terms = (
            [x * weight[point][..., None] for x in unpack(take_rows(rows, cell + offset))]
            for point, cell in enumerate(cells)
            for offset, weight in zip(offsets, corner_weights, strict=True)
        )
        sums.append([optimization_barrier(sum_pairwise(x)) for x in zip(*terms, strict=True)])
    return [sum_pairwise(group) for group in zip(*sums, strict=True)]


@jax.checkpoint  # The samples are 48 times the size of the result, so they are recomputed.
def _sum_unpacked(values: Sequence[Array], points: Array, weights: Array) -> Array:
    levels = _locate_samples([x.astype(jnp.float32) for x in values], points, weights)
    return _sum_samples(levels, lambda x: [x])[0].astype(values[0].dtype)


@jax.custom_vjp
def _sum_packed(values: Sequence[Array], points: Array, weights: Array) -> Array:
    """Gathers two bfloat16 channels per uint32. XLA's GPU backend fuses only 32-bit gathers."""

    def pack(x: Array) -> Array:
        low, high = jnp.split(x.view(jnp.uint16).astype(jnp.uint32), 2, axis=-1)
        return low | high << 16

    levels = _locate_samples(list(map(pack, values)), points, weights)
    return _sum_packed_batch(jax.tree.map(lambda x: x[None], levels))[0]


_sum_packed.defvjp(functools.partial(jax.vjp, _sum_unpacked), operator.call)


@merge_batch_axes  # A batched gather would store a pair of indices for each corner.
def _sum_packed_batch(levels: list[_Samples]) -> Array:
    def unpack(x: Array) -> list[Array]:
        return [(x << 16).view(jnp.float32), (x & np.uint32(0xFFFF0000)).view(jnp.float32)]

    def offset_by_image(level: _Samples) -> _Samples:
        starts = math.prod(level.table.shape[1:-1]) * jnp.arange(len(level.table))
        return level._replace(cells=[x + starts[:, None, None] for x in level.cells])

    # The barriers keep the sum in one kernel, apart from the indexing and the concatenation.
    halves = _sum_samples(jax.lax.optimization_barrier(list(map(offset_by_image, levels))), unpack)
    halves = jax.lax.optimization_barrier([x.astype(jnp.bfloat16) for x in halves])
    return jnp.concat(halves, axis=-1)
