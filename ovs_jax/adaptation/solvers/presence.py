"""An image-level gate on whether a class is present.

If almost every training image contains a class, a projection learns to locate it but not to detect
its absence. The gate adds the class only to images whose best proposal scores as high as in
training, and removes it from images whose best score is far lower.
"""

from typing import NamedTuple

import jax.numpy as jnp

from ovs_jax.core.types import Array, Float, Int, ndarray
from ovs_jax.ops.linear import einsum

# In standard deviations from the median of the reference scores.
_OPENING_RANGE = (0.0, 1.0)
_PENALTY_RANGE = (-4.0, -1.0)
_PENALTY_LOGITS_PER_STD = 2.0


class PresenceGate(NamedTuple):
    """A gate on the single class that a projection was trained on.

    Attributes:
        class_index: The row of that class in the projection.
        down_projection: Maps a proposal's features to its logit of the class.
        reference_scores: The cross-validated scores of training images that contain the class.
    """

    class_index: Int[ndarray, ""]
    down_projection: Float[ndarray, "views features"]
    reference_scores: Float[ndarray, " images"]

    def compute_score(self, features: Float[Array, "proposals views features"]) -> Float[Array, ""]:
        """Returns the image's score: the maximum over proposals of the mean logit over views."""
        return einsum("qvf,vf->q", features, self.down_projection).max() / len(self.down_projection)

    def gate_changes(
        self,
        features: Float[Array, "proposals views features"],
        changes: Float[Array, "proposals views classes+1"],
    ) -> Float[Array, "proposals views classes+1"]:
        """Gates one image's logit `changes`. Those that lower the class are never scaled."""
        references = jnp.asarray(self.reference_scores)
        z_score = (self.compute_score(features) - jnp.median(references)) / (
            references.std() + 1e-3
        )
        factor = jnp.interp(z_score, jnp.array(_OPENING_RANGE), jnp.array([0.0, 1.0]))
        is_increase = changes[..., self.class_index] > changes[..., -1]
        changes = jnp.where(is_increase[..., None], factor * changes, changes)
        penalty = _PENALTY_LOGITS_PER_STD * (z_score.clip(*_PENALTY_RANGE) - _PENALTY_RANGE[1])
        return changes.at[..., self.class_index].add(penalty)
