"""One-class estimation of whether an image belongs to a domain, independent of other domains."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.routing.density import Gaussian
from ovs_jax.core.types import Array, Bool, Float, ndarray
from ovs_jax.ops.linear import einsum, normalize

_MAX_PROTOTYPE_COUNT = 512

# In units of `distance_scale`.
_DUPLICATE_DISTANCE = 0.4
_BANDWIDTH = 0.4
_PRIOR_STD = 0.15
_MAX_RADIUS = 1.5
_FALLOFF_WIDTH = 0.2

# In standard deviations of the source. Membership falls from 1 to 0 over one of them.
_MAX_THRESHOLD = 4.0
_MIN_STD = 1.5


class SupportEstimator(NamedTuple):
    """The support of a domain in the space of image embeddings.

    Attributes:
        prototypes: Unit embeddings of the domain's images.
        distance_scale: The model's cosine distance below which two images share a domain.
        radius: The distance up to which the membership is 1.
        source_discriminant: The coefficients, then the intercept, of a hyperplane between the
            domain and the source. It is None if the source density is unknown.
    """

    prototypes: Float[ndarray, "prototypes channels"]
    distance_scale: Float[ndarray, ""]
    radius: Float[ndarray, ""]
    source_discriminant: Float[ndarray, " channels+1"] | None = None

    @classmethod
    def fit(
        cls,
        embeddings: Float[ndarray, "samples channels"],
        distance_scale: float,
        source: Gaussian | None = None,
    ) -> "SupportEstimator":
        """Sets `radius` to the mean leave-one-out distance plus 2.5 standard deviations.

        An image's near-duplicates are excluded with it. Otherwise the frames of one video would
        give a radius that rejects the next video.
        """
        indices = np.random.default_rng(0).permutation(len(embeddings))[:_MAX_PROTOTYPE_COUNT]
        prototypes = np.asarray(normalize(embeddings[np.sort(indices)]), np.float32)
        scale = np.array(distance_scale, np.float32)
        support = cls(prototypes, scale, scale)
        is_distinct = 1 - prototypes @ prototypes.T > _DUPLICATE_DISTANCE * distance_scale
        if not (is_valid := is_distinct.any(axis=1)).any():
            return support
        compute_distances = jax.vmap(support.compute_distance)
        distances = np.asarray(compute_distances(prototypes[is_valid], is_distinct[is_valid]))
        prior = 3 * (_PRIOR_STD * distance_scale) ** 2  # Three pseudo-samples.
        std = np.sqrt((len(distances) * distances.var() + prior) / (len(distances) + 2))
        radius = np.clip(distances.mean() + 2.5 * std, distance_scale, _MAX_RADIUS * distance_scale)
        discriminant = source and _fit_source_discriminant(prototypes, is_distinct, source)
        return cls(prototypes, scale, np.array(radius, np.float32), discriminant)

    def compute_membership(self, embedding: Float[Array, " channels"]) -> Float[Array, ""]:
        """Returns 1 up to distance `radius`, falling to 0 at `radius + 0.2 * distance_scale`."""
        excess = self.compute_distance(embedding) - self.radius
        membership = 1 - excess / (_FALLOFF_WIDTH * self.distance_scale)
        if (discriminant := self.source_discriminant) is not None:
            margin = jnp.sum(normalize(embedding) * discriminant[:-1]) + discriminant[-1]
            membership = jnp.minimum(membership, 1 + margin)
        return jnp.clip(membership, 0, 1)

    def compute_distance(
        self, embedding: Float[Array, " channels"], mask: Bool[Array, " prototypes"] | None = None
    ) -> Float[Array, ""]:
        """Returns the cosine distance to the mean of nearby prototypes, which allows many modes."""
        embedding = normalize(embedding)
        cosines = einsum("nc,c->n", self.prototypes, embedding)
        weights = jax.nn.softmax(cosines / (_BANDWIDTH * self.distance_scale), where=mask)
        return 1 - jnp.sum(normalize(einsum("n,nc->c", weights, self.prototypes)) * embedding)


def _fit_source_discriminant(
    prototypes: Float[ndarray, "prototypes channels"],
    is_distinct: Bool[ndarray, "prototypes prototypes"],
    source: Gaussian,
) -> Float[ndarray, " channels+1"]:
    """Fits Fisher's discriminant, since a diverse domain's radius includes many source images.

    It rejects typical source images, unless the domain's leave-one-out scores are as low.
    """
    offsets, is_valid = prototypes - source.mean, is_distinct.any(axis=1)

    def compute_direction(offset: ndarray) -> ndarray:
        direction = source.apply_precision(offset)
        return direction / np.sqrt(np.sum(direction * offset, axis=-1, keepdims=True))

    scores = np.sum(offsets[is_valid] * compute_direction(is_distinct[is_valid] @ offsets), axis=1)
    threshold = min(_MAX_THRESHOLD, scores.mean() - 1.5 * max(scores.std(), _MIN_STD))
    direction = compute_direction(offsets.mean(axis=0))
    return np.append(direction, -direction @ source.mean - threshold).astype(np.float32)
