"""Post-processing of proposals that have per-cell assignment weights, and may be duplicates."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.device import get_activation_dtype, is_cpu
from ovs_jax.core.types import Array, Bool, Float
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.linear import einsum
from ovs_jax.ops.reductions import combine_maps, find_maximum
from ovs_jax.postprocessing.bounds import flag_undominated_rows
from ovs_jax.postprocessing.candidates import (
    InstanceMasks,
    ScoreMaps,
    find_merge_targets,
    select_instances,
)
from ovs_jax.postprocessing.interface import (
    NONE,
    Candidates,
    ClassFlags,
    Postprocessor,
    Prediction,
    Task,
    get_semantic_weights,
)

_CPU_MAP_COUNTS = 32, 160, 400, 1200
"""A CPU computes the smallest of these numbers of class maps that covers the undominated ones."""


class _Objects(NamedTuple):
    """Proposals without duplicates. The row of a merged duplicate has a `predicted_iou` of 0."""

    mask_logits: Float[Array, "proposals rows cols"]
    probabilities: Float[Array, "proposals classes+1"]
    predicted_iou: Float[Array, " proposals"]


@dataclasses.dataclass(frozen=True)
class VotingPostprocessor(Postprocessor):
    """Merges duplicate proposals, and selects segments by thresholds.

    Attributes:
        duplicate_iou: Masks with a higher IoU are one object, and are averaged.
        min_score: The score threshold of panoptic segments and, unless `exhaustive`, instances.
        min_overlap: The minimum fraction of its mask that must be assigned to a panoptic segment.
        max_instances: The maximum number of instances per image.
        dtype: The compute dtype.
    """

    duplicate_iou: float = 0.5
    min_score: float = 0.2
    min_overlap: float = 0.6
    max_instances: int = 100
    dtype: str = "float32"

    def select(self, prediction: Prediction, flags: ClassFlags, task: Task) -> Candidates:
        if task.name == "semantic":
            return self._select_semantic(prediction, flags)
        objects = self._merge_duplicates(prediction)
        if task.name == "panoptic":
            return self._select_panoptic(objects, flags)
        return self._select_instances(objects, flags, task.max_instances or self.max_instances)

    def _combine_maps(self, weights: Array, maps: Array) -> Array:
        return combine_maps(weights, maps, get_activation_dtype(self.dtype))

    def _select_semantic(self, prediction: Prediction, flags: ClassFlags) -> ScoreMaps:
        """Each pixel takes the class with the largest sum of probability times assignment."""
        assignments = prediction.assignment_weights
        assert assignments is not None
        weights = get_semantic_weights(prediction, flags)
        labels = jnp.arange(id_count := len(weights)) - 1
        counts = [x for x in (_CPU_MAP_COUNTS if is_cpu() else ()) if x < id_count] + [id_count]
        if len(counts) == 1:
            return ScoreMaps.create(self._combine_maps(weights, assignments), labels)
        is_undominated = flag_undominated_rows(weights)
        ids = jnp.argsort(~is_undominated, stable=True)

        def create_maps(count: int) -> ScoreMaps:
            subset = ScoreMaps.create(self._combine_maps(weights[ids[:count]], assignments), labels)
            maps = _pad_maps(subset.maps, id_count)
            undominated_flags = _pad_maps(subset.undominated_flags, -(-id_count // 32))
            scores = jnp.zeros(id_count).at[ids[:count]].set(subset.scores)
            return ScoreMaps(maps, ids, undominated_flags, labels, scores)

        branch = jnp.argmax(is_undominated.sum() <= np.array(counts))
        return jax.lax.switch(branch, [functools.partial(create_maps, x) for x in counts])

    def _merge_duplicates(self, prediction: Prediction) -> _Objects:
        """Averages each group of duplicates into the row with the highest `predicted_iou`."""
        assert prediction.predicted_iou is not None
        order = jnp.argsort(-prediction.predicted_iou, stable=True)
        masks = (prediction.mask_logits > 0).astype(get_activation_dtype(self.dtype))
        masks = optimization_barrier(masks).reshape(len(masks), -1)
        overlaps = optimization_barrier(einsum("ap,bp->ab", masks, masks, masks.dtype))
        overlaps = overlaps[order][:, order]
        areas, predicted_iou = overlaps.diagonal(), prediction.predicted_iou[order]
        is_duplicate = overlaps > self.duplicate_iou * (areas + areas[:, None] - overlaps)
        is_retained = _suppress_duplicates(jnp.triu(is_duplicate, 1))
        is_duplicate |= jnp.eye(len(order), dtype=bool)
        targets = (is_duplicate & is_retained[:, None]).argmax(axis=0)
        weights = (targets == jnp.arange(len(order))[:, None]) * (predicted_iou**2 + 1e-6)
        weights = (weights / weights.sum(axis=1, keepdims=True).clip(1e-12))[:, jnp.argsort(order)]
        logits = self._combine_maps(weights, prediction.mask_logits)
        probabilities = einsum("aq,qc->ac", weights, prediction.probabilities)
        return _Objects(logits, probabilities, predicted_iou * is_retained)

    def _select_panoptic(self, objects: _Objects, flags: ClassFlags) -> ScoreMaps:
        """Drops masks below `min_score` and things below `min_overlap`, and merges stuff."""
        logits, probabilities, predicted_iou = objects
        labels, scores = probabilities.argmax(axis=1), probabilities.max(axis=1) * predicted_iou
        is_valid = (labels < probabilities.shape[1] - 1) & (scores > self.min_score)
        masks = optimization_barrier(jax.nn.sigmoid(logits.astype(jnp.float32)))
        indices = jnp.arange(len(logits))
        argmax, _ = find_maximum((scores * is_valid)[:, None, None] * masks)
        assigned = jnp.sum((logits >= 0) & (argmax == indices[:, None, None]), axis=(1, 2))
        is_thing = flags.is_thing[labels]
        is_valid &= ~is_thing | (assigned >= self.min_overlap * jnp.sum(logits >= 0, axis=(1, 2)))

        targets = find_merge_targets(labels, is_thing, is_valid)
        is_segment = is_valid & (targets == indices)
        # At any score, a mask below 0.5 is smaller than the appended zero map, "no segment".
        margins = ((masks - 0.5) * scores[:, None, None]).astype(logits.dtype)
        maps = jnp.where(is_segment[:, None, None], margins.at[targets].max(margins), -1)
        return ScoreMaps.create(
            _pad_maps(maps, len(maps) + 1),
            jnp.append(jnp.where(is_segment, labels, NONE), NONE),
            jnp.append(scores.at[targets].max(scores), 0),
        )

    def _select_instances(self, objects: _Objects, flags: ClassFlags, limit: int) -> InstanceMasks:
        """Selects the top `limit` pairs of mask and thing class. Their masks may overlap."""
        logits, probabilities, predicted_iou = objects
        uncovered = self._compute_uncovered_fraction(objects)
        scores = probabilities * flags.is_thing * (predicted_iou * uncovered)[:, None]
        is_best = probabilities == probabilities.max(axis=1, keepdims=True)
        scores *= flags.exhaustive | (is_best & (scores > self.min_score))
        selection = select_instances(logits, scores, flags.is_thing, limit, self.kernel)
        return InstanceMasks(*selection, min_score=None, keep_empty=jnp.array(False))

    def _compute_uncovered_fraction(self, objects: _Objects) -> Float[Array, " proposals"]:
        """Returns the fraction of each mask outside the higher-scoring masks of its class."""
        labels, masks = objects.probabilities.argmax(axis=1), objects.mask_logits > 0
        ranks = jnp.argsort(-objects.predicted_iou * objects.probabilities.max(axis=1)).argsort()
        is_outranked = (labels[:, None] == labels) & (ranks[:, None] > ranks)
        is_covered = self._combine_maps(is_outranked, masks) > 0
        return (jnp.sum(masks & ~is_covered, axis=(1, 2)) + 1) / (jnp.sum(masks, axis=(1, 2)) + 1)


def _pad_maps(maps: Array, count: int) -> Array:
    return jnp.pad(maps, [(0, count - len(maps)), (0, 0), (0, 0)])


def _suppress_duplicates(suppresses: Bool[Array, "masks masks"]) -> Bool[Array, " masks"]:
    """Greedy non-maximum suppression, as the fixed point of a parallel update.

    `suppresses[i, j]` is true if mask `i`, when retained, suppresses the later mask `j`.
    """

    def update(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return state[1], ~jnp.any(suppresses & state[1][:, None], axis=0)

    all_masks = jnp.ones(len(suppresses), bool)
    return jax.lax.while_loop(lambda x: (x[0] != x[1]).any(), update, (~all_masks, all_masks))[1]
