"""Loss terms and replay buffers of the continual-learning baselines.

Replay and joint training use several `WeightedDataSource`s. Prompt tuning is a `TrainConfig` that
trains only `Family.query_parameters`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ovs_jax.core.distributed import sharding
from ovs_jax.core.types import Array, Float, Params, PyTree
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Family, Weights
from ovs_jax.ops.linear import einsum
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.examples import Example
from ovs_jax.training.train_step import LossTerms, Objective

_PIXEL_STRIDE = 2
_EPSILON = 1e-6
_FISHER_BATCH_SIZE = 2


class Distillation(NamedTuple):
    """Learning without Forgetting (Li and Hoiem, 2017).

    It penalizes the KL divergence from the initial weights' predictions for the previous classes.
    Pixels are compared, because the proposals of two decoders do not correspond.
    """

    strength: float
    text: TextEmbeddings  # The previous classes.

    def compute_loss_terms(
        self, family: Family, start: Weights, current: Weights, features: PyTree
    ) -> LossTerms:
        def predict_pixels(weights: Weights) -> Float[Array, "pixels classes+1"]:
            proposals = family.decode(weights, features)
            assignments = proposals.get_assignment_weights()[:, ::_PIXEL_STRIDE, ::_PIXEL_STRIDE]
            assignments = assignments.reshape(len(assignments), -1)
            probabilities = family.classify(weights, proposals.embeddings, self.text)
            scores = einsum("qp,qc->pc", assignments, probabilities) + _EPSILON
            return scores / scores.sum(axis=1, keepdims=True)

        divergence = optax.kl_divergence(jnp.log(predict_pixels(current)), predict_pixels(start))
        return {"distillation": self.strength * divergence.mean()}


class Consolidation(NamedTuple):
    """Elastic Weight Consolidation (Kirkpatrick et al., 2017): `strength/2 · Σ fisher · delta²`."""

    strength: float
    fisher: Params  # The diagonal Fisher information of the previous datasets.

    def compute_loss_terms(
        self, family: Family, start: Weights, current: Weights, features: PyTree
    ) -> LossTerms:
        delta = optax.tree.sub(current.decoder, start.decoder)
        distance = optax.tree.vdot(self.fisher, jax.tree.map(jnp.square, delta))
        return {"consolidation": self.strength / 2 * distance}


def compute_fisher_information(
    engine: InferenceEngine,
    examples: Sequence[Example],
    text: TextEmbeddings,
    weights: Weights,
    sample_count: int,
) -> Params:
    """Returns the mean squared gradient of the family's loss over `sample_count` samples."""
    source = WeightedDataSource(examples, text, _FISHER_BATCH_SIZE)
    objective = Objective(engine, [source], weights, 0, squared=True)
    total = zeros = objective.make_zero_delta()
    step_count = -(-sample_count // _FISHER_BATCH_SIZE)
    for step, (batch,) in enumerate(objective.make_loader(step_count).iterate_steps()):
        squares, _ = objective.compute_gradient(0, zeros, np.array(step, np.uint32), batch)
        total = optax.tree.add(total, squares)
    # Each sample's gradient was divided by the batch size before it was squared.
    scale = np.float32(_FISHER_BATCH_SIZE / step_count)
    return optax.tree.scale(scale, sharding.fetch_to_host(total))


def select_replay_examples(examples: Sequence[Example], per_class: int, seed: int) -> list[Example]:
    """Returns a replay buffer: the union of up to `per_class` random examples of each class."""
    class_indices: dict[int, list[int]] = {}
    for index in np.random.default_rng(seed).permutation(len(examples)).tolist():
        for label in examples[index].classes:
            class_indices.setdefault(label, []).append(index)
    return [examples[i] for i in sorted({i for x in class_indices.values() for i in x[:per_class]})]
