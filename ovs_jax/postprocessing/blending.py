"""Seamless blending of the class scores of overlapping tiles into a semantic result.

A tile's weight falls smoothly to zero at its edge. The image is rendered in blocks, each from one
tile's corner to the next tile's, as soon as all tiles that overlap it have been added.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.distributed import sharding
from ovs_jax.core.programs import ProgramCache
from ovs_jax.core.types import Array, Float
from ovs_jax.ops.resize import upsample_maps
from ovs_jax.ops.segments import Box, intersect_boxes
from ovs_jax.ops.tiling import Tiling
from ovs_jax.postprocessing.candidates import ScoreMaps
from ovs_jax.postprocessing.interface import PostprocessConfig, SegmentTable
from ovs_jax.postprocessing.rendering import render_batch
from ovs_jax.postprocessing.segmentation import Segmentation
from ovs_jax.postprocessing.tile_scores import TileScores
from ovs_jax.postprocessing.windows import WindowLayout

_MAX_TILES_PER_BLOCK = 9  # The stride exceeds a third of the side, so at most 3 x 3 tiles overlap.


class _BlockGeometry(NamedTuple):
    """A block's position in each overlapping tile, in pixels. Padding tiles have weight 0."""

    offsets: Float[Array, "tiles 2"]
    weights: Float[Array, " tiles"]
    block_size: Float[Array, " 2"]
    tile_size: Float[Array, " 2"]


def _blend_tiles(tiles: list[TileScores], geometry: _BlockGeometry) -> ScoreMaps:
    """Resamples the tiles' scores to a grid over the block, and returns their sum as a batch."""
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *tiles)
    count, *grid = tiles[0].maps.shape
    ids = stacked.ids.ravel()
    order = jnp.argsort(-(stacked.relevance * geometry.weights[:, None]).ravel())
    is_repeated = jnp.tril(ids[order, None] == ids[order], -1).any(axis=1)
    selected = order[unique_first := jnp.argsort(is_repeated)[:count]]

    def compute_weights(axis: int, index: Array, tile: TileScores) -> Float[Array, "cells cells"]:
        offset, fraction = geometry.offsets[index, axis], tile.valid_fraction[axis]
        cells = jnp.arange(grid[axis])
        pixels = offset + (cells + 0.5) * geometry.block_size[axis] / grid[axis]
        positions = (pixels / geometry.tile_size[axis]).clip(0, 1)[:, None]
        centers = (positions * fraction * grid[axis] - 0.5).clip(0, grid[axis] - 1)
        return (1 - jnp.abs(cells - centers)).clip(0) * jnp.sin(np.pi * positions) ** 2

    def add_tile(index: Array, total: Array) -> Array:
        tile = jax.tree.map(lambda x: x[index], stacked)
        weights = (compute_weights(i, index, tile) for i in range(2))
        matches = (ids[selected, None] == tile.ids) & (tile.relevance > 0)
        maps = upsample_maps(tile.maps, *weights)[matches.argmax(axis=1)]
        return total + maps * matches.any(axis=1)[:, None, None]

    tile_count = geometry.weights.sum().astype(jnp.int32)
    total = jax.lax.fori_loop(0, tile_count, add_tile, jnp.zeros((count, *grid)))
    total *= ~is_repeated[unique_first, None, None]
    blended = ScoreMaps.create(total / (total.sum(axis=0) + 1e-30), ids[selected] - 1)
    return jax.tree.map(lambda x: x[None], blended)


_blend = ProgramCache(lambda: _blend_tiles)


class TileBlender:
    """Accumulates tile scores in the order of `tiling`, and retains only those still needed."""

    def __init__(self, tiling: Tiling, config: PostprocessConfig) -> None:
        self._tiling, self._names = tiling, config.names
        self._tiles: list[tuple[Box, TileScores]] = []
        self._ids = np.empty(tiling.size, np.min_scalar_type(len(config.names)))
        self._score_sums, self._areas = np.zeros((2, len(config.names) + 1))

    def add(self, box: Box, scores: TileScores) -> None:
        self._tiles = [*(x for x in self._tiles if x[0][0].stop > box[0].start), (box, scores)]
        rows, cols = (
            slice(span.start, next((x.start for x in spans if x.start > span.start), span.stop))
            for span, spans in zip(box, (self._tiling.rows, self._tiling.cols), strict=True)
        )
        result = self._render_block((rows, cols))
        self._ids[rows, cols] = result.labels + 1
        for segment in result.segments:
            self._score_sums[segment.label + 1] += segment.score * segment.area
            self._areas[segment.label + 1] += segment.area

    def _render_block(self, block: Box) -> Segmentation:
        boxes, tiles = zip(*(x for x in self._tiles if intersect_boxes(x[0], block)), strict=True)
        padding = _MAX_TILES_PER_BLOCK - len(tiles)
        offsets = [[block[i].start - box[i].start for i in range(2)] for box in boxes]
        size = block[0].stop - block[0].start, block[1].stop - block[1].start
        weights = [1] * len(tiles) + [0] * padding
        fields = offsets + [[0, 0]] * padding, weights, size, self._tiling.tile_size
        geometry = _BlockGeometry(*(np.array(x, np.float32) for x in fields))
        mesh = sharding.make_mesh(jax.local_devices()[:1])
        inputs = sharding.shard_params(([*tiles, *tiles[:1] * padding], geometry), mesh)
        rows, cols = tiles[0].maps.shape[1:]
        layout = WindowLayout.create((4 * rows, 4 * cols), "linear")
        return render_batch(_blend((), *inputs), [size], layout, mesh, self._names)[0]

    def get_result(self) -> Segmentation:
        ids = np.arange(len(self._areas))
        table = SegmentTable(ids - 1, self._score_sums / self._areas.clip(1), ids)
        return Segmentation.from_ids(self._ids, table, self._names)
