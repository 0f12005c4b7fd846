"""The compiled training step: gradient, optimizer update and finite check, with donated state."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from ovs_jax.core import device
from ovs_jax.core.distributed import sharding
from ovs_jax.core.types import Array, Bool, Float, Int, Params, PyTree
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Encoded, Family, StepContext, TrainConfig, Weights
from ovs_jax.training.inputs.batches import Batch, BatchLoader, WeightedDataSource
from ovs_jax.training.optimizer import OptimizerConfig, make_optimizer

_MAX_PROGRAMS = 16
"""On a CPU, each compiled program takes thousands of a process's 65,530 memory maps."""

LossTerms = dict[str, Float[Array, ""]]


class Regularizer(Protocol):
    """A pytree that adds terms to each sample's loss, as a continual-learning baseline does."""

    def compute_loss_terms(
        self, family: Family, start: Weights, current: Weights, features: PyTree
    ) -> LossTerms: ...


class LossInputs(NamedTuple):
    """The arguments of one data source's loss that are constant during a run."""

    start: Weights  # The initial weights.
    text: TextEmbeddings
    seed: Int[Array, ""]  # With the step number and `source_index`, it seeds the loss.
    source_index: Int[Array, ""]
    weight: Float[Array, ""]  # The factor of the source's mean loss.
    regularizer: Regularizer | None = None


class TrainState(NamedTuple):
    """The arrays that a step donates and replaces."""

    delta: Params  # The current decoder minus the initial one.
    optimizer_state: PyTree
    next_step: Int[Array, ""]  # The first step is number 1.
    nonfinite_step_count: Int[Array, ""]  # Consecutive skipped steps, up to the latest.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepMetrics:
    """A step's scalars in one buffer: `nonfinite_step_count`, then the loss terms in `names`."""

    values: Float[Array, " 1+terms"]
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def make_gradient_fn(
    family: Family, mesh: Mesh, micro_batch_size: int, remat: bool, squared: bool = False
) -> Callable[[LossInputs, Params, Int[Array, ""], Batch], tuple[Params, LossTerms]]:
    """Returns a function from `(inputs, delta, step, batch)` to the mean gradient and loss terms.

    A device processes `micro_batch_size` samples at once. With `remat`, the backward pass
    recomputes activations. With `squared`, each micro-batch's gradient is squared before the sum.
    """

    def compute_on_device(replicated: PyTree, batch: Batch) -> tuple[Params, LossTerms]:
        (start, text, seed, source_index, weight, regularizer), delta, step = replicated
        (inputs, targets), is_valid = batch
        fractions = is_valid / jax.lax.psum(is_valid.sum(), sharding.BATCH)
        counts = jax.vmap(family.count_targets)(targets)
        mean_count = jax.lax.psum(jnp.sum(fractions * counts), sharding.BATCH)
        rows = jax.lax.axis_index(sharding.BATCH) * len(is_valid) + jnp.arange(len(is_valid))
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), step), source_index)

        def compute_loss(decoder: Params, chunk: PyTree) -> tuple[Array, LossTerms]:
            def compute_sample_terms(sample: PyTree) -> LossTerms:
                x, targets, row, fraction = sample
                encoded = x if isinstance(x, Encoded) else family.encode_image(start.frozen, x)
                weights, features = start._replace(decoder=decoder), encoded.features
                context = StepContext(jax.random.fold_in(key, row), mean_count)
                terms = family.loss(weights, features, targets, text, context)
                if regularizer is not None:
                    terms |= regularizer.compute_loss_terms(family, start, weights, features)
                return {name: weight * fraction * term for name, term in terms.items()}

            terms = jax.tree.map(jnp.sum, sharding.map_samples(compute_sample_terms, chunk))
            return optax.tree.sum(terms), terms

        decoder = optax.apply_updates(start.decoder, delta)

        def compute_chunk_gradient(chunk: PyTree) -> tuple[Params, LossTerms]:
            result = jax.grad(compute_loss, has_aux=True)(decoder, chunk)
            return jax.tree.map(jnp.square, result) if squared else result

        samples = inputs, targets, rows, fractions
        with device.rematerializing(remat):
            total = sharding.sum_chunks(compute_chunk_gradient, samples, micro_batch_size)
        return jax.lax.psum(total, sharding.BATCH)

    def compute_gradient(
        inputs: LossInputs, delta: Params, step: Int[Array, ""], batch: Batch
    ) -> tuple[Params, LossTerms]:
        compute = sharding.map_devices(compute_on_device, mesh, reduced=True)
        return compute((inputs, delta, step), batch)

    return compute_gradient


