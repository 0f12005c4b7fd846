"""Resizing as two small matrix products, and regrouping of pixels into patches.

`jax.image.resize` lacks PyTorch's cubic kernel, area averaging and traced sizes.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from ovs_jax.core import device
from ovs_jax.core.types import Array, Float, Int, UInt8, ndarray
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.cpu import resize as cpu
from ovs_jax.ops.linear import contract
from ovs_jax.ops.segments import Size

Kernel = Literal["linear", "cubic", "smooth", "area"]
"""The interpolation kernel. All use half-pixel centers.

"linear" and "cubic" are PyTorch's defaults: clamped edges, no antialiasing and a = -0.75. "smooth"
is its antialiased cubic: a = -0.5, widened when downsampling, and renormalized at the edges.
"area" averages the input that an output cell covers.
"""

KERNEL_RADII = {"linear": 1, "smooth": 2}  # In input cells, when upsampling.


def _evaluate_cubic(x: Any, a: float) -> Any:
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return near * (x <= 1) + far * ((x > 1) & (x < 2))


def compute_resize_matrix(
    source: int, target: int, kernel: Kernel, step: float | None = None
) -> Float[ndarray, "target source"]:
    """`step` is the output spacing in input cells, by default `source / target`."""
    step = step or source / target
    outputs, cells = np.arange(target)[:, None], np.arange(source)
    centers = (outputs + 0.5) * step - 0.5
    if kernel == "area":
        overlap = np.minimum((outputs + 1) * step, cells + 1) - np.maximum(outputs * step, cells)
        return (overlap.clip(0) / step).astype(np.float32)
    if kernel == "smooth":
        weights = _evaluate_cubic(np.abs(cells - centers) / max(step, 1), -0.5)
        return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    x = np.abs(taps - centers)
    weights = (1 - x).clip(0) if kernel == "linear" else _evaluate_cubic(x, -0.75)
    matrix = np.zeros((target, source), np.float32)
    np.add.at(matrix, (outputs, taps.clip(0, source - 1)), weights)
    return matrix


def compute_resize_weights(
    outputs: Int[Array, " outputs"],
    output_length: Array | int,
    inputs: Int[Array, " inputs"],
    input_length: Array | int,
    kernel: Kernel,
) -> Float[Array, "outputs inputs"]:
    """Returns a block of the "linear" or "smooth" `compute_resize_matrix` for traced lengths.

    `inputs` must include every cell that `outputs` read. Indices beyond a length have weight 0.
    """
    step = input_length / output_length
    distances = jnp.abs(inputs - ((outputs[:, None] + 0.5) * step - 0.5))
    if kernel == "linear":
        weights = (1 - distances).clip(0)
    else:
        weights = _evaluate_cubic(distances / jnp.maximum(step, 1), -0.5)
    weights = weights * (inputs < input_length) * (outputs < output_length)[:, None]
    weights = optimization_barrier(weights)
    return weights / weights.sum(axis=1, keepdims=True).clip(1e-6)


def upsample_maps(
    maps: Float[Array, "maps rows cols"],
    row_weights: Float[Array, "height rows"],
    col_weights: Float[Array, "width cols"],
) -> Float[Array, "maps height width"]:
    """Applies a resize matrix along each axis, in the dtype of `maps`."""
    if device.is_cpu():
        return cpu.upsample_maps(maps, row_weights, col_weights)
    # Each product contracts the last axis of its input, so that nothing is transposed in memory.
    resized_cols = contract("Xx,qyx->Xqy", col_weights, maps, maps.dtype)
    return contract("Yy,Xqy->YXq", row_weights, resized_cols, maps.dtype).transpose(2, 0, 1)


def resize(
    x: Float[Array, "rows cols channels"],
    size: tuple[int, ...],
    kernel: Kernel = "linear",
    step: float | None = None,
) -> Float[Array, "new_rows new_cols channels"]:
    """Resizes a channels-last map to `size`, as (rows, cols)."""
    if x.shape[:2] == tuple(size):
        return x
    matrices = [compute_resize_matrix(x.shape[i], size[i], kernel, step) for i in range(2)]
    if device.is_cpu():
        return cpu.resize(x, *matrices)
    resized_rows = contract("Yy,yxc->Yxc", matrices[0], x, x.dtype)
    return contract("Xx,Yxc->YXc", matrices[1], resized_rows, x.dtype)


def resize_image(
    image: UInt8[Array, "height width 3"], size: Size, resampling: Image.Resampling
) -> UInt8[Array, "new_height new_width 3"]:
    """Reproduces Pillow's `resize`: antialiased, columns first, and rounded after each axis."""
    method = {"BILINEAR": "linear", "BICUBIC": "cubic", "LANCZOS": "lanczos3"}[resampling.name]
    for shape in (len(image), size[1], 3), (*size, 3):
        if shape != image.shape:
            resized = jax.image.resize(image.astype(jnp.float32), shape, method)
            image = jnp.floor(resized + 0.5).clip(0, 255).astype(jnp.uint8)
    return image


def max_pool(
    x: Float[Array, "rows cols ..."], size: tuple[int, ...]
) -> Float[Array, "new_rows new_cols ..."]:
    """Adaptive max pooling: each output cell is the maximum of the input cells that it overlaps."""
    for axis, target in enumerate(size):
        edges = np.arange(target + 1)[:, None] * x.shape[axis]
        first, last = edges[:-1] // target, -(-edges[1:] // target) - 1
        taps = np.minimum(first + np.arange((last - first).max() + 1), last)
        x = jnp.take(x, taps, axis=axis).max(axis=axis + 1)
    return x


def include_transposed_shapes(shapes: Sequence[Size]) -> list[Size]:
    """Returns `shapes` followed by their transposes, without duplicates."""
    return list(dict.fromkeys([*shapes, *(shape[::-1] for shape in shapes)]))


def find_nearest_shape(shapes: Sequence[Size], height: int, width: int) -> Size:
    """Returns the shape or transposed shape whose aspect ratio is nearest to `height / width`."""
    candidates = include_transposed_shapes(shapes)
    return min(candidates, key=lambda shape: abs(math.log(shape[0] / shape[1] * width / height)))


def compute_nearest_indices(source: int, target: int) -> Int[ndarray, " target"]:
    """Returns the input cell at each output cell's center, along one axis."""
    return (2 * np.arange(target) + 1) * source // (2 * target)


def to_patches(x: Float[Array, "height width channels"], size: int) -> Float[Array, "rows cols _"]:
    """Stacks each `size` x `size` block into one cell, ordered by row, column and channel."""
    rows, cols = x.shape[0] // size, x.shape[1] // size
    return x.reshape(rows, size, cols, -1).swapaxes(1, 2).reshape(rows, cols, -1)


def from_patches(x: Float[Array, "rows cols _"], size: int) -> Float[Array, "height width _"]:
    """The inverse of `to_patches`."""
    rows, cols = x.shape[:2]
    return x.reshape(rows, cols, size, -1).swapaxes(1, 2).reshape(rows * size, cols * size, -1)


def gather_neighbours(
    x: Float[Array, "rows cols channels"], border: Literal["constant", "edge"] = "constant"
) -> Float[Array, "rows cols 9 channels"]:
    """Returns each cell's 3x3 neighborhood in row-major order. `border` is the padding mode."""
    rows, cols = x.shape[:2]
    x = jnp.pad(x, ((1, 1), (1, 1), (0, 0)), border)
    return jnp.stack([x[i : i + rows, j : j + cols] for i in range(3) for j in range(3)], axis=2)
