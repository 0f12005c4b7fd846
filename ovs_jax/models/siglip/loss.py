"""The loss of `siglip`. It needs no matching: a proposal's target is the segment at its seed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Bool, Float, Int, ndarray
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.models.interface import Proposals
from ovs_jax.models.siglip.classifier import Logits
from ovs_jax.models.siglip.decoder import SEED_STEP, AuxiliaryOutputs
from ovs_jax.ops.linear import einsum
from ovs_jax.ops.resize import compute_nearest_indices

_MAX_CLASS_COUNT = 32
"""The loss uses at most this many classes per image, those with the largest areas."""


class Targets(NamedTuple):
    """A sample's labels on the mask grid.

    Attributes:
        present: Labels as in `Sample`, by decreasing area.
        labels: Indices into `present`, or `IGNORE`.
        segments: Segment ids from 1, or 0 where the segment is unknown.
        has_instances: Whether two segments of one class are known to be different objects.
        unlabelled: The classes (and, last, background) that the label `classes` may stand for.
    """

    present: Int[ndarray, " present"]
    labels: Int[ndarray, "rows cols"]
    segments: Int[ndarray, "rows cols"]
    has_instances: Bool[ndarray, ""]
    unlabelled: Bool[ndarray, " classes+1"]


def make_targets(sample: Sample, classes: int, grid: tuple[int, ...]) -> Targets:
    """Samples labels at the mask pixel centres. Connected components replace missing instances."""
    from scipy import ndimage

    centres = np.ix_(*map(compute_nearest_indices, sample.labels.shape, grid))
    labels = sample.labels[centres]
    if sample.segments is None:
        segments = np.zeros(grid, np.int32)
        for label in np.unique(labels[labels != IGNORE]):
            components, _ = ndimage.label(labels == label, np.ones((3, 3)))
            segments += np.where(components > 0, components + segments.max(), 0)
    else:
        segments = sample.segments[centres]
        segments = np.where(sample.crowd[segments], 0, segments)
    unlabelled = np.zeros(classes + 1, bool)
    unlabelled[list(sample.unlabelled) or classes] = True
    segments = np.where(labels == classes, 0, segments).astype(np.int32)
    areas = np.bincount(labels[labels != IGNORE], minlength=classes + 1)
    present = np.argsort(-areas, kind="stable")[:_MAX_CLASS_COUNT].astype(np.int32)
    index = np.full(classes + 2, IGNORE, np.int32)  # IGNORE reads the last entry.
    index[present] = range(len(present))
    has_instances = np.array(sample.segments is not None)
    return Targets(present, index[labels], segments, has_instances, unlabelled)


def _compute_bce(logits: Array, truth: Array) -> Array:
    """Returns the binary cross-entropy. Optax's form rounds differently."""
    return jnp.maximum(logits, 0) - logits * truth + jnp.log1p(jnp.exp(-jnp.abs(logits)))


def _average(values: Array, weights: Array) -> Float[Array, ""]:
    return jnp.sum(values * weights) / (jnp.sum(weights) + 1e-6)


def _compute_mask_loss(
    logits: Float[Array, "proposals pixels"],
    labels: Int[Array, " pixels"],
    segments: Int[Array, " pixels"],
    seed_targets: tuple[Int[Array, "proposals 1"], ...],
    has_instances: Bool[Array, ""],
) -> tuple[Float[Array, " proposals"], Float[Array, " proposals"]]:
    """Returns each mask's cross-entropy plus Dice loss on the unambiguous pixels, and its IoU."""
    label, segment = seed_targets
    inside = (segments == segment) & (segment > 0)
    other_object = has_instances & (segments > 0) & (segment > 0)
    valid = (labels != IGNORE) & (inside | other_object | (labels != label))
    masks = jax.nn.sigmoid(logits) * valid
    overlap, total = jnp.sum(masks * inside, axis=1), jnp.sum(masks + inside, axis=1)
    dice = (1 - (2 * overlap + 1) / (total + 1)) * (segment[:, 0] > 0)
    entropy = jnp.mean(_compute_bce(logits, inside) * valid, axis=1)
    return 3 * entropy + dice, jax.lax.stop_gradient(overlap / (total - overlap + 1e-6))


