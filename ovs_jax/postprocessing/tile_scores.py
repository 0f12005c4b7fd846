"""The class scores of one tile, as the input of blending."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ovs_jax.core.types import Array, Float, Int
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.reductions import combine_maps
from ovs_jax.postprocessing.interface import ClassFlags, Prediction, get_semantic_weights

TILE_TASK = "tile"  # The internal task whose result is `TileScores`.
_MAX_CLASSES = 48
_MIN_RELEVANCE = 0.2


class TileScores(NamedTuple):
    """The scores of the classes with the highest `relevance` in one tile.

    Attributes:
        maps: Each class's scores, normalized to sum to 1 over all classes.
        ids: Its semantic id.
        relevance: Its largest ratio to a cell's maximum, plus its mean score. 0 marks padding.
        valid_fraction: The fraction of the grid's height and width that the tile covers.
    """

    maps: Float[Array, "classes rows cols"]
    ids: Int[Array, " classes"]
    relevance: Float[Array, " classes"]
    valid_fraction: Float[Array, " 2"]


def select_tile_scores(prediction: Prediction, flags: ClassFlags) -> TileScores:
    masks = prediction.assignment_weights
    if masks is None:
        masks = jax.nn.sigmoid(prediction.mask_logits)
    maps = combine_maps(get_semantic_weights(prediction, flags).clip(0), masks, jnp.float32)
    maps = optimization_barrier(maps / optimization_barrier(maps.sum(axis=0) + 1e-30))
    ratios = maps / optimization_barrier(maps.max(axis=0) + 1e-30)
    relevance = ratios.max(axis=(1, 2)) + maps.mean(axis=(1, 2))
    relevance, ids = jax.lax.top_k(relevance, min(_MAX_CLASSES, len(maps)))
    frame = jnp.ones((2, 2)) if prediction.frame is None else prediction.frame
    return TileScores(maps[ids], ids, relevance * (relevance > _MIN_RELEVANCE), frame[1] / frame[0])
