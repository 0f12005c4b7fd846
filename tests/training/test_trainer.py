"""The training step, loop and batches, on a linear model whose reference is a plain Optax loop."""

import collections
import dataclasses
import functools
import gc
import itertools
import signal
import time
import types

import jax
import jax.numpy as jnp
import jobs
import numpy as np
import optax
import pytest

from ovs_jax.core import workdir
from ovs_jax.core.distributed import processes, sharding
from ovs_jax.data.pipeline import create_shuffled_batches
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Encoded, TrainConfig, Weights
from ovs_jax.training import train_step, trainer
from ovs_jax.training.inputs import batches
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.examples import Example
from ovs_jax.training.optimizer import OptimizerConfig
from ovs_jax.training.train_step import Objective, TrainStep
from ovs_jax.training.trainer import DivergenceError, train


class LinearFamily:
    encode_text = staticmethod(lambda *_: None)
    count_targets = staticmethod(lambda _: 1.0)

    def loss(self, weights, features, target, text, step):
        kernel, bias = weights.decoder["kernel"], weights.decoder["bias"]
        error = (features[:, :, None] * kernel).sum(axis=1) + bias - target
        return {"error": jnp.mean(error**2), "bias": jnp.sum(bias**2) / 10}


ENGINE = InferenceEngine(LinearFamily(), {}, sharding.make_mesh())
START = Weights({}, {"kernel": np.ones((3, 2), np.float32), "bias": np.ones(2, np.float32)})
RECIPE = TrainConfig(steps=60, batch_size=2, learning_rate=0.05, weight_decay=0.1, clip_norm=1)
EXAMPLE_BYTES = 4 * (3 + 1 + 2)


def make_source(row_counts=(1,) * 6, *, seed=0, weight=1.0):
    """Returns a cached source with an example of `row_count` feature rows for each entry."""
    rng, examples = np.random.default_rng(seed), []
    for row_count in row_counts:
        features, target = (rng.standard_normal(x, np.float32) for x in ((row_count, 3), 2))
        sample = Encoded(features, np.zeros(1, np.float32)), target
        examples.append(Example(None, (), (row_count,), lambda _, x=sample: x, is_cached=True))
    return WeightedDataSource(examples, None, 2, weight)


def make_nonfinite_source(nonfinite_steps):
    """Returns a source whose target is NaN at the given step numbers."""
    encoded, target = make_source().examples[0].read(None)

    def read_sample(rng):
        _, step_index, *_ = rng.bit_generator.seed_seq.entropy
        return encoded, target * np.float32(np.nan if step_index + 1 in nonfinite_steps else 1)

    return WeightedDataSource([Example(None, (), (), read_sample)], None, 2)


def run_training(*sources, steps=RECIPE.steps, **options):
    recipe = dataclasses.replace(RECIPE, steps=steps)
    return train(ENGINE, sources, START, recipe, seed=0, **options)


def run_reference(sources):
    """Returns the delta after each step, and each step's loss."""
    steps, rate = RECIPE.steps, RECIPE.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(rate / 4, rate, 3, steps)
    adamw = optax.adamw(schedule, b2=0.99, weight_decay=0.1, mask={"kernel": True, "bias": False})
    optimizer = optax.chain(optax.clip_by_global_norm(1), adamw)

    def compute_loss(delta, samples):
        weights = Weights({}, optax.apply_updates(START.decoder, delta))
        return sum(
            source.weight / 2 * sum(ENGINE.family.loss(weights, x.features, y, 0, 0).values())
            for source, pair in zip(sources, samples, strict=True)
            for x, y in pair
        )

    @jax.jit
    def update(delta, state, samples):
        loss, gradient = jax.value_and_grad(compute_loss)(delta, samples)
        updates, state = optimizer.update(gradient, state, delta)
        return optax.apply_updates(delta, updates), state, loss

    deltas, losses = [jax.tree.map(np.zeros_like, START.decoder)], {}
    state = optimizer.init(deltas[0])
    orders = [create_shuffled_batches([x.shape for x in s.examples], 2, steps, 0) for s in sources]
    for index in range(steps):
        samples = [
            [source.examples[i].read(None) for i in order[index][1]]
            for source, order in zip(sources, orders, strict=True)
        ]
        delta, state, loss = update(deltas[-1], state, samples)
        deltas.append(delta)
        losses[index + 1] = float(loss)
    return deltas, losses


