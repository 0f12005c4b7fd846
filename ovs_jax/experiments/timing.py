"""The papers' timing tables: the closed-form solves, and the stages of inference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ovs_jax.adaptation.merging import merge_weights
from ovs_jax.adaptation.solvers.interface import SufficientStatistics
from ovs_jax.adaptation.solvers.mada import Mada
from ovs_jax.adaptation.solvers.projection import Projection
from ovs_jax.adaptation.solvers.ridge import Ridge
from ovs_jax.core import device
from ovs_jax.core.types import Array, Params
from ovs_jax.data.dataset import Dataset
from ovs_jax.experiments.timer import measure_median_seconds
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Weights
from ovs_jax.ops.linear import einsum

_CLASS_COUNT = 21  # The MADA paper times Pascal VOC: 20 classes and the background.


def _measure_ms(function: Callable[..., object], *args: object, repeat_count: int = 20) -> float:
    return 1e3 * measure_median_seconds(
        lambda: jax.block_until_ready(function(*args)), repeat_count
    )


def time_solves(
    engine: InferenceEngine, decoder: Params, shots: Sequence[int]
) -> dict[str, list[float]]:
    """Returns the median milliseconds to compute the matrix P from random inputs, by `shots`."""
    family, weights = engine.family, Weights(engine.frozen, decoder)
    image = family.prepare(np.zeros((1, 1, 3), np.uint8))
    proposals = jax.eval_shape(
        lambda x: family.decode(x, family.encode_image(x.frozen, image).features), weights
    )
    proposal_count, view_count, dim = proposals.embeddings.shape
    feature_dim, rng = dim + proposals.auxiliary_features.shape[1], np.random.default_rng(0)

    def sample(*shape: int) -> Array:
        return jax.device_put(rng.standard_normal(shape, np.float32))

    mada, ridge = Mada.get_fallback_config(1), Ridge.get_fallback_config(1)
    up_projection, counts = sample(view_count, _CLASS_COUNT, dim), np.ones(_CLASS_COUNT, np.int32)

    @jax.jit
    def solve_raw(f: Array, c: Array) -> Array:
        return Projection(mada.size * einsum("nc,vdn->vcd", c, f), up_projection).compute_matrix()

    solve = jax.jit(
        lambda solver, x: solver.solve(x, up_projection).compute_matrix(), static_argnums=0
    )
    gram = jax.device_put(np.stack([np.eye(feature_dim, dtype=np.float32) + 1] * view_count))
    mada_sums = SufficientStatistics(counts, sample(2, view_count, _CLASS_COUNT, dim))
    ridge_sums = SufficientStatistics(
        counts, sample(1, view_count, _CLASS_COUNT, feature_dim), gram
    )
    return {
        "mada, from F and C": [
            _measure_ms(solve_raw, sample(view_count, dim, n), sample(n, _CLASS_COUNT))
            for n in (count * proposal_count for count in shots)
        ],
        "mada, from sums": [_measure_ms(solve, mada, mada_sums) for _ in shots],
        "ridge, from sums": [_measure_ms(solve, ridge, ridge_sums) for _ in shots],
    }


def time_stages(
    engine: InferenceEngine, mixtures: dict[str, Any], dataset: Dataset
) -> dict[str, dict[str, float]]:
    """Returns each mixture's median milliseconds per image (Table 11 of Hwang, Oh and Choe).

    Each stage is compiled separately; "whole" runs the engine's own programs end to end.
    """
    family, frozen, image = engine.family, engine.frozen, engine.family.prepare(dataset[0].image)
    query = engine.encode_vocabulary(dataset.vocabulary, exhaustive=True)
    encode, decode = device.jit(family.encode_image), device.jit(family.decode)
    route = jax.jit(lambda router, embedding: router(embedding, query.mean))
    features, embedding = encode(frozen, image)
    measure = functools.partial(_measure_ms, repeat_count=5)

    def run_engine(mixture: Any) -> object:
        proposed = engine.propose(mixture, engine.stack_batch([image], 1), query)
        return engine.classify(mixture, proposed, query)

    def time_mixture(mixture: Any) -> dict[str, float]:
        times = {"encoder": measure(encode, frozen, image)}
        if mixture.deltas:
            weights = route(mixture.router, embedding)
            times["routing"] = measure(route, mixture.router, embedding)
            times["merging"] = measure(merge_weights, mixture.decoder, mixture.deltas, weights)
        times["decoder"] = measure(decode, Weights(frozen, mixture.decoder), features)
        return times | {"whole": measure(run_engine, mixture)}

    return {name: time_mixture(mixture) for name, mixture in mixtures.items()}
