"""Upsampling of maps to an output of any size, in windows of one static shape.

The output size is traced, so it causes no recompilation, and upsampled maps exist for only one
window at a time. The platform selects the `WindowLayout`, on which no result depends.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core import device
from ovs_jax.core.types import Array, Bool, DTypeLike, Float, Int, PyTree, UInt32, ndarray
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.linear import contract, sum_pairwise, take_rows
from ovs_jax.ops.reductions import find_maximum
from ovs_jax.ops.resize import KERNEL_RADII, Kernel, compute_resize_weights, upsample_maps
from ovs_jax.ops.segments import Size
from ovs_jax.postprocessing.interface import Candidates

_CPU_WINDOW_SIDE, _CPU_WINDOW_COUNT = 48, 320
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 4, 32
_STATIC_CHUNK_SIZE = 256

_SLICE_FACTORS = 1, 2
"""The compiled slice lengths, as multiples of the cells per window at the padded image's scale."""


@dataclasses.dataclass(frozen=True)
class WindowLayout:
    """The static shapes of rendering.

    Attributes:
        padded_shape: The height and width of the padded image that the maps cover.
        kernel: The kernel that resizes maps.
        window_shape: The height and width of a window. The width is a multiple of 8.
        window_count: Windows per image in one call.
        chunk_size: Maps that are upsampled at once.
        is_local: Whether a window reads only its slice of the grid, and unneeded ones are skipped.
    """

    padded_shape: Size
    kernel: Kernel
    window_shape: Size
    window_count: int
    chunk_size: int
    is_local: bool

    @classmethod
    def create(cls, padded_shape: Size, kernel: Kernel) -> "WindowLayout":
        """A CPU's windows fit its cache. An accelerator's are quarters of the image."""
        if device.is_cpu():
            shape = _CPU_WINDOW_SIDE, _CPU_WINDOW_SIDE
            return cls(padded_shape, kernel, shape, _CPU_WINDOW_COUNT, _CPU_CHUNK_SIZE, True)
        shape = _divide_evenly(padded_shape, (2, 2))
        return cls(padded_shape, kernel, shape, 4, _ACCELERATOR_CHUNK_SIZE, False)

    def fit_to(self, size: Size) -> "WindowLayout":
        """Returns the layout that renders a static `size` in one call, with little padding."""
        counts = self.count_windows(size)
        return dataclasses.replace(
            self,
            window_shape=_divide_evenly(size, counts),
            window_count=math.prod(counts),
            chunk_size=self.chunk_size if self.is_local else _STATIC_CHUNK_SIZE,
        )

    def count_windows(self, size: PyTree) -> PyTree:
        """Returns the numbers of rows and columns of windows in an output of `size`."""
        return -(-size[0] // self.window_shape[0]), -(-size[1] // self.window_shape[1])

    def join_windows[T: Array](self, windows: T, size: Size) -> T:
        """Joins [windows, ..., rows, cols] into [..., height, width]. Columns may be bit-packed."""
        counts, (_, *inner, rows, cols) = self.count_windows(size), windows.shape
        grid = windows[: math.prod(counts)].reshape(*counts, -1, rows, cols)
        joined = grid.transpose(2, 0, 3, 1, 4).reshape(*inner, counts[0] * rows, counts[1] * cols)
        return joined[..., : size[0], : -(-size[1] * cols // self.window_shape[1])]  # type: ignore[return-value]

    def split_windows(self, image: Int[ndarray, "height width"]) -> Int[ndarray, "windows _ _"]:
        """The inverse of `join_windows`. It pads with 0."""
        rows, cols = self.window_shape
        padded = np.pad(image, [(0, -len(image) % rows), (0, -image.shape[1] % cols)])
        grid = padded.reshape(len(padded) // rows, rows, -1, cols)
        return grid.swapaxes(1, 2).reshape(-1, rows, cols)


def _divide_evenly(size: Size, counts: Size) -> Size:
    rows, cols = (-(-side // (8 * count)) * 8 for side, count in zip(size, counts, strict=True))
    return rows, cols


type Chunk = Int[Array, " chunk"] | slice  # An index into the maps. It may contain duplicates.


class Window(NamedTuple):
    """One window of the output, and the slice of the grid that it reads.

    Attributes:
        corner: The slice's first row and column.
        row_weights: The slice's resize matrix for rows. It is 0 beyond the output's edge.
        col_weights: The same for the columns.
    """

    layout: WindowLayout
    corner: tuple[Array | int, Array | int]
    row_weights: Float[Array, "height rows"]
    col_weights: Float[Array, "width cols"]

    def slice_maps(self, maps: Array) -> Array:
        shape = len(maps), self.row_weights.shape[1], self.col_weights.shape[1]
        cells = jax.lax.dynamic_slice(maps, (0, *self.corner), shape, allow_negative_indices=False)
        return optimization_barrier(cells)

    def upsample(self, maps: Array, chunk: Chunk) -> Float[Array, "chunk height width"]:
        """Returns `maps[chunk]` at the window's pixels, in the dtype of `maps`."""
        cells = self.slice_maps(maps if isinstance(chunk, slice) else take_rows(maps, chunk))
        return upsample_maps(cells, self.row_weights, self.col_weights)

    def get_pixel_mask(self) -> Bool[Array, "height width"]:
        """Returns which pixels lie inside the output."""
        return self._flag_nonzero_weights(axis=1)

    def find_flagged(self, flags: UInt32[Array, "words _ _"], count: int) -> Bool[Array, " count"]:
        """Returns which of `count` maps have a bit of `pack_flags` in a cell that a pixel reads."""
        is_read = self._flag_nonzero_weights(axis=0)
        words = (self.slice_maps(flags) * is_read).reshape(len(flags), -1)
        words = jnp.bitwise_or.reduce(words, axis=1)
        return (words[:, None] >> np.arange(32, dtype=np.uint32) & 1).ravel()[:count] > 0

    def _flag_nonzero_weights(self, axis: int) -> Array:
        rows = jnp.any(self.row_weights, axis=axis)[:, None]
        return optimization_barrier(rows & jnp.any(self.col_weights, axis=axis))


def pack_flags(flags: Bool[Array, "maps rows cols"]) -> UInt32[Array, "words rows cols"]:
    """Packs the flags of 32 maps into each word, so that a window finds its maps in few reads."""
    padded = jnp.pad(flags, [(0, -len(flags) % 32), (0, 0), (0, 0)])
    bits = padded.reshape(-1, 32, *flags.shape[1:])
    return optimization_barrier(sum_pairwise(bits[:, i].astype(jnp.uint32) << i for i in range(32)))


class _Axis(NamedTuple):
    """How one axis of the grid maps to the output.

    With a `valid_length`, maps are resized to `padded_length`, cropped, and resized again.
    """

    kernel: Kernel
    cell_count: int
    padded_length: int
    valid_length: Int[Array, ""] | None
    output_length: Int[Array, ""]
    window_start: Int[Array, ""]
    window_length: int

    def get_support(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Returns the first cell that the window may read, and an upper bound on their number."""
        cells_per_pixel = self.cell_count / self.padded_length
        length = self.padded_length if self.valid_length is None else self.valid_length
        step = cells_per_pixel * length / self.output_length
        scale = jnp.maximum(step, cells_per_pixel) if self.kernel == "smooth" else cells_per_pixel
        margin = KERNEL_RADII[self.kernel] * (1 + scale)
        first = jnp.floor((self.window_start + 0.5) * step - 0.5 - margin) + 1
        return first, jnp.minimum((self.window_length - 1) * step + 2 * margin + 1, self.cell_count)

    def get_slice_length(self, factor: float) -> int:
        cells_per_window = self.window_length * self.cell_count / self.padded_length
        return min(
            math.ceil(factor * cells_per_window) + 2 + 2 * KERNEL_RADII[self.kernel],
            self.cell_count,
        )

    def compute_weights(self, length: int, dtype: DTypeLike) -> tuple[Array | int, Array]:
        """Returns the start of the window's slice of `length` cells, and its resize matrix."""
        start: Array | int = 0
        if length < self.cell_count:
            start = self.get_support()[0].astype(jnp.int32).clip(0, self.cell_count - length)
        cells = start + jnp.arange(length), self.cell_count
        pixels = self.window_start + jnp.arange(self.window_length), self.output_length
        if self.valid_length is None:
            return start, compute_resize_weights(*pixels, *cells, self.kernel)
        offsets = jnp.arange(-(-length * self.padded_length // self.cell_count))
        padded = start * self.padded_length // self.cell_count + offsets
        to_padded = compute_resize_weights(padded, self.padded_length, *cells, self.kernel)
        to_output = compute_resize_weights(*pixels, padded, self.valid_length, self.kernel)
        to_output, to_padded = map(optimization_barrier, (to_output, to_padded))
        return start, contract("pu,uc->pc", to_output, to_padded, dtype)


def _render_window(
    candidates: Candidates, size: Array, index: Array | int, layout: WindowLayout
) -> tuple[Array, Array]:
    maps, valid_size = candidates.maps, candidates.valid_size
    position = jnp.divmod(index, layout.count_windows(size)[1])
    axes = [
        _Axis(
            layout.kernel,
            maps.shape[1 + i],
            layout.padded_shape[i],
            None if valid_size is None else valid_size[i],
            size[i],
            position[i] * layout.window_shape[i],
            layout.window_shape[i],
        )
        for i in range(2)
    ]

    def render_slice(shape: tuple[int, ...]) -> tuple[Array, Array]:
        (top, rows), (left, cols) = map(_Axis.compute_weights, axes, shape, [maps.dtype] * 2)
        return candidates.render(Window(layout, *optimization_barrier(((top, left), rows, cols))))

    if not layout.is_local:
        return render_slice(maps.shape[1:])
    slices = (tuple(axis.get_slice_length(factor) for axis in axes) for factor in _SLICE_FACTORS)
    shapes = list(dict.fromkeys([*slices, maps.shape[1:]]))
    required = jnp.stack([axis.get_support()[1] for axis in axes])
    branch = jnp.all(np.array(shapes) >= required, axis=1).argmax()
    return jax.lax.switch(branch, [functools.partial(render_slice, x) for x in shapes])


def render_windows(
    candidates: Candidates, size: Int[Array, " 2"], first: Array | int, layout: WindowLayout
) -> tuple[Array, Float[Array, "statistics maps"]]:
    """Renders `layout.window_count` windows of one image, in row-major order from index `first`.

    Returns their ids or packed masks, stacked, and the sum of their statistics.
    """
    render = jax.jit(functools.partial(_render_window, layout=layout))
    pixels, statistics = jax.eval_shape(render, candidates, size, first)

    def add_window(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        pixels, statistics = render(candidates, size, first + i)
        return jax.lax.dynamic_update_index_in_dim(carry[0], pixels, i, 0), carry[1] + statistics

    count: Array | int = layout.window_count
    if layout.is_local:
        count = jnp.minimum(math.prod(layout.count_windows(size)) - first, count)
    stacked = jnp.zeros((layout.window_count, *pixels.shape), pixels.dtype)
    return jax.lax.fori_loop(0, count, add_window, (stacked, jnp.zeros_like(statistics)))


def fold_chunks[T](
    function: Callable[[T, Chunk], T], initial: T, is_needed: Bool[Array, " maps"], chunk_size: int
) -> T:
    """Folds `function(carry, chunk)` over the needed maps, or over all if they fit one chunk."""
    if len(is_needed) <= chunk_size:
        return function(initial, slice(None))
    count, length = is_needed.sum(), len(is_needed) + -len(is_needed) % chunk_size
    order = optimization_barrier(jnp.flatnonzero(is_needed, size=length))
    order = optimization_barrier(jnp.where(jnp.arange(length) < count, order, order[0]))

    def add_chunk(i: Array, carry: T) -> T:
        chunk = jax.lax.dynamic_slice_in_dim(order, i * chunk_size, chunk_size)
        return function(carry, optimization_barrier(chunk))

    return jax.lax.fori_loop(0, -(-count // chunk_size), add_chunk, initial)


class RunningArgmax(NamedTuple):
    """A running argmax over chunks of maps. Ties resolve to the earlier map."""

    ids: Int[Array, "height width"]
    value: Float[Array, "height width"]

    @classmethod
    def create(cls, window: Window, index: Array | int = 0) -> "RunningArgmax":
        shape = window.layout.window_shape
        return cls(jnp.full(shape, index, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32))

    def update(self, values: Float[Array, "chunk height width"], chunk: Chunk) -> "RunningArgmax":
        index, value = find_maximum(values)
        index = index if isinstance(chunk, slice) else take_rows(chunk, index)
        ids = jnp.where(value > self.value, index, self.ids)
        return RunningArgmax(ids, jnp.maximum(value, self.value))