def call_after_step(monkeypatch, callback):
    run_step = trainer._TrainRun.run_step

    def run_step_and_callback(self, step_batches):
        run_step(self, step_batches)
        callback(self)

    monkeypatch.setattr(trainer._TrainRun, "run_step", run_step_and_callback)


def count_calls(monkeypatch, owner, name, counts):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: counts.update([name]) or function(*x, **y))


@pytest.fixture
def resident_budget(monkeypatch):
    monkeypatch.setattr(batches, "get_resident_budget", lambda _: 2**20)


@pytest.fixture(autouse=True)
def long_sync_interval(monkeypatch):
    """Makes the synchronization points independent of the machine's speed."""
    monkeypatch.setattr(trainer, "_SYNC_SECONDS", 1e6)


@pytest.mark.parametrize("source_count", [1, 2])
def test_train_matches_optax_loop_and_logs_every_step(source_count, tmp_path):
    sources = [make_source((1, 1, 1, 2, 2)), make_source(seed=1, weight=0.5)][:source_count]
    deltas, losses = run_reference(sources)
    result = run_training(
        *sources, score_fn=lambda _, step: 50 - abs(step - 30), output_directory=tmp_path
    )
    assert result.step == 30
    for name, expected in deltas[30].items():
        np.testing.assert_allclose(result.delta[name], expected, atol=1e-5)
    assert jobs.read_logged_losses(tmp_path) == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("steps", [1, 19, 20, 1000])
def test_compute_learning_rate_matches_optax(steps):
    warmup_steps, boundaries = steps // 20, {round(steps * x): 0.1 for x in (0.889, 0.963)}
    references = {
        "cosine": optax.warmup_cosine_decay_schedule(
            1 / (warmup_steps + 1), 1, warmup_steps, steps
        ),
        "steps": optax.piecewise_constant_schedule(1, boundaries),
        "polynomial": optax.polynomial_schedule(1, 0, 0.9, steps),
    }
    counts = np.arange(steps, dtype=np.int32)
    for name, reference in references.items():
        recipe = dataclasses.replace(RECIPE, steps=steps, learning_rate=1, schedule=name)
        schedules = OptimizerConfig.from_recipe(recipe).compute_learning_rate, reference
        np.testing.assert_allclose(*(jax.jit(jax.vmap(x))(counts) for x in schedules), atol=1e-6)


@pytest.mark.parametrize("source_count", [1, 2])
def test_train_step_donates_state_and_transfers_nothing(source_count):
    objective = Objective(ENGINE, [make_source()] * source_count, START, 0)
    step, step_batches = TrainStep(objective, RECIPE), objective.make_loader(1).load_step(0)
    step(step_batches)
    old_state, expected = step.state, jax.tree.map(np.array, step.state)
    step(step_batches, is_update=False)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(np.array, step.state), expected)
    with jax.transfer_guard("disallow_explicit"):
        step(step_batches)
    assert all(x.is_deleted() for x in jax.tree.leaves(old_state))
    assert not any(x.is_deleted() for x in jax.tree.leaves(objective.inputs))


