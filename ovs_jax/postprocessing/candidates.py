"""The four implementations of `Candidates`, which convert maps on the mask grid to pixels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Bool, Float, Int, UInt32
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.linear import take_rows
from ovs_jax.ops.reductions import combine_maps, find_maximum, sum_by_index
from ovs_jax.ops.resize import Kernel
from ovs_jax.postprocessing.bounds import flag_undominated_cells
from ovs_jax.postprocessing.interface import NONE, SegmentTable
from ovs_jax.postprocessing.windows import Chunk, RunningArgmax, Window, fold_chunks, pack_flags

_CLASS_CHUNK_FACTOR = 8  # Chunks of classes are larger, since each rereads all upsampled masks.
_MIN_LOGIT = -60  # Keeps the sigmoid from underflowing to 0, where all scores would tie.

type _ArgmaxCarry = tuple[RunningArgmax, jax.Array]
type _ArrayPair = tuple[jax.Array, jax.Array]


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + jnp.exp(-jnp.maximum(x.astype(jnp.float32), _MIN_LOGIT)))


def _downcast_ids(ids: Int[Array, "height width"], count: int) -> Int[Array, "height width"]:
    return ids.astype(np.min_scalar_type(count - 1))


class ScoreMaps(NamedTuple):
    """Each pixel takes the id of the map that is largest there, after linear upsampling.

    Attributes:
        maps: One for each segment.
        ids: Each map's segment, unless that is its own index.
        undominated_flags: The packed `flag_undominated_cells`.
        labels: Each segment's class.
        scores: Each segment's confidence.
    """

    maps: Float[Array, "maps rows cols"]
    ids: Int[Array, " maps"] | None
    undominated_flags: UInt32[Array, "words rows cols"]
    labels: Int[Array, " segments"]
    scores: Float[Array, " segments"]
    valid_size: None = None

    @classmethod
    def create(cls, maps: Array, labels: Array, scores: Array | None = None) -> "ScoreMaps":
        """By default a segment's score is its map's mean over the cells where it is the largest."""
        argmax, maximum = optimization_barrier(find_maximum(maps))
        if scores is None:
            terms = maximum, jnp.ones_like(maximum)
            totals, areas = (sum_by_index(argmax, x, len(maps)) for x in terms)
            scores = totals / areas.clip(1)
        return cls(maps, None, pack_flags(flag_undominated_cells(maps, argmax)), labels, scores)

    def get_statistics_shape(self) -> tuple[int, int]:
        return 1, self.labels.shape[-1]

    def render(self, window: Window) -> tuple[Array, Array]:
        def add_chunk(best: RunningArgmax, chunk: Chunk) -> RunningArgmax:
            return best.update(window.upsample(self.maps, chunk), chunk)

        is_undominated = window.find_flagged(self.undominated_flags, len(self.maps))
        initial = RunningArgmax.create(window, jnp.argmax(is_undominated))
        is_needed = is_undominated & (is_undominated.sum() > 1)
        best = fold_chunks(add_chunk, initial, is_needed, window.layout.chunk_size)
        ids = best.ids if self.ids is None else take_rows(self.ids, best.ids)
        return _downcast_ids(ids, len(self.maps)), jnp.zeros(self.get_statistics_shape())

    def summarize(self, statistics: Array) -> SegmentTable:
        return SegmentTable(self.labels, self.scores, jnp.arange(len(self.maps)))


class SemanticMasks(NamedTuple):
    """Each pixel takes the semantic id with the largest sum of probability times mask.

    A class's confidence is its mean normalized score over its pixels.

    Attributes:
        maps: Mask logits.
        weights: See `get_semantic_weights`. Its dtype is that of the product.
        is_undominated: Whether an id can have the largest sum anywhere.
    """

    maps: Float[Array, "proposals rows cols"]
    weights: Float[Array, "classes+1 proposals"]
    is_undominated: Bool[Array, " classes+1"]
    valid_size: Int[Array, " 2"] | None

    def get_statistics_shape(self) -> tuple[int, int]:
        return 2, self.weights.shape[-2]

    def render(self, window: Window) -> tuple[Array, Array]:
        dtype, id_count = self.weights.dtype, len(self.weights)
        logits = window.upsample(self.maps, slice(None))
        masks = optimization_barrier(_sigmoid(logits).astype(dtype))
        # An extra row in each product gives the sum of all scores without another pass over masks.
        sum_row = self.weights.clip(0).sum(axis=0, keepdims=True)

        def add_chunk(carry: _ArgmaxCarry, chunk: Chunk) -> _ArgmaxCarry:
            weights = self.weights[chunk]
            scores = combine_maps(jnp.concat([weights, sum_row]), masks, dtype)
            return carry[0].update(scores[: len(weights)], chunk), jnp.float32(scores[-1])

        chunk_size = _CLASS_CHUNK_FACTOR * window.layout.chunk_size
        initial = RunningArgmax.create(window), jnp.zeros(window.layout.window_shape)
        best, total = fold_chunks(add_chunk, initial, self.is_undominated, chunk_size)
        inside = window.get_pixel_mask().astype(jnp.float32)
        confidence = jnp.minimum(best.value / (optimization_barrier(total) + 1e-30), 1) * inside
        statistics = [sum_by_index(best.ids, x, id_count) for x in (confidence, inside)]
        return _downcast_ids(best.ids, id_count), jnp.stack(statistics)

    def summarize(self, statistics: Array) -> SegmentTable:
        ids = jnp.arange(len(self.weights))
        return SegmentTable(ids - 1, statistics[0] / statistics[1].clip(1), ids)


class PanopticMasks(NamedTuple):
    """Each pixel takes the mask with the largest score times sigmoid, if it lies inside that mask.

    Masks below `min_overlap` are dropped, and stuff masks of one class are merged. The id after
    the last mask means "no segment".

    Attributes:
        maps: Mask logits.
        labels: Each mask's class, or `NONE` if it is excluded.
        scores: Each mask's confidence.
        is_thing: Whether its class is countable.
        min_overlap: The minimum ratio of a mask's assigned pixels to its area.
    """

    maps: Float[Array, "proposals rows cols"]
    labels: Int[Array, " proposals"]
    scores: Float[Array, " proposals"]
    is_thing: Bool[Array, " proposals"]
    min_overlap: Float[Array, ""]
    valid_size: Int[Array, " 2"] | None

    def get_statistics_shape(self) -> tuple[int, int]:
        return 3, self.labels.shape[-1]

    def render(self, window: Window) -> tuple[Array, Array]:
        count, inside = len(self.maps), window.get_pixel_mask()
        scores = jnp.where(self.labels == NONE, -1, self.scores)

        def add_chunk(carry: _ArgmaxCarry, chunk: Chunk) -> _ArgmaxCarry:
            logits = window.upsample(self.maps, chunk)
            best = carry[0].update(scores[chunk, None, None] * _sigmoid(logits), chunk)
            masks = optimization_barrier(((logits >= 0) & inside).astype(jnp.float32))
            areas = masks.sum(axis=(1, 2))
            return best, carry[1].at[chunk].set(areas)

        initial = RunningArgmax.create(window), jnp.zeros(count)
        best, areas = fold_chunks(add_chunk, initial, self.labels != NONE, window.layout.chunk_size)
        is_covered = best.value >= 0.5 * take_rows(self.scores, best.ids)
        pixel_masks = inside, inside & is_covered
        assigned, covered = (sum_by_index(best.ids, x, count) for x in pixel_masks)
        ids = _downcast_ids(jnp.where(is_covered, best.ids, count), count + 1)
        return ids, jnp.stack([assigned, areas, covered])

    def summarize(self, statistics: Array) -> SegmentTable:
        assigned, areas, covered = statistics
        is_segment = (covered > 0) & (assigned >= self.min_overlap * areas)
        targets = find_merge_targets(self.labels, self.is_thing, is_segment)
        labels = jnp.where(is_segment & (targets == jnp.arange(len(targets))), self.labels, NONE)
        labels, scores = jnp.append(labels, NONE), jnp.append(self.scores, 0)
        return SegmentTable(labels, scores, jnp.append(targets, len(targets)))


def find_merge_targets(
    labels: Int[Array, " masks"], is_thing: Bool[Array, " masks"], is_valid: Bool[Array, " masks"]
) -> Int[Array, " masks"]:
    """Returns each mask's index or, for valid stuff, that of the first valid mask of its class."""
    first = ((labels[:, None] == labels) & is_valid).argmax(axis=1)
    return jnp.where(is_valid & ~is_thing, first, jnp.arange(len(labels)))


