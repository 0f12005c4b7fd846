"""Decoder weight interpolation (Hwang, Oh and Choe, arXiv 2410.11536)."""

from collections.abc import Sequence

import jax

from ovs_jax.core.types import Array, Float, Params


@jax.jit
def merge_weights(
    base: Params, deltas: Sequence[Params | None], weights: Float[Array, " domains"]
) -> Params:
    """Returns `base + sum(weights[i] * deltas[i])`, where `weights` is a router's λ.

    A sum of scaled terms fuses into one pass, and is twice as fast as a matmul with `weights`.
    """
    indices = [i for i, delta in enumerate(deltas) if delta is not None]

    def merge_leaf(base_leaf: Array, *leaves: Array) -> Array:
        return sum((weights[i] * x for i, x in zip(indices, leaves, strict=True)), base_leaf)

    return jax.tree.map(merge_leaf, base, *(deltas[i] for i in indices))
