"""A linear map of proposal embeddings, applied before they are compared with text."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from ovs_jax.adaptation.solvers.presence import PresenceGate
from ovs_jax.core.types import Array, Float
from ovs_jax.ops.linear import einsum


class Projection(NamedTuple):
    """P = I + `up_projection`ᵀ · `down_projection` per view, with an optional gate between them.

    The rank is one per class, so the factors are much cheaper to apply than P.
    """

    down_projection: Float[Array, "views rank features"]
    up_projection: Float[Array, "views rank dim"]
    presence: PresenceGate | None = None

    def compute_shift(
        self, features: Float[Array, "proposals views features"]
    ) -> Float[Array, "proposals views dim"]:
        """Applies P - I to one image's proposals. Features beyond P's input size are unused."""
        input_size = self.down_projection.shape[-1]
        changes = einsum("qvf,vrf->qvr", features[..., :input_size], self.down_projection)
        if self.presence is not None:
            changes = jnp.asarray(self.presence.gate_changes(features, changes))
        return einsum("qvr,vrd->qvd", changes, self.up_projection)

    def compute_matrix(self) -> Float[Array, "views dim features"]:
        """Returns P."""
        update = einsum("vrd,vrf->vdf", self.up_projection, self.down_projection)
        return jnp.eye(update.shape[1], update.shape[2]) + update


def compute_features(
    embeddings: Float[Array, "proposals views dim"], auxiliary: Float[Array, "proposals auxiliary"]
) -> Float[Array, "proposals views features"]:
    """Appends a proposal's `auxiliary` features to the embedding of each view."""
    per_view = jnp.broadcast_to(auxiliary[:, None], (*embeddings.shape[:2], auxiliary.shape[1]))
    return jnp.concat([embeddings, per_view], axis=-1)


def apply_projections(
    embeddings: Float[Array, "proposals views dim"],
    auxiliary: Float[Array, "proposals auxiliary"],
    projections: Sequence[Projection | None],
    weights: Float[Array, " domains"],
) -> Float[Array, "proposals views dim"]:
    """Applies I + Σ λᵢ (Pᵢ - I), where `weights` is a router's λ."""
    features = compute_features(embeddings, auxiliary)
    shifts = (
        weights[i] * x.compute_shift(features) for i, x in enumerate(projections) if x is not None
    )
    return sum(shifts, embeddings)
