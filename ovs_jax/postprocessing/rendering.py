"""Rendering of a batch of candidates at arbitrary sizes, and transfer of the results to the host.

A call renders a fixed number of windows per image. The number of calls depends only on the largest
output, and device memory is independent of the output sizes.
"""

import collections
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ovs_jax.core.distributed import sharding
from ovs_jax.core.programs import compile_per_device, register_outputs
from ovs_jax.core.types import Array, Float, Int, ndarray
from ovs_jax.ops.reductions import sum_by_index
from ovs_jax.ops.segments import Size
from ovs_jax.postprocessing.candidates import InstanceMasks, PanopticMasks, ScoreMaps, SemanticMasks
from ovs_jax.postprocessing.interface import (
    Candidates,
    ClassFlags,
    Postprocessor,
    Prediction,
    SegmentTable,
    Task,
)
from ovs_jax.postprocessing.segmentation import Segmentation
from ovs_jax.postprocessing.tile_scores import TILE_TASK, TileScores, select_tile_scores
from ovs_jax.postprocessing.windows import WindowLayout, render_windows

_MAX_PENDING_CALLS = 2


def render_step(
    layout: WindowLayout,
    first: Int[Array, ""] | int,
    batch: tuple[Candidates, Int[Array, "batch 2"], Float[Array, "batch statistics maps"]],
) -> tuple[Array, Float[Array, "batch statistics maps"], SegmentTable]:
    """Renders each image's windows from index `first`, a multiple of `layout.window_count`.

    `batch` holds the candidates, the output sizes and the statistics of all previous windows.
    Returns the windows, the updated statistics and the tables, which are final after the last call.
    """

    def render_image(inputs: tuple[Candidates, Array, Array]) -> tuple[Array, Array, SegmentTable]:
        candidates, size, previous = inputs
        pixels, statistics = render_windows(candidates, size, first, layout)
        return pixels, previous + statistics, candidates.summarize(previous + statistics)

    return sharding.map_samples(render_image, batch, jnp.ones(len(batch[1]), bool))


def _count_step(
    id_count: int, _: None, batch: tuple[Int[Array, "batch ..."], Int[Array, "batch ..."], Array]
) -> Int[Array, "batch 3 ids"]:
    """Accumulates each id's intersection, predicted area and true area. True id 0 is ignored."""

    def count_image(predicted: Array, truth: Array, previous: Array) -> Array:
        groups = (truth, predicted == truth), (predicted, truth > 0), (truth, truth > 0)
        return previous + jnp.stack([sum_by_index(*group, id_count) for group in groups])

    return jax.vmap(count_image)(*batch)


def select_step(
    postprocessor: Postprocessor, task: Task, flags: ClassFlags, predictions: Prediction
) -> Candidates:
    """`Postprocessor.select` for a batch."""
    if task.name == TILE_TASK:
        return sharding.map_samples(lambda x: select_tile_scores(x, flags), predictions)
    return sharding.map_samples(lambda x: postprocessor.select(x, flags, task), predictions)


register_outputs(ScoreMaps, SemanticMasks, PanopticMasks, InstanceMasks, TileScores, SegmentTable)

select_batch = compile_per_device(select_step)
_render = compile_per_device(render_step, trace_key=())
_count = compile_per_device(_count_step)


def _iterate_calls(
    candidates: Candidates, sizes: Sequence[Size], layout: WindowLayout, mesh: Mesh
) -> Iterator[tuple[int, jax.Array, SegmentTable]]:
    """Yields each call's first window index, windows and tables, on the devices."""
    batch_size = len(candidates.maps)
    padded = np.array([*sizes, *[(1, 1)] * (batch_size - len(sizes))], np.int32)
    zeros = np.zeros((batch_size, *candidates.get_statistics_shape()), np.float32)
    device_sizes, statistics = sharding.shard_batch((padded, zeros), mesh)
    max_window_count = max(math.prod(layout.count_windows(size)) for size in sizes)
    for first in range(0, max_window_count, layout.window_count):
        batch = candidates, device_sizes, statistics
        windows, statistics, tables = _render((mesh, layout), np.int32(first), batch)
        yield first, windows, tables


def render_batch(
    candidates: Candidates,
    sizes: Sequence[Size],
    layout: WindowLayout,
    mesh: Mesh,
    names: Sequence[str],
) -> list[Segmentation]:
    """Returns the results of the first `len(sizes)` images of a batch that is sharded on `mesh`."""
    window_counts = [math.prod(layout.count_windows(size)) for size in sizes]
    parts: list[list[ndarray]] = [[] for _ in sizes]
    used_masks = [slice(None)] * len(sizes)
    if isinstance(candidates, InstanceMasks):
        used_masks = list(map(slice, jax.device_get(candidates.instances).count_masks()))

    def fetch_windows(first: int, windows: jax.Array) -> None:
        for i, image_windows in enumerate(np.asarray(windows)[: len(sizes)]):
            if first < window_counts[i]:  # A view would keep the whole batch in memory.
                parts[i].append(image_windows[: window_counts[i] - first, used_masks[i]].copy())

    pending: collections.deque[tuple[int, jax.Array]] = collections.deque()
    for first, windows, tables in _iterate_calls(candidates, sizes, layout, mesh):  # noqa: B007
        pending.append((first, jax.copy_to_host_async(windows)))
        if len(pending) > _MAX_PENDING_CALLS:
            fetch_windows(*pending.popleft())
    jax.copy_to_host_async(tables)
    while pending:
        fetch_windows(*pending.popleft())

    def build_segmentation(size: Size, part: list[ndarray], *columns: ndarray) -> Segmentation:
        pixels = layout.join_windows(part[0] if len(part) == 1 else np.concatenate(part), size)
        part.clear()
        if isinstance(candidates, InstanceMasks):
            return Segmentation.from_masks(pixels, SegmentTable(*columns), names, size)
        return Segmentation.from_ids(pixels, SegmentTable(*columns), names)

    return list(map(build_segmentation, sizes, parts, *map(np.asarray, tables)))


def count_batch(
    candidates: Candidates,
    truths: Sequence[Int[ndarray, "height width"]],
    layout: WindowLayout,
    mesh: Mesh,
    class_count: int,
) -> list[Int[ndarray, "3 classes"]]:
    """Returns each image's intersection, predicted area and true area per class.

    `candidates` must be semantic. The labels stay on the devices. A true label of -1 is ignored.
    """
    batch_size, id_count = len(candidates.maps), candidates.get_statistics_shape()[1]
    dtype = np.min_scalar_type(id_count)
    true_windows = [layout.split_windows((truth + 1).astype(dtype)) for truth in truths]
    counts = sharding.shard_batch(np.zeros((batch_size, 3, id_count), np.int32), mesh)
    sizes = [(truth.shape[0], truth.shape[1]) for truth in truths]
    for first, windows, _ in _iterate_calls(candidates, sizes, layout, mesh):
        true_ids = np.zeros(windows.shape, dtype)
        for row, image_windows in zip(true_ids, true_windows, strict=False):
            row[: len(image_windows[first:])] = image_windows[first : first + len(row)]
        counts = _count(
            (mesh, id_count), None, (windows, sharding.shard_batch(true_ids, mesh), counts)
        )
    return list(np.asarray(counts)[: len(truths), :, 1 : class_count + 1])
