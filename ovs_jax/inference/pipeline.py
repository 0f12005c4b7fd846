"""Turns a stream of images into results, overlapping host and device work.

Each batch passes through three stages, each in its own threads: upload, select and render.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core import device
from ovs_jax.core.distributed import sharding
from ovs_jax.core.errors import check_integer
from ovs_jax.core.types import Float, Int, ndarray
from ovs_jax.data.batching import Batch, group_batches, map_ahead, restore_order
from ovs_jax.data.images import ImageLike, decode_image
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.inference.engine import EncodeFn, InferenceEngine, InputBatch, get_class_capacity
from ovs_jax.inference.mixture import DecoderMixture, DomainWeights
from ovs_jax.inference.shared_mixtures import ProposalEnsemble, predict_mixtures
from ovs_jax.models.interface import Family, PaddedImage
from ovs_jax.ops.segments import Size
from ovs_jax.ops.tiling import Tiling
from ovs_jax.postprocessing.interface import Candidates, PostprocessConfig
from ovs_jax.postprocessing.rendering import count_batch, render_batch, select_batch
from ovs_jax.postprocessing.stitching import Stitcher, get_tile_configs
from ovs_jax.postprocessing.tile_scores import TileScores
from ovs_jax.postprocessing.windows import WindowLayout

_TILE_SIDE_RANGE = 64, 16384
_STAGE_THREAD_COUNT = 3  # For each of the upload and render stages, on an accelerator.
_BYTES_PER_PIXEL = 4  # An estimate for a queued image's source and result, per output pixel.


class PreparedImage(NamedTuple):
    """An image that has been resized and padded for the model.

    Attributes:
        size: The height and width of its results.
        canvases: One for the whole image, or a lazy iterable with one per tile.
        tiling: The tile positions, if there are several tiles.
        ground_truth: If given, an untiled semantic result is replaced by `count_batch`'s counts.
    """

    size: Size
    canvases: Iterable[PaddedImage]
    tiling: Tiling | None = None
    ground_truth: Int[ndarray, "height width"] | None = None

    @classmethod
    def read(cls, family: Family, image: ImageLike, side: int | None = None) -> "PreparedImage":
        """Decodes an image, and splits it into tiles of `side` pixels, if given.

        Unless `family.options.exact` is set, an untiled JPEG file is decoded at a reduced scale.
        """
        needs_all_pixels = bool(side) or family.options.exact
        pixels, size = decode_image(image, None if needs_all_pixels else family.size_for)
        if side and len(tiling := Tiling.create(size, side)) > 1:
            array = np.asarray(pixels)
            return cls(size, (family.prepare(array[box]) for box in tiling), tiling)
        return cls(size, [family.prepare(pixels, size)])


class ImageOutput(NamedTuple):
    """One image's result for each config, and its λ."""

    results: list[Any]
    weights: Float[ndarray, " domains"]


class _Item(NamedTuple):
    """The unit of batching: the canvas of a whole image or of one tile."""

    tag: Any
    canvas: PaddedImage
    size: Size
    tiling: Tiling | None
    ground_truth: Int[ndarray, "height width"] | None


type _Selection = tuple[list[Candidates], Mapping[int, DomainWeights]]
"""A batch's candidates for each config, and λ by index of each mixture that gives them."""

type _ItemOutputs = tuple[_Item, list[ImageOutput]]


def get_tile_side(family: Family, tile: int | bool | None) -> int | None:
    """Validates `tile`. True selects the model's square input size, so tiles are not resized."""
    if tile is None or tile is False:
        return None
    if tile is True:
        return family.prepare(np.zeros((1, 1, 3), np.uint8)).shape[0]
    check_integer("tile", tile, *_TILE_SIDE_RANGE)
    return int(tile)


