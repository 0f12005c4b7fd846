"""Mask2Former's loss: Hungarian matching and point sampling, for each decoder layer."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ovs_jax.core.types import Array, Bool, Float, Int
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.ops.blocks import TARGET_MULTIPLE, sum_matched_losses
from ovs_jax.ops.linear import einsum
from ovs_jax.ops.sampling import compute_bilinear_corners, sample_bilinear

_NO_TARGET, _IGNORED = -1, -2
_MAX_COST = 1e9

MATCH, CANDIDATES, UNIFORM = range(3)
PointSampler = Callable[[int, Array, Array, int], Float[Array, "points 2"]]
"""Returns uniform points, given their purpose, a layer index, a target index and a count."""


def sample_random_points(key: Array) -> PointSampler:
    def draw(purpose: int, layer: Array, target: Array, count: int) -> Array:
        subkey = jax.random.fold_in(jax.random.fold_in(key, 3 * layer + purpose), target)
        return jax.random.uniform(subkey, (count, 2))

    return draw


class Targets(NamedTuple):
    """A sample's ground truth segments.

    Attributes:
        classes: Each segment's label, padded at the end with -1.
        target_index_map: Each pixel's index into `classes`, -1 for no target, or -2 if ignored.
    """

    classes: Int[Array, " targets"]
    target_index_map: Int[Array, "height width"]


def make_targets(sample: Sample, max_count: int, *, by_class: bool, exact: bool) -> Targets:
    """Returns the `max_count` largest segments, or classes if `by_class` or without instances.

    Ignored pixels and crowds are excluded from the loss or, if `exact`, are outside every mask.
    """
    labels = sample.labels
    if by_class or sample.segments is None:
        ids = labels + 1
    else:
        # Labelled pixels outside all segments form one more segment per label.
        ids = np.where(sample.segments > 0, sample.segments, labels + len(sample.crowd))
        ids = ids * ((labels != IGNORE) & ~sample.crowd[sample.segments])
    areas = np.bincount(ids.ravel())
    areas[0] = 0
    largest = np.argsort(-areas, kind="stable")[: min(max_count, np.count_nonzero(areas))]
    label_by_id = np.zeros(len(areas), np.int32)
    index_by_id = np.full(len(areas), _NO_TARGET if exact else _IGNORED)
    label_by_id[ids], index_by_id[largest] = labels, range(len(largest))
    classes = np.pad(label_by_id[largest], (0, max_count - len(largest)), constant_values=-1)
    return Targets(classes, index_by_id[ids].astype(np.int16))


def _sample_targets(index_map: Array, points: Array, targets: Array) -> tuple[Array, Array]:
    """Returns the bilinear masks of `targets` at `points`, and 1 where a point is not ignored."""
    flat = jnp.asarray(index_map).reshape(-1)
    corners = [(flat[i], weight) for i, weight in compute_bilinear_corners(points, index_map.shape)]
    masks = sum((index == targets[:, None]) * weight for index, weight in corners)
    ignored = sum((index == _IGNORED) * weight for index, weight in corners)
    return jnp.asarray(masks), jnp.asarray(ignored < 1e-3, jnp.float32)


def _compute_mask_costs(
    logits: Float[Array, "proposals points"], truth: Float[Array, "targets points"], valid: Array
) -> Float[Array, "2 proposals targets"]:
    """Returns the binary cross-entropy and Dice loss of each mask against each target."""
    masks, truth = jax.nn.sigmoid(logits) * valid, truth * valid
    softplus = jnp.sum(jax.nn.softplus(logits) * valid, axis=1, keepdims=True)
    entropy = (softplus - einsum("qp,tp->qt", logits, truth)) / jnp.maximum(valid.sum(), 1)
    total = masks.sum(axis=1, keepdims=True) + truth.sum(axis=1)
    return jnp.stack([entropy, 1 - (2 * einsum("qp,tp->qt", masks, truth) + 1) / (total + 1)])


@dataclasses.dataclass(frozen=True)
class SetCriterion:
    """The set prediction loss.

    Attributes:
        points: Points per mask. 3/4 are the most uncertain of `3 * points` candidates.
        weights: The weights of the class, cross-entropy and Dice terms, also for matching.
        no_object_weight: The class loss weight of an unmatched proposal.
    """

    points: int = 12544
    weights: tuple[float, float, float] = (2, 5, 5)
    no_object_weight: float = 0.1

    def compute_costs(
        self,
        log_probabilities: Float[Array, "proposals labels"],
        mask_logits: Float[Array, "proposals rows cols"],
        targets: Targets,
        points: Float[Array, "points 2"],
    ) -> Float[Array, "proposals targets"]:
        """Returns the matching cost of each proposal and target, which is 0 for padding."""
        logits = sample_bilinear(mask_logits.transpose(1, 2, 0), points).T
        indices = jnp.arange(len(targets.classes))
        truth = _sample_targets(targets.target_index_map, points, indices)
        entropy, dice = _compute_mask_costs(logits, *truth)
        class_costs = -jnp.exp(log_probabilities[:, targets.classes])
        class_weight, entropy_weight, dice_weight = self.weights
        is_valid = targets.classes >= 0
        costs = class_weight * class_costs + entropy_weight * entropy + dice_weight * dice
        return jnp.where(is_valid, jnp.nan_to_num(costs), 0)

    def __call__(
        self,
        log_probabilities: Float[Array, "layers proposals labels"],
        mask_logits: Float[Array, "layers proposals rows cols"],
        targets: Targets,
        mean_count: Float[Array, ""],
        draw: PointSampler,
    ) -> Float[Array, "layers 3"]:
        """Returns a sample's weighted class, cross-entropy and Dice terms. Void is the last label.

        If `mean_count` is the batch's mean target count, their batch mean is the published loss.
        """
        query_count, void_weight = mask_logits.shape[1], self.no_object_weight
        is_valid = jnp.asarray(targets.classes >= 0)
        targets = jax.tree.map(jnp.asarray, targets)

        def compute_layer_terms(inputs: tuple[Array, Array, Array]) -> Array:
            layer, log_probs, masks = inputs
            points = draw(MATCH, layer, jnp.zeros((), int), self.points)
            costs = self.compute_costs(*jax.lax.stop_gradient((log_probs, masks)), targets, points)
            matches = match_targets(costs, is_valid)
            labels = jnp.full(query_count, -1).at[matches].set(targets.classes, mode="drop")
            log_probs = log_probs[jnp.arange(query_count), labels]
            class_loss = -jnp.sum(log_probs * jnp.where(labels < 0, void_weight, 1))
            class_loss /= void_weight * query_count + (1 - void_weight) * mean_count

            def compute_mask_terms(target: Array, logits: Array) -> Array:
                points = self._draw_points(jax.lax.stop_gradient(logits), layer, target, draw)
                truth = _sample_targets(targets.target_index_map, points, target[None])
                return _compute_mask_costs(sample_bilinear(logits, points)[None], *truth).reshape(2)

            mask_terms = sum_matched_losses(compute_mask_terms, masks, matches, is_valid)
            return jnp.append(class_loss, mask_terms / jnp.maximum(mean_count, 1e-6))

        inputs = jnp.arange(len(mask_logits)), log_probabilities, mask_logits
        return jax.lax.map(compute_layer_terms, inputs) * np.array(self.weights, np.float32)

    def _draw_points(self, logits: Array, layer: Array, target: Array, draw: PointSampler) -> Array:
        count = self.points * 3 // 4
        candidates = draw(CANDIDATES, layer, target, 3 * self.points)
        _, indices = jax.lax.top_k(-jnp.abs(sample_bilinear(logits, candidates)), count)
        return jnp.concat([candidates[indices], draw(UNIFORM, layer, target, self.points - count)])


def match_targets(
    costs: Float[Array, "proposals targets"], is_valid: Bool[Array, " targets"] | bool = True
) -> Int[Array, " targets"]:
    """Returns each valid target's proposal index in the minimum-cost assignment. It is traceable.

    Each padding target gets its own dummy proposal, since tied costs take 50 times as long.
    """
    is_dummy = jnp.eye(costs.shape[1], dtype=bool) & ~jnp.asarray(is_valid)
    dummy_costs = jnp.where(is_dummy, 0, _MAX_COST)
    costs = jnp.concat([jnp.where(is_valid, costs, _MAX_COST), dummy_costs])
    targets, proposals = optax.assignment.hungarian_algorithm(costs.T)
    return jnp.zeros_like(proposals).at[targets].set(proposals)


def get_max_target_count(query_count: int) -> int:
    """Returns the maximum number of segments per image that the loss uses."""
    return min(query_count, 100) // TARGET_MULTIPLE * TARGET_MULTIPLE