class InstanceMasks(NamedTuple):
    """Each instance is the pixels where its mask is positive. Instances may share a mask.

    Attributes:
        maps: The mask logits that are in use, then unused ones.
        support_flags: Packed flags. A mask can cover only pixels that read a flagged cell.
        instances: Their classes, scores and indices into `maps`.
        min_score: If set, each score is scaled by its mask's mean sigmoid and must exceed this.
        keep_empty: Whether to keep instances with an area of 0.
    """

    maps: Float[Array, "masks rows cols"]
    support_flags: UInt32[Array, "words rows cols"]
    instances: SegmentTable
    min_score: Float[Array, ""] | None
    keep_empty: Bool[Array, ""]
    valid_size: Int[Array, " 2"] | None = None

    def get_statistics_shape(self) -> tuple[int, int]:
        return 2, self.maps.shape[-3]

    def render(self, window: Window) -> tuple[Array, Array]:
        count, (height, width) = len(self.maps), window.layout.window_shape
        is_needed = window.find_flagged(self.support_flags, count)

        def add_chunk(carry: _ArrayPair, chunk: Chunk) -> _ArrayPair:
            logits = window.upsample(self.maps, chunk)
            bits = optimization_barrier(jnp.packbits(logits > 0, axis=2))
            area = jax.lax.population_count(bits).sum(axis=(1, 2), dtype=jnp.float32)
            total = area
            if self.min_score is not None:
                probabilities = jnp.where(logits > 0, _sigmoid(logits), 0)
                total = optimization_barrier(probabilities).sum(axis=(1, 2))
            return carry[0].at[chunk].set(bits), carry[1].at[:, chunk].set(jnp.stack([area, total]))

        initial = jnp.zeros((count, height, width // 8), jnp.uint8), jnp.zeros((2, count))
        return fold_chunks(add_chunk, initial, is_needed, window.layout.chunk_size)

    def summarize(self, statistics: Array) -> SegmentTable:
        """Sorts the instances by descending score, with unused rows last."""
        labels, scores, indices = self.instances
        areas, totals = statistics[:, indices]
        is_valid = (labels != NONE) & (self.keep_empty | (areas > 0))
        if self.min_score is not None:
            scores *= totals / (areas + 1e-6)
            is_valid &= scores > self.min_score
        order = jnp.argsort(jnp.where(is_valid, -scores, 1), stable=True)
        table = SegmentTable(jnp.where(is_valid, labels, NONE), scores, indices)
        return jax.tree.map(lambda x: x[order], table)


def select_instances(
    mask_logits: Float[Array, "proposals rows cols"],
    scores: Float[Array, "proposals classes"],
    is_thing: Bool[Array, " classes"],
    limit: int,
    kernel: Kernel,
) -> tuple[Float[Array, "masks rows cols"], UInt32[Array, "words rows cols"], SegmentTable]:
    """Returns the first three fields of `InstanceMasks`, for the top `limit` (mask, class) pairs.

    Pairs with a stuff class or a score of 0 are then dropped.
    """
    best, pairs = jax.lax.top_k(scores.ravel(), min(limit, scores.size))
    proposals, labels = jnp.divmod(pairs, scores.shape[1])
    is_valid = is_thing[labels] & (best > 0)
    is_used = ((jnp.arange(len(scores))[:, None] == proposals) & is_valid).any(axis=1)
    order = jnp.argsort(~is_used, stable=True)[:limit]
    indices = jnp.where(is_valid, jnp.cumsum(is_used)[proposals] - 1, 0)
    maps = optimization_barrier(take_rows(mask_logits, order))
    # A kernel with negative weights can produce a positive pixel from negative cells.
    flags = is_used[order, None, None] & ((maps > 0) | (kernel != "linear"))
    return maps, pack_flags(flags), SegmentTable(jnp.where(is_valid, labels, NONE), best, indices)
