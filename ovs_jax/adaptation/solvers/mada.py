"""MADA: Mask Aware Domain Adaptation for Open-set Semantic Segmentation (anonymous).

For proposal embeddings F, class embeddings E and their correlation C, it maximizes

    tr(C Eᵀ P F) - μ₁ ‖P - I‖² - μ₂ ‖P‖²,    so    P ∝ I + E Cᵀ Fᵀ / (2 μ₁).

μ₂ only sets the factor μ₁ / (μ₁ + μ₂), which cosine similarity ignores, so it is not a setting.
"""

import dataclasses
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.solvers.interface import (
    ClosedForm,
    ProposalStatistics,
    SufficientStatistics,
)
from ovs_jax.core.types import Array, Float, ndarray
from ovs_jax.data.text_embeddings import NegativeClasses, TextEmbeddings, compute_class_embeddings


def compute_correlation(
    image: ProposalStatistics, alpha: float
) -> Float[Array, "2 proposals classes+1"]:
    """Returns the two terms of the paper's equation 4: C = hits - penalty · misses.

    For a mask with area fraction a, a hit is IoU · exp(alpha · a) and a miss is exp(alpha · a).
    """
    area = image.mask_areas.sum(axis=1, keepdims=True)
    has_overlap = image.mask_areas > 0
    iou = image.mask_areas / jnp.where(has_overlap, area + image.areas - image.mask_areas, 1)
    return jnp.stack([iou, ~has_overlap]) * jnp.exp(alpha * area)


@dataclasses.dataclass(frozen=True)
class Mada(ClosedForm):
    """The MADA solver.

    Attributes:
        mu1: The regularization towards the identity. It should scale with the image count.
        penalty: The cost of a mask that does not overlap a class (λ in the MADA paper).
        alpha: The exponent that weights masks by area.
    """

    mu1: float
    penalty: float
    alpha: float = 1.0

    name: ClassVar = "mada"
    limits: ClassVar = {"mu1": (1e-3, 1e9), "penalty": (0, 1e3), "alpha": (-10, 10)}
    accumulated_settings: ClassVar = ("alpha",)

    @classmethod
    def list_candidates(cls, image_count: int) -> list[Self]:
        # A large penalty shifts every embedding far, which degrades classes without examples.
        return [
            cls(mu1_per_image * image_count, penalty)
            for mu1_per_image in (1024.0, 512.0, 256.0, 128.0, 64.0, 32.0, 16.0, 8.0)
            for penalty in (0.0, 0.01, 0.03, 0.1, 0.3, 1.0)
            if mu1_per_image > 400 * penalty
        ]

    @classmethod
    def get_fallback_config(cls, image_count: int) -> Self:
        return cls(mu1=1024.0 * image_count, penalty=0.0)

    def scale_config(self, factor: float) -> Self:
        return dataclasses.replace(self, mu1=self.mu1 * factor)

    def get_selection_margin(self, image_count: int, miou: float) -> float:
        # MADA mostly shifts class priors, which few images estimate poorly: a gain of 11 points
        # on 5 validation images can be a loss of 12 on the test set.
        return 1000 / image_count**2

    @property
    def size(self) -> float:
        return 1 / (2 * self.mu1)

    def compute_targets(self, image: ProposalStatistics) -> tuple[Array, None]:
        return compute_correlation(image, self.alpha), None

    def compute_down_projection(
        self, statistics: SufficientStatistics
    ) -> Float[Array, "views classes+1 dim"]:
        """Returns Cᵀ Fᵀ. The background row is 0 unless the dataset labels background."""
        (hits, misses), counts = statistics.cross, statistics.class_image_counts
        row_mask = jnp.ones(len(counts)).at[-1].set(counts[-1] > 0)
        return (hits - self.penalty * misses) * row_mask[:, None]

    @classmethod
    def compute_up_projection(
        cls, text: TextEmbeddings, negatives: NegativeClasses
    ) -> Float[ndarray, "views classes+1 dim"]:
        """Returns Eᵀ, with `negatives` as the synonyms of the background class."""
        background = np.sum(negatives.embeddings, axis=0)
        rows = np.vstack([compute_class_embeddings(text), background / np.linalg.norm(background)])
        return np.stack([rows] * len(negatives.scale))
