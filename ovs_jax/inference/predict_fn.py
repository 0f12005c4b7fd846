"""The whole pipeline as one pure function, for use under `jax.jit`, `vmap` or sharding."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core import device
from ovs_jax.core.distributed import sharding
from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.core.types import Array, Float, Int, UInt8
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.inference.engine import InferenceEngine, ProposalBatch, SharedInputs
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.ops.barriers import map_chunks
from ovs_jax.ops.linear import ALIGNMENT
from ovs_jax.ops.segments import Size
from ovs_jax.postprocessing.candidates import InstanceMasks
from ovs_jax.postprocessing.interface import NONE, ClassFlags, PostprocessConfig, SegmentTable, Task
from ovs_jax.postprocessing.rendering import render_step
from ovs_jax.postprocessing.windows import WindowLayout

PLATFORMS = "cpu", "cuda", "tpu"

type ImageBatch = UInt8[Array, "batch height width 3"]
type PredictParams = tuple[SharedInputs, ClassFlags]
type PredictFn = Callable[[PredictParams, ImageBatch], PredictOutput]


class PredictOutput(NamedTuple):
    """A batch's results. The number of segments is fixed; unused ones have label -1.

    Attributes:
        labels: Each pixel's class index, or -1. Where instances overlap, the higher score wins.
        weights: Each image's λ for each domain, in the order of `Segmenter.domains`.
        segment_ids: Each pixel's segment index, or -1.
        segment_labels: Each segment's class index. A segment can be empty.
        segment_scores: Each segment's confidence.
        masks: For the instance task, each segment's full mask, with rows packed by `np.packbits`.
    """

    labels: Int[Array, "batch height width"]
    weights: Float[Array, "batch domains"]
    segment_ids: Int[Array, "batch height width"]
    segment_labels: Int[Array, "batch segments"]
    segment_scores: Float[Array, "batch segments"]
    masks: UInt8[Array, "batch segments height bytes"] | None


def resolve_platform(platform: str | None) -> str:
    """Validates `platform`. None selects the current platform."""
    if platform is not None and platform not in PLATFORMS:
        raise create_unknown_name_error("platform", platform, PLATFORMS)
    return platform or device.get_platform()


def create_params(
    engine: InferenceEngine, mixture: DecoderMixture, vocabulary: Vocabulary, *, exhaustive: bool
) -> PredictParams:
    """Returns all the arrays of a model with fixed classes, on the engine's devices."""
    capacity = len(vocabulary) + -(len(vocabulary) + 1) % ALIGNMENT
    encoded = engine.encode_vocabulary(vocabulary, exhaustive=exhaustive, capacity=capacity)
    config = PostprocessConfig("", vocabulary.names, vocabulary.things, exhaustive)
    flags = sharding.shard_params(config.get_flags(len(encoded.keys)), engine.mesh)
    return (engine.frozen, mixture, encoded), flags


def propose_images(
    engine: InferenceEngine, params: PredictParams, images: ImageBatch, size: Size
) -> tuple[ProposalBatch, Size]:
    """Resizes `images` to `size`, and returns their proposals, with λ, and the canvas shape."""
    (frozen, mixture, encoded), _ = params
    canvases = jax.vmap(functools.partial(engine.family.prepare_on_device, size=size))(images)
    batch = canvases, np.ones(len(images), bool)
    _, height, width, _ = canvases.pixels.shape
    return engine.propose_step((frozen, mixture, encoded.mean), batch), (height, width)


def create_predict_fn(engine: InferenceEngine, task: str, platform: str | None) -> PredictFn:
    """See `Segmenter.make_predict_fn`."""
    platform = resolve_platform(platform)

    def predict(params: PredictParams, images: ImageBatch) -> PredictOutput:
        if images.dtype != np.uint8 or images.shape[3:] != (3,) or not images.size:
            raise UserError(
                "images must be a non-empty uint8 RGB array of shape [batch, height, width, 3], "
                f"not {images.dtype} with shape {list(images.shape)}."
            )
        size = images.shape[1], images.shape[2]
        with device.target(platform):
            input_size = engine.family.size_for(*size)
            proposals, canvas_shape = propose_images(engine, params, images, input_size)
            candidates, weights = engine.select_step(Task(task), params, proposals)
            layout = WindowLayout.create(canvas_shape, engine.family.rules.kernel).fit_to(size)
            statistics = jnp.zeros((len(images), *candidates.get_statistics_shape()))
            batch = candidates, np.tile(np.int32(size), (len(images), 1)), statistics
            windows, _, tables = render_step(layout, 0, batch)
            pixels = jax.vmap(functools.partial(layout.join_windows, size=size))(windows)
            if isinstance(candidates, InstanceMasks):
                masks, ids = jax.vmap(_order_masks, (0, 0, None))(pixels, tables, size[1])
            else:
                masks, ids = None, jax.vmap(_look_up_ids)(pixels, tables)
        labels = jax.vmap(lambda x, i: jnp.append(x, NONE)[i])(tables.labels, ids)
        return PredictOutput(labels, weights, ids, tables.labels, tables.scores, masks)

    return predict


def _look_up_ids(pixels: Int[Array, "height width"], table: SegmentTable) -> Array:
    return jnp.where(table.labels[table.indices] == NONE, -1, table.indices)[pixels]


def _order_masks(
    bits: UInt8[Array, "masks height bytes"], table: SegmentTable, width: int
) -> tuple[UInt8[Array, "segments height bytes"], Int[Array, "height width"]]:
    """Returns each instance's mask, and the index of the first instance at each pixel."""
    masks = jnp.where((table.labels != NONE)[:, None, None], bits[table.indices], 0)

    def find_instance(rows: UInt8[Array, "rows segments bytes"]) -> Int[Array, "rows width"]:
        is_inside = jnp.unpackbits(rows, axis=2, count=width)
        return jnp.where(is_inside.any(axis=1), is_inside.argmax(axis=1), -1)

    return masks, map_chunks(find_instance, masks.swapaxes(0, 1), len(masks) * width)