class Pipeline:
    """Runs decoder mixtures and tasks, for one vocabulary, on streams of images.

    Args:
        tasks: The tasks to run with each mixture.
        exhaustive: Whether every pixel gets one of the classes.
        max_instances: Overrides the family's limit on instances per image.
        encode: Replaces `engine.encode`, for example with a feature cache.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        mixtures: Sequence[DecoderMixture | ProposalEnsemble],
        vocabulary: Vocabulary,
        tasks: Sequence[str] = ("semantic",),
        *,
        exhaustive: bool,
        max_instances: int | None = None,
        batch_size: int | None = None,
        encode: EncodeFn | None = None,
    ) -> None:
        self.batch_size = engine.get_batch_size(batch_size, len(vocabulary))
        self.engine, self._mixtures, self._platform = engine, mixtures, device.target.value
        self._is_comparison = len(mixtures) > 1 or isinstance(mixtures[0], ProposalEnsemble)
        self._encode = encode or (engine.encode if self._is_comparison else None)
        capacity = get_class_capacity(len(vocabulary))
        encoded = engine.encode_vocabulary(vocabulary, exhaustive=exhaustive, capacity=capacity)
        settings = vocabulary.names, vocabulary.things, exhaustive, max_instances
        self._configs = [PostprocessConfig(task, *settings) for task in tasks]
        self._tile_configs = [x for config in self._configs for x in get_tile_configs(config)]
        self._vocabulary, capacity = encoded, len(encoded.keys)  # Some families do not pad.
        self._get_flags = functools.cache(
            lambda x: sharding.shard_params(x.get_flags(capacity), engine.mesh)
        )

    def run[T](
        self, images: Iterable[tuple[T, PreparedImage]]
    ) -> Iterator[tuple[T, list[ImageOutput]]]:
        """Yields, lazily and in order, each image's tag and its output for each mixture."""
        batches: Iterator[Any] = group_batches(
            (item for tag, image in images for item in _split_image(tag, image)),
            key=lambda x: (x.canvas.shape, x.tiling is None),
            batch_size=self.batch_size,
            get_byte_count=lambda x: x.canvas.pixels.nbytes + _BYTES_PER_PIXEL * math.prod(x.size),
        )
        with device.target(self._platform):
            host_threads = 1 if device.is_cpu() else _STAGE_THREAD_COUNT
        stages: list[tuple[Any, int]]
        stages = [(self._upload, host_threads), (self._select, 1), (self._render, host_threads)]
        if self._encode or host_threads == 1:
            stages = [(self._run_stages, 1)]
        for stage, thread_count in stages:
            function = functools.partial(self._call_on_platform, stage)
            batches = map_ahead(function, batches, ahead=thread_count, threads=thread_count)
        return self._stitch(restore_order(batches))

    def _call_on_platform(self, stage: Any, argument: Any) -> Any:
        with device.target(self._platform):  # Worker threads do not inherit the target.
            return stage(argument)

    def _get_configs(self, batch: Batch[_Item]) -> list[PostprocessConfig]:
        return self._tile_configs if batch.items[0].tiling else self._configs

    def _run_stages(self, batch: Batch[_Item]) -> Batch[_ItemOutputs]:
        return self._render(self._select(self._upload(batch)))

    def _upload(self, batch: Batch[_Item]) -> tuple[Batch[_Item], InputBatch]:
        canvases = [item.canvas for item in batch.items]
        inputs = self._encode(canvases, self.batch_size) if self._encode else canvases
        return batch, self.engine.stack_batch(inputs, self.batch_size)

    def _select(
        self, uploaded: tuple[Batch[_Item], InputBatch]
    ) -> tuple[Batch[_Item], Iterable[_Selection]]:
        (batch, inputs), engine, vocabulary = uploaded, self.engine, self._vocabulary
        tasks = [(self._get_flags(x), x.get_task()) for x in self._get_configs(batch)]
        if self._is_comparison:  # Lazy, so only one mixture's masks are on the devices at a time.
            settings = engine.mesh, engine.family.rules
            return batch, (
                ([select_batch((*settings, task), flags, x) for flags, task in tasks], weights)
                for x, weights in predict_mixtures(engine, self._mixtures, inputs, vocabulary)
            )
        (mixture,) = self._mixtures
        assert isinstance(mixture, DecoderMixture)
        proposals, candidates = engine.propose(mixture, inputs, vocabulary), []
        for flags, task in tasks:
            selected, weights = engine.select(mixture, proposals, vocabulary, flags, task)
            proposals = proposals._replace(domain_weights=weights)
            candidates.append(selected)
        return batch, [(candidates, {0: weights})]

    def _render(self, selected: tuple[Batch[_Item], Iterable[_Selection]]) -> Batch[_ItemOutputs]:
        batch, selections = selected
        outputs: dict[int, list[ImageOutput]] = {}
        for candidates, weights in selections:
            pairs = zip(self._get_configs(batch), candidates, strict=True)
            by_config = [self._render_task(batch.items, *pair) for pair in pairs]
            results = list(map(list, zip(*by_config, strict=True)))
            for index, rows in weights.items():
                outputs[index] = list(map(ImageOutput, results, np.asarray(rows)))
        by_item = zip(*(outputs[index] for index in range(len(self._mixtures))), strict=True)
        return Batch(batch.indices, list(zip(batch.items, map(list, by_item), strict=True)))

    def _render_task(
        self, items: Sequence[_Item], config: PostprocessConfig, candidates: Candidates
    ) -> list[Any]:
        mesh, (height, width, _) = self.engine.mesh, items[0].canvas.shape
        if isinstance(candidates, TileScores):
            return _unstack_tiles(jax.device_put(candidates, jax.local_devices()[0]))[: len(items)]
        layout = WindowLayout.create((height, width), self.engine.family.rules.kernel)
        ground_truths = [x.ground_truth for x in items if x.ground_truth is not None]
        if ground_truths and config.task == "semantic":
            return count_batch(candidates, ground_truths, layout, mesh, len(config.names))
        return render_batch(candidates, [item.size for item in items], layout, mesh, config.names)

    def _stitch(self, items: Iterator[_ItemOutputs]) -> Iterator[tuple[Any, list[ImageOutput]]]:
        """Merges the consecutive tiles of each tiled image. Other images pass through."""
        for item, outputs in items:
            if item.tiling:
                remaining = (next(items)[1] for _ in range(len(item.tiling) - 1))
                outputs = self._join_tiles(item.tiling, itertools.chain([outputs], remaining))
            yield item.tag, outputs

    def _join_tiles(self, tiling: Tiling, tiles: Iterable[list[ImageOutput]]) -> list[ImageOutput]:
        stitchers = [[Stitcher(tiling, config) for config in self._configs] for _ in self._mixtures]
        weights: list[list[ndarray]] = [[] for _ in self._mixtures]
        for outputs in tiles:
            for row, tile_weights, output in zip(stitchers, weights, outputs, strict=True):
                tile_weights.append(output.weights)
                results = iter(output.results)
                for stitcher in row:
                    self._call_on_platform(stitcher.add, results)
        return [
            ImageOutput([stitcher.get_result() for stitcher in row], np.mean(tile_weights, axis=0))
            for row, tile_weights in zip(stitchers, weights, strict=True)
        ]


def _split_image(tag: Any, image: PreparedImage) -> Iterator[_Item]:
    size, canvases, tiling, ground_truth = image
    if tiling:
        size, ground_truth = tiling.tile_size, None
    return (_Item(tag, canvas, size, tiling, ground_truth) for canvas in canvases)


@jax.jit
def _unstack_tiles(batch: TileScores) -> list[TileScores]:
    return list(map(TileScores, *map(jnp.unstack, batch)))
