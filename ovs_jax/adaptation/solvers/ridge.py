"""The default solver: a ridge regression from a proposal's features to a change in its logits.

The target is `strength` · (y - p/2 - 1/4), where y is the fraction of the proposal's pixels in a
class and p is the predicted probability. It is largest where the model is wrong. It is centered, so
a class without examples, whose logit is unchanged, can still win where no trained class matches.
"""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.solvers.interface import (
    ClosedForm,
    ProposalStatistics,
    SufficientStatistics,
)
from ovs_jax.adaptation.solvers.projection import compute_features
from ovs_jax.core.types import Array, Float, ndarray
from ovs_jax.data.text_embeddings import NegativeClasses, TextEmbeddings

_NO_OBJECT_WEIGHT = 0.1
_AREA_SMOOTHING = 0.0025
"""Added to area fractions, to bound the weight of very small regions."""

# The tolerated variance of a logit around its target. That of a negative class is larger, so that
# a synonym of a trained class follows that class.
_NAME_TOLERANCE = 1e-4
_NEGATIVE_TOLERANCE = 0.03


@jax.jit
def _solve_normal_equations(gram: Array, cross: Array, damping: float) -> Array:
    factor = jnp.linalg.cholesky(gram + damping * jnp.eye(gram.shape[-1]))
    return jax.scipy.linalg.cho_solve((factor, True), cross.mT).mT


@dataclasses.dataclass(frozen=True)
class Ridge(ClosedForm):
    """The ridge regression solver.

    Attributes:
        strength: The scale of the change, in logits.
        damping: The L2 penalty. Each image has a total weight of 1 in the fit.
    """

    strength: float
    damping: float

    name: ClassVar = "ridge"
    limits: ClassVar = {"strength": (0, 1e3), "damping": (1e-4, 1e6)}
    max_gated_size: ClassVar = 4.0

    @classmethod
    def list_candidates(cls, image_count: int) -> list[Self]:
        strengths = (1.0, 2.0, 4.0, 6.0, 8.0, 12.0, 16.0)
        return [cls(strength, damping) for strength in strengths for damping in (0.02, 0.003)]

    @classmethod
    def get_fallback_config(cls, image_count: int) -> Self:
        return cls(strength=1.0, damping=0.02)

    @classmethod
    def get_default_config(cls, image_count: int, miou: float) -> Self | None:
        return cls(strength=6.0, damping=0.003) if image_count < 10 and miou < 50 else None

    def get_selection_margin(self, image_count: int, miou: float) -> float:
        # A model with low mIoU gains from almost any images. One with high mIoU degrades easily.
        return (2 * self.strength + max(miou - 45, 0) / 3) / image_count

    @property
    def size(self) -> float:
        return self.strength

    def get_features(self, batch: ProposalStatistics) -> Float[Array, "*proposals views features"]:
        return jax.vmap(compute_features)(batch.embeddings, batch.auxiliary_features)

    def compute_targets(self, image: ProposalStatistics) -> tuple[Array, Array]:
        # Most proposals of a query decoder are "no object", and should remain so.
        objectness = image.probabilities.sum(axis=1, keepdims=True) + 1e-30
        probabilities, objectness = image.probabilities / objectness, objectness / objectness.max()
        # Small regions are upweighted per image, not per dataset, so images add in any order.
        balanced = image.assignment_weights * jax.lax.rsqrt(image.areas + _AREA_SMOOTHING)
        class_weights = balanced * (objectness + _NO_OBJECT_WEIGHT)
        weights = class_weights.sum(axis=1)
        targets = objectness * (class_weights - weights[:, None] * (probabilities / 2 + 1 / 4))
        # On ignored pixels, a predicted class that the image's labels lack may be correct. Those
        # proposals enter the fit with a target of 0.
        foreground = probabilities[:, :-1]
        absent = jnp.sum(foreground * (image.areas[:-1] == 0), axis=1)
        ignored = image.ignored_areas * (absent / (foreground.sum(axis=1) + 1e-30))
        ignored_weights = ignored * jax.lax.rsqrt(1 - image.areas.sum() + _AREA_SMOOTHING)
        total = weights.sum() + 1e-9
        return targets[None] / total, (weights + ignored_weights * objectness[:, 0]) / total

    def compute_down_projection(
        self, statistics: SufficientStatistics
    ) -> Float[Array, "views classes+1 features"]:
        cross = statistics.cross[0] * (statistics.class_image_counts > 0)[:, None]
        return _solve_normal_equations(statistics.gram, cross, self.damping)

    @classmethod
    def compute_up_projection(
        cls, text: TextEmbeddings, negatives: NegativeClasses
    ) -> Float[ndarray, "views classes+1 dim"]:
        """Returns the minimum-norm shifts that raise one class's logit by 1 and no other logit.

        The last row raises all `negatives` together, and with them the names outside `text`.
        """
        name_count, class_count = len(text.embeddings), len(text.synonyms)
        rows = np.vstack([text.embeddings, negatives.embeddings], dtype=np.float64)
        is_name = np.arange(len(rows)) < name_count
        weighted = rows / np.where(is_name, _NAME_TOLERANCE, _NEGATIVE_TOLERANCE)[:, None]
        class_indices = np.full(len(rows), class_count)
        class_indices[np.asarray(text.synonyms)] = np.arange(class_count)[:, None]
        targets = np.zeros((class_count + 1, rows.shape[1]))
        np.add.at(targets, class_indices, weighted)
        shifts = np.linalg.solve(weighted.T @ rows + np.eye(rows.shape[1]), targets.T).T
        return (shifts / np.asarray(negatives.scale)[:, None, None]).astype(np.float32)