def apply_gradients(
    state: TrainState,
    config: OptimizerConfig,
    is_update: Bool[Array, ""],
    gradients: Sequence[tuple[Params, LossTerms]],
) -> tuple[TrainState, StepMetrics]:
    """Applies the sum of `gradients`, unless it, the loss or the new state is not finite.

    If `is_update` is false, the state is returned unchanged with the metrics.
    """
    gradient, terms = functools.reduce(optax.tree.add, gradients)
    old = state.delta, state.optimizer_state
    updates, optimizer_state = make_optimizer(config).update(gradient, old[1], old[0])
    new = optax.apply_updates(state.delta, updates), optimizer_state
    leaves = jax.tree.leaves((new, gradient, terms))
    is_finite = jnp.array([jnp.isfinite(x).all() for x in leaves]).all()
    is_applied = is_update & is_finite
    nonfinite_step_count = jnp.where(is_applied, 0, state.nonfinite_step_count + is_update)
    delta, optimizer_state = optax.tree.where(is_applied, new, old)
    values = jnp.array([nonfinite_step_count, *terms.values()], jnp.float32)
    return (
        TrainState(delta, optimizer_state, state.next_step + is_update, nonfinite_step_count),
        StepMetrics(values, tuple(terms)),
    )


def make_train_step(*settings: Any) -> Callable[..., tuple[TrainState, StepMetrics]]:
    """Returns the whole step for one data source, given the arguments of `make_gradient_fn`."""
    compute_gradient = make_gradient_fn(*settings)

    def train_step(
        state: TrainState,
        config: OptimizerConfig,
        is_update: Bool[Array, ""],
        inputs: LossInputs,
        batch: Batch,
    ) -> tuple[TrainState, StepMetrics]:
        gradient = compute_gradient(inputs, state.delta, state.next_step, batch)
        return apply_gradients(state, config, is_update, [gradient])

    return train_step


def _make_update_fn() -> Callable[..., tuple[TrainState, StepMetrics]]:
    return lambda *arguments: apply_gradients(*arguments)


@functools.lru_cache(_MAX_PROGRAMS)
def _get_program(
    make_function: Callable[..., Callable[..., PyTree]],
    settings: tuple[Hashable, ...],
    signature: Hashable,
    state_shardings: tuple[Any, tuple[jax.sharding.Sharding, ...]] | None = None,
) -> Callable[..., PyTree]:
    """Returns `make_function(*settings)`, jitted.

    A jitted function never releases a program, so each `signature` of the arguments gets its own.
    With `state_shardings`, a tree definition and its leaves, the first argument is a donated state.
    """
    function = make_function(*settings)
    if state_shardings is None:
        return device.jit(function)
    out_shardings = jax.tree.unflatten(*state_shardings), None
    return device.jit(function, donate_argnums=0, out_shardings=out_shardings)


