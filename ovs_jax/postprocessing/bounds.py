"""Exact dominance tests, which exclude maps from upsampling without changing the argmax.

A map that is below the mean of some other maps at several points is also below that mean in any
non-negative combination of those points. It is dominated: one of the other maps is larger.
"""

import jax.numpy as jnp

from ovs_jax.core.types import Array, Bool, Float, Int
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.resize import gather_neighbours


def flag_undominated_rows(scores: Float[Array, "rows points"]) -> Bool[Array, " rows"]:
    """Flags the rows that can be the argmax of a non-negative combination of the points."""
    scores = scores.astype(jnp.float32)
    is_argmax = (scores.argmax(axis=0) == jnp.arange(len(scores))[:, None]).any(axis=1)
    mean = jnp.where(is_argmax[:, None], scores, 0).sum(axis=0) / is_argmax.sum()
    return is_argmax | (scores > mean).any(axis=1)


def flag_undominated_cells(
    maps: Float[Array, "maps rows cols"], argmax: Int[Array, "rows cols"]
) -> Bool[Array, "maps rows cols"]:
    """Returns flags such that a map can be a pixel's argmax only if the pixel reads a flagged cell.

    With linear upsampling, a pixel reads 2 x 2 cells. The mean is over their `argmax` maps.
    """
    indices = gather_neighbours(argmax[..., None], "edge")[..., 0].transpose(2, 0, 1)
    values = optimization_barrier(jnp.take_along_axis(maps, indices, axis=0)).astype(jnp.float32)
    values = values.reshape(3, 3, *argmax.shape)
    pairs = values[1:] + values[:-1]
    return maps >= optimization_barrier((pairs[:, 1:] + pairs[:, :-1]).min(axis=(0, 1)) / 4)
