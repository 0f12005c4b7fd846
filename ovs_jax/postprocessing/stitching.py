"""Merging of the results of overlapping tiles: class scores are blended, and instances matched."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ovs_jax.ops.segments import (
    Box,
    Segment,
    Size,
    intersect_boxes,
    iterate_mask_windows,
    to_relative_box,
)
from ovs_jax.ops.tiling import Tiling
from ovs_jax.postprocessing.blending import TileBlender
from ovs_jax.postprocessing.interface import PostprocessConfig
from ovs_jax.postprocessing.segmentation import Segmentation
from ovs_jax.postprocessing.tile_scores import TILE_TASK

_MATCH_IOU = 0.4  # Two tiles' masks are one instance above this IoU in the tiles' overlap.


class _InstanceMerger:
    """Collects the instances of all tiles, and merges those that match."""

    def __init__(self, tiling: Tiling) -> None:
        self._size = tiling.size
        self._tiles: list[tuple[Box, range]] = []
        self._parts: list[Segment] = []
        self._matches: list[tuple[int, int]] = []

    def add(self, box: Box, instances: Segmentation) -> None:
        corner, first = (box[0].start, box[1].start), len(self._parts)
        self._parts += [x.translate_to(corner, self._size) for x in instances.segments if x.area]
        new = range(first, len(self._parts))
        for other, old in self._tiles:
            if overlap := intersect_boxes(box, other):
                self._matches += self._match_parts(new, old, overlap)
        self._tiles.append((box, new))

    def _match_parts(self, new: range, old: range, overlap: Box) -> Iterator[tuple[int, int]]:
        """Yields one-to-one matches, greedily by descending IoU within `overlap`."""
        parts, pairs = self._parts, []
        groups = [[i for i in x if intersect_boxes(parts[i].slices, overlap)] for x in (new, old)]
        areas = {i: np.count_nonzero(parts[i].crop_mask(*overlap)) for x in groups for i in x}
        for i, j in itertools.product(*groups):
            if parts[i].label == parts[j].label and (area := parts[i].count_intersection(parts[j])):
                pairs.append((area / (areas[i] + areas[j] - area), i, j))
        matched: set[int] = set()
        for iou, i, j in sorted(pairs, reverse=True):
            if iou > _MATCH_IOU and matched.isdisjoint((i, j)):
                matched.update((i, j))
                yield i, j

    def _is_fragment(self, part: Segment, tile: Box) -> bool:
        """Whether `tile` truncates the unmatched `part`, and another tile contains it entirely."""
        rows, cols = (
            slice(max(x.start - 1, 0), min(x.stop + 1, length))
            for x, length in zip(part.slices, self._size, strict=True)
        )

        def contains_part(box: Box) -> bool:
            return intersect_boxes(box, (rows, cols)) == (rows, cols)

        return not contains_part(tile) and any(contains_part(box) for box, _ in self._tiles)

    def get_segments(self) -> list[Segment]:
        """Returns the merged instances by descending score."""
        from scipy.cluster.hierarchy import DisjointSet

        groups = DisjointSet(range(len(self._parts)))
        for pair in self._matches:
            groups.merge(*pair)
        part_tiles = [box for box, members in self._tiles for _ in members]
        objects = []
        for first, *others in map(sorted, groups.subsets()):
            if others or not self._is_fragment(self._parts[first], part_tiles[first]):
                parts = sorted((self._parts[i] for i in (first, *others)), key=lambda x: -x.score)
                objects.append(Segment.union(parts))
        return sorted(objects, key=lambda segment: -segment.score)


def _split_region(region: Segment, objects: list[Segment], size: Size) -> Iterator[Segment]:
    """Splits `region` among `objects`. An uncovered pixel joins the nearest connected one."""
    from scipy import ndimage

    (rows, cols), inside = region.slices, region.crop
    ids = np.zeros(inside.shape, np.int32)
    for index, instance in reversed(list(enumerate(objects, start=1))):
        if box := intersect_boxes(instance.slices, region.slices):
            ids[to_relative_box(box, region.slices)][instance.crop_mask(*box)] = index
    ids *= inside
    for _, component, (top, left) in iterate_mask_windows(ndimage.label(inside)[0] - 1):
        crop = ids[top : top + component.shape[0], left : left + component.shape[1]]
        seeds = crop * component
        if (max_id := seeds.max()) and np.any((seeds > 0) & (seeds < max_id)):
            nearest = ndimage.distance_transform_edt(
                seeds == 0, return_distances=False, return_indices=True
            )
            crop[component] = seeds[*nearest][component]
        else:
            crop[component] = max_id
    for index, window, (top, left) in iterate_mask_windows(ids - 1):
        corner = rows.start + top, cols.start + left
        score = objects[index].score
        yield Segment.from_window(region.label, region.name, score, window, corner, size)


def get_tile_configs(config: PostprocessConfig) -> list[PostprocessConfig]:
    """Returns the configs that `Stitcher.add` requires per tile: scores, instances, or overlap."""
    scores = dataclasses.replace(config, task=TILE_TASK)
    if config.task == "panoptic":
        return [scores, dataclasses.replace(config, task="instance", exhaustive=False)]
    return [scores if config.task == "semantic" else config]


class Stitcher:
    """Builds one image's result from the results of its tiles, in the order of `tiling`."""

    def __init__(self, tiling: Tiling, config: PostprocessConfig) -> None:
        self._boxes, self._size, self._things = iter(tiling), tiling.size, config.things
        self._blender = TileBlender(tiling, config) if config.task != "instance" else None
        self._merger = _InstanceMerger(tiling) if config.task != "semantic" else None

    def add(self, results: Iterator[Any]) -> None:
        """Consumes the next tile's result for each of `get_tile_configs` from `results`."""
        box = next(self._boxes)
        for accumulator in (self._blender, self._merger):
            if accumulator:
                accumulator.add(box, next(results))

    def get_result(self) -> Segmentation:
        objects = self._merger.get_segments() if self._merger else []
        if not self._blender:
            return Segmentation.from_segments(objects, self._size)
        if not self._merger:
            return self._blender.get_result()
        segments: list[Segment] = []
        for region in self._blender.get_result().segments:
            if region.label in self._things:
                instances = [x for x in objects if x.label == region.label]
                segments += _split_region(region, instances, self._size)
            else:
                segments.append(region)
        return Segmentation.from_segments(segments, self._size)