def _get_signature(tree: PyTree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((x.shape, x.dtype) for x in leaves)


class Objective:
    """The loss of some data sources as a function of the delta, on the devices of all processes.

    The arguments are those of `train`. With `squared`, per-sample gradients are squared and summed.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        sources: Sequence[WeightedDataSource],
        start: Weights,
        seed: int,
        regularizer: Regularizer | None = None,
        *,
        squared: bool = False,
    ) -> None:
        self.mesh, layout = sharding.make_global_mesh(engine.mesh), engine.layout
        self._sources, self._seed, self._shard_weights = sources, seed, layout.shard_weights
        self.start, regularizer = self.shard_params((start, regularizer))
        self.inputs: list[LossInputs] = []
        for index, source in enumerate(sources):
            constants = source.text, np.uint32(seed), np.uint32(index), np.float32(source.weight)
            text, *scalars = sharding.shard_params(constants, self.mesh)
            self.inputs.append(LossInputs._make((self.start, text, *scalars, regularizer)))
        self._signatures = [_get_signature(inputs) for inputs in self.inputs]
        self._micro_batch_sizes = [
            1 if squared else layout.get_micro_batch_size(x.batch_size, self.mesh) for x in sources
        ]
        self.settings = [
            (engine.family, self.mesh, size, layout.remat, squared)
            for size in self._micro_batch_sizes
        ]

    def shard_params(self, tree: PyTree) -> PyTree:
        """Puts `tree` on the devices, sharded or replicated as the model's layout specifies."""
        return sharding.shard_params(tree, self.mesh, split=self._shard_weights)

    def make_zero_delta(self) -> Params:
        """Returns zeros with the decoder's shapes, in buffers that nothing else refers to."""
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.start.decoder)
        return self.shard_params(zeros)

    def make_loader(self, step_count: int) -> BatchLoader:
        return BatchLoader(
            self._sources,
            self.mesh,
            self._micro_batch_sizes,
            step_count=step_count,
            seed=self._seed,
        )

    def get_signature(self, source_index: int, batch: Batch) -> Hashable:
        """Returns the shapes and dtypes that a program for this source and batch depends on."""
        return self._signatures[source_index], _get_signature(batch)

    def compute_gradient(
        self, source_index: int, delta: Params, step: Int[Array, ""], batch: Batch
    ) -> tuple[Params, LossTerms]:
        """Returns one source's weighted mean gradient and loss terms, in one device call."""
        signature = self.get_signature(source_index, batch)
        program = _get_program(make_gradient_fn, self.settings[source_index], signature)
        return program(self.inputs[source_index], delta, step, batch)


class TrainStep:
    """Dispatches training steps. A step transfers nothing and does not wait for the device.

    With one data source, a step is one program. With several, it is a gradient program for each
    and one update: each source has its own batch shape at every step, so a single program would be
    compiled for every combination of shapes.

    Attributes:
        state: The current state. The next call deletes its arrays, so copy those that must persist.
    """

    def __init__(self, objective: Objective, recipe: TrainConfig) -> None:
        config, delta = OptimizerConfig.from_recipe(recipe), objective.make_zero_delta()
        shapes = jax.eval_shape(make_optimizer(config).init, delta)  # Its initial state is zeros.
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        counters = sharding.shard_params((np.uint32(1), np.int32(0)), objective.mesh)
        self.state = TrainState(delta, objective.shard_params(zeros), *counters)
        self._objective = objective
        self._config, self._true, self._false = sharding.shard_params(
            (config, np.True_, np.False_), objective.mesh
        )
        leaves, structure = jax.tree.flatten(self.state)
        self._shardings = structure, tuple(x.sharding for x in leaves)
        self._signature = _get_signature((self.state, config))

    def restore_state(
        self, delta: Params, optimizer_state: PyTree, step: int, nonfinite_step_count: int
    ) -> None:
        """Continues after step number `step`. The arrays must be sharded like those of `state`."""
        counters = np.uint32(step + 1), np.int32(nonfinite_step_count)
        self.state = TrainState(
            delta, optimizer_state, *sharding.shard_params(counters, self._objective.mesh)
        )

    def __call__(self, batches: Sequence[Batch], *, is_update: bool = True) -> StepMetrics:
        """Runs a step on a batch of each source. Without `is_update`, it only computes the loss."""
        objective, state = self._objective, self.state
        arguments: tuple[PyTree, ...]
        if len(batches) == 1:
            signature = self._signature, objective.get_signature(0, batches[0])
            settings = objective.settings[0]
            program = _get_program(make_train_step, settings, signature, self._shardings)
            arguments = objective.inputs[0], batches[0]
        else:
            gradients = [
                objective.compute_gradient(index, state.delta, state.next_step, batch)
                for index, batch in enumerate(batches)
            ]
            signature = self._signature, (len(gradients), *gradients[0][1])
            program = _get_program(_make_update_fn, (), signature, self._shardings)
            arguments = (gradients,)
        flag = self._true if is_update else self._false
        self.state, metrics = program(state, self._config, flag, *arguments)
        return metrics
