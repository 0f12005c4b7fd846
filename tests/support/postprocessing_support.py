"""Wrappers of the batched programs, for tests that start from a `Prediction`."""

import jax
import numpy as np

from ovs_jax.core.distributed import sharding
from ovs_jax.inference.engine import unstack_batch
from ovs_jax.postprocessing.interface import PostprocessConfig
from ovs_jax.postprocessing.rendering import render_batch, select_batch
from ovs_jax.postprocessing.tile_scores import TileScores
from ovs_jax.postprocessing.windows import WindowLayout


def create_config(task, names, things, exhaustive):
    return PostprocessConfig(task, tuple(names), frozenset(things), exhaustive)


def select_candidates(predictions, config, postprocessor):
    """Returns the candidates of a batch, with its layout and its mesh."""
    mesh, first = sharding.make_mesh(jax.local_devices()[:1]), predictions[0]
    grid = np.array(first.mask_logits.shape[1:])
    padded_shape = 4 * grid if first.frame is None else np.asarray(first.frame)[0]
    layout = WindowLayout.create(tuple(padded_shape.tolist()), postprocessor.kernel)
    batch, _ = sharding.stack_batch(predictions, np.ones(len(predictions), bool), mesh)
    flags = config.get_flags(first.probabilities.shape[1] - 1)
    return select_batch((mesh, postprocessor, config.get_task()), flags, batch), layout, mesh


def postprocess(prediction, config, postprocessor, size):
    candidates, layout, mesh = select_candidates([prediction], config, postprocessor)
    if isinstance(candidates, TileScores):
        return jax.tree.map(lambda x: x[0], candidates)
    return render_batch(candidates, [tuple(size)], layout, mesh, config.names)[0]


def predict(engine, mixture, inputs, vocabulary):
    """Returns each input's prediction and domain weights, on the host."""
    proposed = engine.propose(mixture, engine.stack_batch(inputs, len(inputs)), vocabulary)
    probabilities, weights = engine.classify(mixture, proposed, vocabulary)
    return unstack_batch((proposed.to_prediction(probabilities), weights), len(inputs))
