"""Delta compression: each large matrix is pruned or factorized, then quantized to int8.

The dictionary keys in this module are stored in domain files.
"""

from typing import Any

import jax
import numpy as np

from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.core.types import Float, Params, ndarray

_MIN_COMPRESSED_SIZE = 1024
"""Vectors, and matrices with fewer elements, are stored in float16."""

_SHAPE_KEY = "packed_shape"


def _quantize_rows(rows: Float[ndarray, "rows cols"]) -> tuple[ndarray, Float[ndarray, "rows 1"]]:
    scales = np.abs(rows).max(axis=1, keepdims=True, initial=1e-30) / 127
    return np.rint(rows / scales).astype(np.int8), scales


def _prune_matrix(matrix: Float[ndarray, "rows cols"], byte_budget: float) -> Params:
    """Keeps the entries of largest magnitude, at a byte each plus a mask of one bit per entry."""
    count = int(np.clip(byte_budget - matrix.size / 8, 1, matrix.size))
    mask = np.zeros(matrix.size, bool)
    mask[np.argpartition(-np.abs(matrix).ravel(), count - 1)[:count]] = True
    values, scale = _quantize_rows(matrix.ravel()[mask][None])
    return {"kept": np.packbits(mask), "values": values, "scale": scale}


def _factorize_matrix(matrix: Float[ndarray, "rows cols"], byte_budget: float) -> Params:
    """Keeps the leading singular vectors, at a byte per entry plus a float32 scale per pair."""
    rank = max(1, int(byte_budget / (sum(matrix.shape) + 4)))
    u, s, vh = np.linalg.svd(matrix, full_matrices=False)
    (left, left_scales), (right, right_scales) = map(_quantize_rows, (u.T[:rank], vh[:rank]))
    return {"left": left, "right": right, "scales": s[:rank, None] * left_scales * right_scales}


METHODS = {"low_rank": _factorize_matrix, "pruned": _prune_matrix}
_MAX_FACTORS = {"low_rank": 100, "pruned": 25}


def count_bytes(tree: Params | None) -> int:
    return sum(np.asarray(x).nbytes for x in jax.tree.leaves(tree))


def compress_delta(delta: Params, method: str, factor: float) -> Params:
    """Returns an approximation of `delta` with at most about 1 / `factor` of its bytes."""
    if method not in METHODS:
        raise create_unknown_name_error("compression", method, METHODS)
    if not 2 <= factor <= _MAX_FACTORS[method]:
        raise UserError(f"factor is {factor!r}. Use a number from 2 to {_MAX_FACTORS[method]}.")

    def is_large(x: ndarray) -> bool:
        return x.ndim > 1 and x.size >= _MIN_COMPRESSED_SIZE

    leaves = jax.tree.leaves(delta)
    large_sizes = [x.size for x in leaves if is_large(x)]
    overhead = 2 * sum(x.size for x in leaves if not is_large(x)) + 24 * len(large_sizes)
    bytes_per_entry = (count_bytes(delta) / factor - overhead) / max(sum(large_sizes), 1)

    def compress_leaf(x: ndarray) -> Any:
        if not is_large(x):
            return np.asarray(x, np.float16)
        matrix = np.asarray(x).reshape(next(size for size in x.shape if size > 1), -1)
        shape = np.array(x.shape, np.int32)
        return METHODS[method](matrix, bytes_per_entry * x.size) | {_SHAPE_KEY: shape}

    return jax.tree.map(compress_leaf, delta)


def decompress_delta(tree: Params) -> Params:
    """Expands the result of `compress_delta` to a float32 delta."""

    def expand_leaf(x: Any) -> ndarray:
        if not isinstance(x, dict):
            return np.asarray(x, np.float32)
        if "left" in x:
            return ((x["left"] * x["scales"]).T @ x["right"]).reshape(x[_SHAPE_KEY])
        mask = np.unpackbits(x["kept"], count=np.prod(x[_SHAPE_KEY])).astype(bool)
        values = np.zeros(len(mask), np.float32)
        values[mask] = (x["values"] * x["scale"]).ravel()
        return values.reshape(x[_SHAPE_KEY])

    return jax.tree.map(expand_leaf, tree, is_leaf=lambda x: type(x) is dict and _SHAPE_KEY in x)
