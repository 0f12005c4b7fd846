"""Lowers every preset's prediction and training steps for CUDA and TPU, at full width."""

import runpy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROOT

from ovs_jax.adaptation.routing.routers import SupportRouter
from ovs_jax.adaptation.routing.support import SupportEstimator
from ovs_jax.adaptation.solvers.projection import Projection
from ovs_jax.core import device
from ovs_jax.core.distributed import sharding
from ovs_jax.data.sample import Sample
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.inference.mixture import DecoderMixture, EncodedVocabulary, hash_classes
from ovs_jax.inference.predict_fn import create_predict_fn
from ovs_jax.models.presets import PRESETS
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.cudnn import allow_cudnn
from ovs_jax.postprocessing.interface import ClassFlags
from ovs_jax.training.optimizer import OptimizerConfig, make_optimizer
from ovs_jax.training.train_step import LossInputs, TrainState, make_train_step

memory = runpy.run_path(str(ROOT / "benchmarks" / "memory.py"))
NAMES = [name for name in PRESETS if not name.startswith(("tiny", "small"))]
LARGER_VARIANTS = "san_l14", "xdecoder_l"


def reduce_depth(name):
    """Returns the preset at full width, with few of its repeated layers."""

    def shorten(config, depth, **changes):
        return replace(config, transformer=replace(config.transformer, depth=depth), **changes)

    config = PRESETS[name].config
    changes = {"text": shorten(config.text, 1)}
    if name.startswith("san"):
        changes |= {"clip": shorten(config.clip, 5, head_depth=2), "side": shorten(config.side, 3)}
    else:
        changes["pixel_decoder"] = replace(config.pixel_decoder, layers=1)
        changes["predictor"] = replace(config.predictor, layers=3)  # One per feature level.
        if name.startswith("fcclip"):
            changes["depths"] = (1, 1, 1, 1)
        else:
            changes["encoder"] = replace(config.encoder, depths=(1, 1, 1, 1))
    return replace(PRESETS[name], config=replace(config, **changes))


def check_lowering(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "dot_general" in text
        assert not any(word in text for word in ("callback", "host_transfer"))
    return traced.out_info


@pytest.mark.parametrize("is_shallow", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in LARGER_VARIANTS)) for x in NAMES]
)
def test_prediction_and_training_lower_for_cuda_and_tpu(name, is_shallow, tmp_path, monkeypatch):
    if is_shallow and name.startswith(("fcclip", "san", "xdecoder")):
        monkeypatch.setitem(PRESETS, name, reduce_depth(name))
    with device.target("cuda"), allow_cudnn(False):  # cuDNN calls cannot be lowered without a GPU.
        family, weights, dim = memory["open_shapes"](name, tmp_path, short_edge=128)
        engine = InferenceEngine(family, {}, sharding.make_mesh())
        vocabulary = Vocabulary.of(["a", "b"])
        text = family.create_text_embeddings(
            vocabulary, lambda x: np.eye(len(x), dim, dtype="f"), exhaustive=False
        )
        query = EncodedVocabulary(text, text.embeddings[0], hash_classes(vocabulary.classes))
        sample = Sample(np.zeros((96, 128, 3), np.uint8), np.zeros((96, 128), np.int32))
        canvas = family.prepare(sample.image)
        width = jax.eval_shape(family.encode_image, weights.frozen, canvas).embedding.shape[0]
        router = SupportRouter(
            (SupportEstimator.fit(np.eye(3, width, dtype="f"), 0.2),) * 2,
            np.ones((2, width + 1), "f"),
        )
        mixture = DecoderMixture(
            weights.decoder, (weights.decoder, None), (), (query.keys, None), router
        )

        projection = np.zeros((2 if "fcclip" in name else 1, 3, dim), np.float32)
        mixture = mixture._replace(projections=(Projection(projection, projection), None))
        params = (weights.frozen, mixture, query), ClassFlags(np.ones(3, bool), np.array(False))
        task = family.tasks[NAMES.index(name) % len(family.tasks)]  # Cycles through the tasks.
        output = check_lowering(
            create_predict_fn(engine, task, "cuda"), params, np.stack([sample.image] * 2)
        )
        assert (output.labels.shape, output.weights.shape) == ((2, 96, 128), (2, 2))

        step = make_train_step(family, engine.mesh, 2, False)
        config = OptimizerConfig.from_recipe(family.recipe(1))
        optimizer_state = jax.eval_shape(make_optimizer(config).init, weights.decoder)
        state = TrainState(weights.decoder, optimizer_state, np.uint32(1), np.int32(0))
        inputs = LossInputs(weights, text, np.uint32(0), np.uint32(0), np.float32(1))
        batch = engine.stack_batch([(canvas, family.targets(sample, 2))], 2)
        state, _ = check_lowering(step, state, config, np.True_, inputs, batch)
        assert jax.tree.map(np.shape, state.delta) == jax.tree.map(np.shape, weights.decoder)


def test_rematerialization_halves_residual_memory(tmp_path):
    model = memory["open_shapes"]("san_b16", tmp_path)
    assert memory["residuals"](*model, remat=True) < memory["residuals"](*model, remat=False) / 2


def test_sum_chunks_reduces_temporary_memory():
    batch = np.random.default_rng(0).normal(size=(16, 64, 64)).astype(np.float32)

    def run(size):
        def compute(y):  # The barrier prevents fusion from eliminating the buffer.
            return (optimization_barrier(jnp.sin(y) @ y) @ y).sum(0)

        step = jax.jit(
            lambda x: sharding.sum_chunks(compute, x, size),
            compiler_options=device.get_compiler_options(),
        )
        return step(batch), step.lower(batch).compile().memory_analysis().temp_size_in_bytes

    (expected, full_bytes), (actual, chunked_bytes) = run(16), run(2)
    np.testing.assert_allclose(actual, expected, atol=0.01)
    assert chunked_bytes < full_bytes / 2
