"""The inference engine: routing, vocabulary padding, batch sizes and the program cache."""

import gc

import jax
import numpy as np
import pytest
import tiny
from postprocessing_support import predict

from ovs_jax.adaptation.routing.routers import FixedRouter
from ovs_jax.core import device
from ovs_jax.core.distributed import sharding
from ovs_jax.core.programs import ProgramCache
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.models.interface import Options
from ovs_jax.models.presets import PRESETS

VOCABULARY = Vocabulary.of(["apple", ("leaf", "plum", "lamp"), "background"])


def draw_canvas(engine, name="day"):
    return engine.family.prepare(tiny.draw_sample(name, np.random.default_rng(0))[0])


def test_classify_reuses_domain_weights_from_propose(model_with_domains):
    engine, mixture = model_with_domains.engine, model_with_domains.mixture
    vocabulary = engine.encode_vocabulary(VOCABULARY, exhaustive=False)
    batch = engine.propose(
        mixture, engine.stack_batch([draw_canvas(engine, "night")], 1), vocabulary
    )
    _, weights = engine.classify(mixture._replace(router=None), batch, vocabulary)
    np.testing.assert_array_equal(weights, batch.domain_weights)
    np.testing.assert_allclose(weights, [[1, 0]], atol=1e-3)


def test_domains_without_deltas_reuse_base_program_and_route_in_classify(base, compilations):
    engine, decoder = base.engine, base.mixture.decoder
    vocabulary = engine.encode_vocabulary(VOCABULARY, exhaustive=False)
    inputs = engine.stack_batch([draw_canvas(engine)], 1)
    engine.propose(base.mixture, inputs, vocabulary)
    compilations.clear()
    mixture = DecoderMixture(decoder, (None,), (None,), (None,), FixedRouter(np.float32([0.5])))
    batch = engine.propose(mixture, inputs, vocabulary)
    assert (batch.domain_weights, compilations) == (None, [])
    np.testing.assert_array_equal(engine.classify(mixture, batch, vocabulary)[1], [[0.5]])


def test_vocabulary_padding_preserves_probabilities(model_with_domains):
    engine, mixture = model_with_domains.engine, model_with_domains.mixture

    def compute_probabilities(capacity):
        vocabulary = engine.encode_vocabulary(VOCABULARY, exhaustive=False, capacity=capacity)
        [(prediction, _)] = predict(engine, mixture, [draw_canvas(engine)], vocabulary)
        return prediction.probabilities

    expected, padded = compute_probabilities(None), compute_probabilities(159)
    np.testing.assert_allclose(padded[:, [0, 1, 2, -1]], expected, atol=1e-5)
    assert not padded[:, 3:-1].any()


@pytest.mark.parametrize(
    ("name", "gigabytes", "class_count", "expected"),
    [("siglip_v1", 60, 150, 32), ("siglip_v1", 12, 150, 8), ("siglip_v1", 12, 10_000, 2),
     ("san_b16", 60, 150, 16), ("xdecoder_l", 60, 150, 8), ("xdecoder_l", 2, 150, 1)],
)  # fmt: skip
def test_default_batch_size_depends_on_model_and_memory(
    name, gigabytes, class_count, expected, monkeypatch
):
    preset, options = PRESETS[name], Options("bfloat16")
    family = preset.build(options) if "siglip" in name else preset.family(preset.config, options)
    monkeypatch.setattr(device, "get_memory_limit", lambda _: gigabytes * 10**9)
    with device.target("cuda"):
        engine = InferenceEngine(family, {}, sharding.make_mesh())
        assert engine.get_batch_size(None, class_count) == expected


def test_program_cache_releases_old_programs():
    cache, counts = ProgramCache(lambda: lambda x: x + 1), []
    for length in range(1, 81):
        assert np.asarray(cache((), np.ones(length))).sum() == 2 * length
        if length % 40 == 0:
            gc.collect()
            counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[1] - counts[0] < 5