@pytest.mark.parametrize(("source_count", "program_count"), [(1, 1), (2, 3)])
def test_train_makes_fixed_calls_per_step_and_one_fetch_per_interval(
    source_count, program_count, resident_budget, monkeypatch, tmp_path
):
    counts, history = collections.Counter(), {}
    count_calls(monkeypatch, train_step, "_get_program", counts)
    count_calls(monkeypatch, batches, "_get_stack_program", counts)
    count_calls(monkeypatch, processes, "all_gather", counts)
    count_calls(monkeypatch, sharding, "fetch_to_host", counts)
    count_calls(monkeypatch, jax, "device_put", counts)
    call_after_step(monkeypatch, lambda run: history.update({run.progress.step: counts.copy()}))
    run_training(*[make_source()] * source_count, steps=120, output_directory=tmp_path)
    assert history[110] - history[10] == {  # The five validations are the synchronization points.
        "_get_program": 100 * program_count,
        "_get_stack_program": 100 * source_count,
        "fetch_to_host": 5,
        "all_gather": 5,
    }


def test_train_bounds_steps_in_flight(monkeypatch):
    awaited, lags = [], []
    monkeypatch.setattr(jax, "block_until_ready", awaited.append)
    call_after_step(
        monkeypatch,
        lambda run: lags.append(
            sum(all(x is not y for y in awaited) for x in run._pending_metrics)
        ),
    )
    run_training(make_source())
    assert max(lags) == trainer._MAX_STEPS_IN_FLIGHT


def test_train_synchronizes_after_every_slow_step(monkeypatch):
    pending_counts = []
    monkeypatch.setattr(trainer, "_SYNC_SECONDS", 0.002)
    call_after_step(
        monkeypatch,
        lambda run: time.sleep(0.002) or pending_counts.append(len(run._pending_metrics)),
    )
    run_training(make_source())
    assert set(pending_counts) == {1}


def test_train_uses_shortest_interval_and_stop_request_of_any_process(monkeypatch, tmp_path):
    other_process = iter([[3, False, False], [3, False, False], [3, True, False]])
    monkeypatch.setattr(processes, "all_gather", lambda value: [value, next(other_process)])
    with pytest.raises(processes.Terminated):
        run_training(make_source(), output_directory=tmp_path)
    assert [x.name for x in (tmp_path / "checkpoints").iterdir()] == ["7"]


def test_train_skips_nine_nonfinite_steps_with_warnings(caplog, tmp_path):
    skipped = [*range(12, 21), 59, 60]
    result = run_training(make_nonfinite_source(skipped), output_directory=tmp_path)
    assert [x.args[0] for x in caplog.records if "is skipped" in x.msg] == skipped
    assert set(jobs.read_logged_losses(tmp_path)) == set(range(1, 61)) - set(skipped)
    assert all(np.isfinite(x).all() and x.any() for x in result.delta.values())


@pytest.mark.parametrize("stop_step", [None, 16])
def test_train_raises_at_tenth_nonfinite_step_within_interval(stop_step, monkeypatch, tmp_path):
    source = make_nonfinite_source(range(13, 23))  # Steps 23 to 30 run before the next fetch.
    call_after_step(
        monkeypatch,
        lambda run: run.progress.step == stop_step and signal.raise_signal(signal.SIGTERM),
    )
    if stop_step:
        with pytest.raises(processes.Terminated):
            run_training(source, output_directory=tmp_path)
    with pytest.raises(DivergenceError, match="at step 22,"):
        run_training(source, output_directory=tmp_path)
    assert [x.name for x in (tmp_path / "checkpoints").iterdir()] == ["16"] * bool(stop_step)
    assert stop_step or list(jobs.read_logged_losses(tmp_path)) == list(range(1, 13))


def test_checkpoint_survives_donation_and_keeps_stored_keys(monkeypatch, tmp_path):
    def interrupt(run):
        monkeypatch.setattr(workdir, "SAVE_SECONDS", 0 if run.progress.step == 13 else 1e9)
        if run.progress.step == 18:
            raise KeyboardInterrupt

    options = {"score_fn": lambda _, step: step, "output_directory": tmp_path}
    expected = run_training(make_source(), score_fn=options["score_fn"])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_step(patch, interrupt)
        run_training(make_source(), **options)
    stored = (tmp_path / "checkpoints" / "13" / "position" / "metadata").read_text()
    assert stored == '{"step": 13, "best_step": 10, "before": 0, "after": 10, "unsound": 0}'
    np.testing.assert_equal(run_training(make_source(), **options), expected)