def compute_loss_terms(
    proposals: Proposals,
    auxiliary: AuxiliaryOutputs,
    logits: Logits,
    targets: Targets,
    text: TextEmbeddings,
    anchor: Array,
) -> dict[str, Float[Array, ""]]:
    """Returns one sample's loss terms. `anchor` weights the squared embedding correction."""
    classes, has_instances = len(text.synonyms), targets.has_instances
    final = proposals.mask_logits.reshape(len(auxiliary.seeds), -1)
    fine = targets.labels.reshape(-1), targets.segments.reshape(-1)
    seed_grid = np.s_[::SEED_STEP, ::SEED_STEP]
    coarse = targets.labels[seed_grid].reshape(-1), targets.segments[seed_grid].reshape(-1)
    label, segment = seed_targets = tuple(x[auxiliary.seeds, None] for x in coarse)
    # The weights keep segments with many seeds from dominating the loss.
    is_labelled = label[:, 0] != IGNORE
    weight = is_labelled / jnp.sum((label == label.T) & (segment == segment.T), 1) ** 0.5

    mask_loss, iou = _compute_mask_loss(final, *fine, seed_targets, has_instances)
    for layer_logits in auxiliary.auxiliary_mask_logits:
        mask_loss += 0.5 * _compute_mask_loss(layer_logits, *coarse, seed_targets, has_instances)[0]
    assert proposals.predicted_iou is not None
    iou_logits = jax.scipy.special.logit(proposals.predicted_iou.clip(1e-5, 1 - 1e-5))
    iou_loss = _compute_bce(iou_logits, iou)
    iou_loss += _compute_bce(auxiliary.seed_iou_logits, iou)

    # A proposal's soft label is that of the pixels assigned to it, regardless of its seed.
    truth = jax.nn.one_hot(fine[0], len(targets.present))
    assignments = proposals.get_assignment_weights().reshape(final.shape)
    soft_labels = einsum("qp,pl->ql", jax.lax.stop_gradient(assignments), truth)
    soft_labels /= soft_labels.sum(axis=1, keepdims=True) + 1e-6
    soft_labels = jnp.zeros((len(final), classes + 1)).at[:, targets.present].set(soft_labels)
    is_background = jnp.append(text.is_background[text.synonyms].any(axis=1), True)
    unlabelled = targets.unlabelled | (is_background & targets.unlabelled[-1])
    probabilities = jax.nn.softmax(logits.joint)
    merged = probabilities.at[:, -1].set(jnp.sum(probabilities * unlabelled, axis=1))
    class_loss = -jnp.sum(soft_labels * jnp.log(merged + 1e-12), axis=1)
    valid = ~is_background[:-1] * (1 - soft_labels[:, -1:] * unlabelled[:-1])
    presence = jnp.sum(_compute_bce(logits.binary, soft_labels[:, :-1]) * valid, axis=1)

    # The cross-entropy of the semantic result, with higher weights for small classes.
    scores = einsum("qp,ql->pl", assignments, merged[:, targets.present])
    correct = jnp.sum(scores * truth, axis=1)
    pixel_weights = jnp.sum(truth * (truth.sum(axis=0) + 10) ** -0.5, axis=1)
    return {
        "masks": jnp.where(has_instances, 2, 0.5) * _average(mask_loss, weight),
        "quality": 0.5 * _average(iou_loss, weight * (segment[:, 0] > 0)),
        "naming": 0.5 * _average(class_loss, weight),
        "presence": 0.2 * _average(presence, weight),
        "semantic": _average(-jnp.log(correct + 1e-6), pixel_weights),
        "anchor": anchor * jnp.mean(jnp.sum(auxiliary.correction**2, axis=1)),
    }
