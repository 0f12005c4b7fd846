"""The defining property of each continual-learning baseline."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from ovs_jax.core.distributed import sharding
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Encoded, Options, Proposals, TrainConfig, Weights
from ovs_jax.models.mask2former.conversion import flatten_by_key
from ovs_jax.models.presets import PRESETS
from ovs_jax.training.baselines import (
    Consolidation,
    Distillation,
    compute_fisher_information,
    select_replay_examples,
)
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.examples import Example
from ovs_jax.training.trainer import train


class QuadraticFamily:
    """A family with a known optimum: its loss is the squared distance from a target."""

    encode_text = staticmethod(lambda *_: None)
    count_targets = staticmethod(lambda _: 1.0)

    def loss(self, weights, features, target, text, step):
        return {name: jnp.sum((x - target) ** 2) / 2 for name, x in weights.decoder.items()}

    def decode(self, weights, features):
        return Proposals(jnp.zeros((1, 2, 2)), weights.decoder["body"][None, None], None)

    def classify(self, weights, embeddings, text):
        return jax.nn.softmax(embeddings[:, 0])


ENGINE = InferenceEngine(QuadraticFamily(), {}, sharding.make_mesh())
START = Weights({}, {"body": np.zeros(2, np.float32), "query": np.zeros(2, np.float32)})
RECIPE = TrainConfig(steps=300, batch_size=2, learning_rate=0.1, weight_decay=0, clip_norm=100)


def create_examples(*targets):
    samples = [(Encoded(None, np.zeros(1)), np.float32(target)) for target in targets]
    return [Example(None, (), (), lambda _, x=x: x) for x in samples]


def train_delta(*sources, recipe=RECIPE, regularizer=None):
    return train(ENGINE, sources, START, recipe, seed=0, regularizer=regularizer).delta


def test_train_weights_sources_independently_of_their_size():
    small, large = create_examples([3, 0]), create_examples(*[[0, 3]] * 50)
    delta = train_delta(WeightedDataSource(small, None, 1), WeightedDataSource(large, None, 2))
    np.testing.assert_allclose(delta["body"], [1.5, 1.5], atol=0.01)
    delta = train_delta(
        WeightedDataSource(small, None, 1, weight=2), WeightedDataSource(large, None, 2)
    )
    np.testing.assert_allclose(delta["body"], [2, 1], atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_select_replay_examples_keeps_up_to_ten_per_class(seed):
    rng = np.random.default_rng(seed)
    is_present = rng.random((300, 5)) < [0.5, 0.2, 0.1, 0.02, 0]
    examples = [Example(i, tuple(np.flatnonzero(x)), (), None) for i, x in enumerate(is_present)]
    selected = is_present[[x.embedding for x in select_replay_examples(examples, 10, seed)]]
    assert (selected.sum(axis=0) >= is_present.sum(axis=0).clip(max=10)).all()
    assert len(selected) <= 40


def test_consolidation_penalizes_parameters_by_fisher_information():
    previous_targets = np.array([[2, 0], [-2, 0.1], [1, 0], [-3, -0.1]])
    fisher = compute_fisher_information(ENGINE, create_examples(*previous_targets), None, START, 4)
    np.testing.assert_allclose(fisher["body"], np.mean(previous_targets**2, axis=0), rtol=1e-5)
    delta = train_delta(
        WeightedDataSource(create_examples([1, 1]), None, 2), regularizer=Consolidation(2.0, fisher)
    )
    np.testing.assert_allclose(delta["body"], 1 / (1 + 2 * fisher["body"]), atol=0.01)


def test_distillation_constrains_predictions_but_not_weights():
    current = Weights({}, {"body": np.float32([1, -1])})
    (term,) = (
        Distillation(3.0, None).compute_loss_terms(QuadraticFamily(), START, current, None).values()
    )
    assert term == pytest.approx(3 * rel_entr([0.5, 0.5], softmax([1, -1])).sum(), rel=1e-4)
    delta = train_delta(
        WeightedDataSource(create_examples([3, 1]), None, 2), regularizer=Distillation(100.0, None)
    )
    np.testing.assert_allclose([delta["body"], delta["query"]], [[2, 2], [3, 1]], atol=0.05)


@pytest.mark.parametrize(
    ("scores", "best_step"), [([1, 5, 5, 3, 5, 4, 2], 4), ([5, 5, 4, 5, 5, 5, 5], 0)]
)
def test_train_prefers_later_step_on_tie_above_initial_score(scores, best_step):
    recipe = dataclasses.replace(RECIPE, steps=6)
    sources = [WeightedDataSource(create_examples([3, 1]), None, 2)]
    result = train(ENGINE, sources, START, recipe, seed=0, score_fn=lambda _, step: scores[step])
    assert (result.step, result.delta["body"].any()) == (best_step, best_step > 0)


def test_prompt_tuning_updates_only_queries():
    recipe = dataclasses.replace(RECIPE, trained="query", weight_decay=1e-3, undecayed="none")
    delta = train_delta(WeightedDataSource(create_examples([3, 1]), None, 2), recipe=recipe)
    assert not delta["body"].any()
    np.testing.assert_allclose(delta["query"], [3, 1], atol=0.01)


@pytest.mark.parametrize(
    ("name", "count"), [("fcclip_l", 250), ("san_b16", 100), ("xdecoder_t", 101)]
)
def test_query_parameters_match_query_and_position_embeddings(name, count):
    family = PRESETS[name].family(PRESETS[name].config, Options())
    decoder = flatten_by_key(jax.eval_shape(family.init_model_params, jax.random.key(0)).decoder)
    shapes = [x.shape for key, x in decoder.items() if re.search(family.query_parameters, key)]
    assert [shape[-2] for shape in shapes] == [count, count]
