"""Fits a `PresenceGate` for one class that occurs in most of the training images."""

import jax
import numpy as np

from ovs_jax.adaptation.solvers.interface import ClosedForm, SufficientStatistics
from ovs_jax.adaptation.solvers.presence import PresenceGate
from ovs_jax.adaptation.solvers.projection import Projection, compute_features
from ovs_jax.core.types import Array, Float, ndarray
from ovs_jax.data.sample import list_present_classes
from ovs_jax.data.text_embeddings import NegativeClasses, TextEmbeddings, compute_class_embeddings
from ovs_jax.training.closed_form.cross_validation import CrossValidation

_PROJECTION_STRENGTH = 8.0  # In a presence score, where it is added to the zero-shot logit.
_MIN_SCORE_COUNT = 4  # For an estimate of their standard deviation.


def is_mostly_positive(statistics: SufficientStatistics, image_count: int) -> bool:
    """Whether the labels are background and one class, which occurs in over half of the images."""
    *counts, background_count = np.asarray(statistics.class_image_counts)
    is_single_class = background_count > 0 and np.count_nonzero(counts) == 1
    return bool(is_single_class and max(counts) > image_count / 2)


def can_gate(method: type[ClosedForm], statistics: SufficientStatistics) -> bool:
    positive_count = int(np.max(statistics.class_image_counts[:-1]))
    return method.max_gated_size is not None and positive_count >= _MIN_SCORE_COUNT


def fit_gated_projection(
    solver: ClosedForm,
    statistics: SufficientStatistics,
    text: TextEmbeddings,
    negatives: NegativeClasses,
    validation: CrossValidation,
    previous: Projection | None,
) -> tuple[Projection, float | None]:
    """Returns the projection with its gate, and its cross-validated mIoU if there is one.

    `text` embeds the classes of `statistics`. The gate is calibrated on the out-of-fold scores of
    the positive images in `validation`, and on the scores in the gate of `previous`.
    """
    row = int(np.argmax(statistics.class_image_counts[:-1]))
    direction = compute_class_embeddings(text, [row]) - np.mean(negatives.embeddings, axis=0)
    zero_shot_weights = np.asarray(negatives.scale)[:, None] * direction

    def fit_gate(statistics: SufficientStatistics, scores: ndarray) -> PresenceGate:
        down_projection = np.asarray(solver.compute_down_projection(statistics))
        weights = _PROJECTION_STRENGTH * (down_projection[:, row] - down_projection[:, -1])
        weights[:, : zero_shot_weights.shape[1]] += zero_shot_weights
        return PresenceGate(np.array(row, np.int32), weights, scores)

    scores = (
        previous.presence.reference_scores
        if previous and previous.presence
        else np.zeros(0, np.float32)
    )
    for samples, others in validation.iterate_splits():
        gate, class_count = fit_gate(others, scores[:0]), len(validation.text.synonyms)
        positives = (x for x in samples if list_present_classes(np.asarray(x.labels), class_count))
        fold_scores = [_score_image(gate, x.embeddings, x.auxiliary_features) for x in positives]
        scores = np.array([*scores, *fold_scores])

    def fit_projection(statistics: SufficientStatistics) -> Projection:
        gate = fit_gate(statistics, scores) if len(scores) >= _MIN_SCORE_COUNT else None
        return solver.solve(statistics, validation.up_projection)._replace(presence=gate)

    return fit_projection(statistics), validation.evaluate_fit(fit_projection)


@jax.jit
def _score_image(gate: PresenceGate, embeddings: Array, auxiliary: Array) -> Float[Array, ""]:
    return gate.compute_score(compute_features(embeddings, auxiliary))