def test_resident_examples_are_read_once_and_give_identical_results(monkeypatch):
    source, counts = make_source((1, 1, 1, 2, 2)), collections.Counter()
    examples = [
        x._replace(read=lambda rng, i=i, x=x: counts.update([i]) or x.read(rng))
        for i, x in enumerate(source.examples)
    ]
    source = source._replace(examples=examples * 2, batch_size=3)
    expected = run_training(source)
    assert counts.total() == 3 * RECIPE.steps
    counts.clear()
    monkeypatch.setattr(batches, "get_resident_budget", lambda _: 2**20)
    np.testing.assert_equal(run_training(source), expected)
    assert counts.total() <= 2 + 2 * len(examples)  # Two threads may read an example at once.


@pytest.mark.parametrize(
    ("budget", "is_cached", "expected"),
    [
        (12 * EXAMPLE_BYTES, True, [True, True]),
        (12 * EXAMPLE_BYTES - 1, True, [True, False]),
        (6 * EXAMPLE_BYTES - 1, True, [False, False]),
        (2**20, False, [False, False]),
    ],
)
def test_loader_keeps_only_cached_sources_within_budget(budget, is_cached, expected, monkeypatch):
    monkeypatch.setattr(batches, "get_resident_budget", lambda _: budget)
    source = make_source()
    source = source._replace(
        examples=[x._replace(is_cached=is_cached) for x in source.examples] * 2
    )
    loader = batches.BatchLoader([source] * 2, ENGINE.mesh, [1, 1], step_count=1, seed=0)
    assert [isinstance(x, batches._ResidentReader) for x in loader._readers] == expected


def test_get_resident_budget_uses_fullest_device_and_is_zero_on_cpu():
    stats = [{"bytes_limit": 1000, "bytes_in_use": x} for x in (200, 600)]
    devices = [types.SimpleNamespace(memory_stats=x.copy) for x in stats]
    assert batches.get_resident_budget(devices) == 100
    assert batches.get_resident_budget(jax.devices("cpu")) == 0


def test_compilations_grow_with_sum_of_shapes_and_ignore_rate_and_length(compilations):
    sources = [make_source((3, 4, 5)), make_source((6, 7, 7, 8, 8, 8))]
    run_training(*sources)
    run_training(sources[0])
    counts = collections.Counter(compilations)
    assert (counts["jit(compute_gradient)"], counts["jit(train_step)"]) == (6, 3)
    compilations.clear()
    recipe = dataclasses.replace(RECIPE, steps=31, learning_rate=0.3)
    for subset in (sources, sources[:1]):
        train(ENGINE, subset, START, recipe, seed=1)
    assert compilations == []


def test_program_count_is_bounded(resident_budget, monkeypatch):
    """A long study would otherwise exhaust the process's memory maps."""
    for module, name in ((train_step, "_get_program"), (batches, "_get_stack_program")):
        cached = getattr(module, name)
        assert cached.cache_info().maxsize <= 16
        monkeypatch.setattr(module, name, functools.lru_cache(1)(cached.__wrapped__))
    client, counts, row_counts = jax.devices()[0].client, [], itertools.count(10)
    for step_count in (1, 3):
        for row_count in itertools.islice(row_counts, step_count):
            objective = Objective(ENGINE, [make_source([row_count])], START, 0)
            TrainStep(objective, RECIPE)(objective.make_loader(1).load_step(0))
        gc.collect()
        counts.append(len(client.live_executables()))
    assert counts[1] - counts[0] < 3
