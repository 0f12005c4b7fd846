"""Runs that are killed, terminated, resumed and run concurrently."""

import dataclasses
import json
import shutil
import signal
import types
from pathlib import Path

import jax
import jobs
import numpy as np
import pytest
import tiny
from conftest import ROOT
from flax import serialization
from PIL import Image
from safetensors.numpy import load_file

from ovs_jax import Domain, UserError
from ovs_jax.core import workdir
from ovs_jax.data.opening import open_dataset
from ovs_jax.experiments import evaluate, train_source
from ovs_jax.metrics.scorer import Scorer
from ovs_jax.models.interface import Weights
from ovs_jax.training import trainer
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.feature_cache import FeatureCache

KILLED, TERMINATED = -signal.SIGKILL, 128 + signal.SIGTERM
STEP_COUNT = 14


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A file of `configs/` with overrides, to run in this process or in subprocesses."""

    module: types.ModuleType
    fixture_directory: Path
    overrides: dict

    def override(self, overrides):
        return dataclasses.replace(self, overrides=self.overrides | overrides)

    def get_name(self):
        return self.module.__name__.rpartition(".")[2]

    def get_settings(self):
        data_root = str(self.fixture_directory)
        return self.overrides | {"model": "tiny", "dtype": "float32", "data_root": data_root}

    def run(self, directory):
        return self.module.run(tiny.read_config(self.get_name(), **self.get_settings()), directory)

    def start_process(self, directory, *flags, fault=""):
        flags += "--config", ROOT / "configs" / f"{self.get_name()}.py", "--workdir", directory
        flags += tuple(f"--config.{key}={value}" for key, value in self.get_settings().items())
        return jobs.start_job(jobs.run_main, self.fixture_directory, *flags, FAULT=fault)

    def start_two_processes(self, directory, second_fault=""):
        flags = f"--coordinator=127.0.0.1:{jobs.find_free_port()}", "--processes=2"
        return [
            self.start_process(directory, *flags, f"--process_id={index}", fault=fault)
            for index, fault in enumerate(("", second_fault))
        ]


def list_checkpoints(directory):
    return sorted(path.name for path in (directory / "training" / "checkpoints").iterdir())


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


@pytest.fixture(scope="module")
def training(fixture_directory):
    overrides = {"sets": ("day/val",), "views": (2,), "repeats": (1,), "recipe.steps": STEP_COUNT}
    return Experiment(train_source, fixture_directory, overrides)


@pytest.fixture(scope="module")
def reference(training, tmp_path_factory):
    """The checkpoint and the losses of an uninterrupted run."""
    directory = tmp_path_factory.mktemp("reference")
    return load_file(training.run(directory)), jobs.read_logged_losses(directory / "training")


def test_repeatedly_killed_training_matches_uninterrupted_run(training, reference, tmp_path):
    def run_until_killed(fault):
        jobs.wait_for_job(training.start_process(tmp_path, fault=fault), KILLED)
        return list_checkpoints(tmp_path)

    assert run_until_killed("SIGKILL:save:1") == []
    assert run_until_killed("SIGKILL:save:5")[0] in "234"
    assert any("tmp" in name for name in run_until_killed("SIGKILL:rename:4"))
    sigterm = jobs.inject_signal(trainer._TrainRun, "run_step", 2, signal.SIGTERM)
    with sigterm, pytest.raises(SystemExit, match=str(TERMINATED)):
        training.run(tmp_path)
    (saved_step,) = list_checkpoints(tmp_path)
    assert 3 < int(saved_step) < STEP_COUNT

    with pytest.raises(UserError, match="seed was 0"):
        training.override({"seed": 1}).run(tmp_path)
    expected_checkpoint, expected_losses = reference
    np.testing.assert_equal(load_file(training.run(tmp_path)), expected_checkpoint)
    assert jobs.read_logged_losses(tmp_path / "training") == expected_losses
    starts = [json.loads(x) for x in (tmp_path / "versions.jsonl").read_text().splitlines()]
    assert [x["jax"] for x in starts] == [jax.__version__] * 5


def test_failed_process_stops_its_peer_and_one_device_resumes(training, reference, tmp_path):
    sharded = training.override({"layout.shard_weights": True})
    for process in sharded.start_two_processes(tmp_path, "SIGTERM:run_step:3"):
        assert "same command again" in jobs.wait_for_job(process, TERMINATED)
    (saved_step,) = list_checkpoints(tmp_path)

    first, second = sharded.start_two_processes(tmp_path, "SIGKILL:run_step:2")
    jobs.wait_for_job(second, KILLED)
    assert f"Resuming from step {saved_step}" in jobs.wait_for_job(first, 1, -signal.SIGABRT)

    resumed, (expected_checkpoint, expected_losses) = load_file(training.run(tmp_path)), reference
    for name, expected in expected_checkpoint.items():
        if name.startswith("decoder") and not name.endswith("key/bias"):  # Its gradient is noise.
            np.testing.assert_allclose(resumed[name], expected, atol=2e-3, rtol=2e-3, err_msg=name)
    assert jobs.read_logged_losses(tmp_path / "training") == pytest.approx(
        expected_losses, rel=1e-3
    )


def test_resumed_evaluation_counts_each_image_once(
    fixture_directory, domains, model_with_domains, tmp_path
):
    overrides = {"sets": ("day/train", "night/val"), "tasks": tuple(jobs.TASKS)}
    overrides["domains"] = tuple(map(str, domains))
    evaluation = Experiment(evaluate, fixture_directory, overrides)

    def count_scored_images():
        states = [serialization.msgpack_restore(x.read_bytes()) for x in tmp_path.rglob("*.tally")]
        return sum(len(state[0]["set"]["places"]) for state in states)

    # This runs first, so that the subprocesses load its programs from the cache.
    expected_results = {
        "day/train": model_with_domains.evaluate(
            fixture_directory / "day" / "train", tasks=jobs.TASKS, predictions=tmp_path / "expected"
        ),
        "night/val": model_with_domains.evaluate(fixture_directory / "night" / "val"),
    }
    jobs.wait_for_job(evaluation.start_process(tmp_path, fault="SIGKILL:add:4"), KILLED)
    assert 3 <= (first_count := count_scored_images()) < 20

    evaluation = evaluation.override({"predictions": True})  # Scored images are predicted again.
    sigterm = jobs.inject_signal(Scorer, "add", 2, signal.SIGTERM)
    with sigterm, pytest.raises(SystemExit, match=str(TERMINATED)):
        evaluation.run(tmp_path)
    assert first_count + 2 <= count_scored_images() < 20

    outputs = [jobs.wait_for_job(x) for x in evaluation.start_two_processes(tmp_path)]
    assert count_scored_images() == 26
    assert (tmp_path / "results.md").read_text() in outputs[0]
    assert "mIoU" not in outputs[1]
    assert json.loads((tmp_path / "results.json").read_text()) == expected_results
    predictions = read_files(tmp_path / "predictions" / "day%2Ftrain")
    assert len(predictions) == 23
    assert predictions == read_files(tmp_path / "expected")
    with pytest.raises(UserError, match="routing was ''"):
        evaluation.override({"routing": "night=1"}).run(tmp_path)


def test_evaluate_rejects_stale_locked_and_foreign_workdirs(base, fixture_directory, tmp_path):
    data = shutil.copytree(fixture_directory / "snow", tmp_path / "snow") / "val"
    scores = base.evaluate(data, workdir=tmp_path / "run")
    assert base.evaluate(fixture_directory / "snow" / "val", workdir=tmp_path / "run") == scores
    Image.new("L", (96, 72)).save(data / "labels" / "00.png")
    with pytest.raises(UserError, match="data was"):
        base.evaluate(data, workdir=tmp_path / "run")

    lock = workdir.lock_workdir(tmp_path / "locked", {"experiment": "a"})
    with lock, pytest.raises(UserError, match="using"):
        base.evaluate(data, workdir=tmp_path / "locked")

    (tmp_path / "config.json").write_text("[1]")
    with pytest.raises(UserError, match="something else"):
        base.evaluate(data, workdir=tmp_path)
    assert (tmp_path / "config.json").read_text() == "[1]"


def test_lock_workdir_rejects_added_option(tmp_path):
    with workdir.lock_workdir(tmp_path, {"experiment": "a", "options": {}}):
        (tmp_path / "scores").mkdir()
    lock = workdir.lock_workdir(tmp_path, {"experiment": "a", "options": {"tasks": 1}})
    with pytest.raises(UserError, match=r"options\.tasks was None"), lock:
        pass


def test_resumed_finetune_keeps_best_step(
    base, model_with_domains, domains, fixture_directory, tmp_path
):
    data = fixture_directory / "night" / "train"
    sigterm = jobs.inject_signal(trainer._TrainRun, "run_step", 130, signal.SIGTERM)
    with sigterm, pytest.raises(SystemExit):
        base.finetune(data, steps=150, workdir=tmp_path)
    assert list_checkpoints(tmp_path) == ["130"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    # Loaded domains must not affect the result.
    resumed = model_with_domains.finetune(data, steps=150, workdir=tmp_path)
    expected = Domain.load(domains[0])
    assert resumed.report == expected.report
    np.testing.assert_equal(resumed.delta, expected.delta)


def test_nonfinite_loss_is_never_checkpointed(
    base, fixture_directory, tmp_path, monkeypatch, caplog
):
    engine, dataset = base.engine, open_dataset(fixture_directory / "night" / "val")
    examples = FeatureCache(engine, tmp_path / "features").add(dataset)
    text = engine.encode_vocabulary(dataset.vocabulary, exhaustive=False).text
    weights = Weights(engine.frozen, base.base.decoder)
    monkeypatch.setattr(workdir, "SAVE_SECONDS", 0)

    def train_decoder(examples, output_directory=None, **overrides):
        recipe = dataclasses.replace(engine.family.recipe(6), **overrides)
        sources = [WeightedDataSource(examples, text, 4)]
        return trainer.train(
            engine, sources, weights, recipe, seed=0, output_directory=output_directory
        )

    def read_nan_features(rng):
        encoded, targets = examples[0].read(rng)
        features = encoded.features._replace(cells=encoded.features.cells * np.nan)
        return encoded._replace(features=features), targets

    with_nan = [examples[0]._replace(read=read_nan_features), *examples, *examples]
    leaves = jax.tree.leaves(train_decoder(with_nan, steps=6).delta)
    assert "is skipped" in caplog.text
    assert all(np.isfinite(x).all() for x in leaves) and any(x.any() for x in leaves)

    for steps, output_directory in ((6, tmp_path / "training"), (1, None)):
        with pytest.raises(UserError, match="not finite at step 1"):
            train_decoder(examples, output_directory, steps=steps, learning_rate=1e30)
    assert list_checkpoints(tmp_path) == []


@pytest.mark.parametrize("failure", ["full_disk", "kill"])
def test_failed_save_preserves_existing_domain(fixture_directory, domains, tmp_path, failure):
    night = Domain.load(domains[0])
    existing, empty = night.save(tmp_path / "existing"), tmp_path / "empty"
    empty.mkdir()
    if failure == "full_disk":
        process = jobs.start_job(jobs.save_domain_on_full_disk, fixture_directory, existing, empty)
        assert jobs.wait_for_job(process).count("Is the disk full?") == 2
    else:
        job = jobs.save_domain_until_killed
        for process in [jobs.start_job(job, fixture_directory, x) for x in (existing, empty)]:
            jobs.wait_for_job(process, KILLED)
    loaded = Domain.load(existing)
    np.testing.assert_equal((loaded.report, loaded.delta), (night.report, night.delta))
    assert Domain.load(night.save(empty)).report == night.report


@pytest.mark.slow
def test_concurrent_commands_share_empty_cache(base, fixture_directory, tmp_path):
    data, variables = fixture_directory / "snow" / "val", {"OVS_CACHE": tmp_path / "cache"}
    command = "evaluate", data, "--model", "tiny", "--dtype", "float32", "--json"
    processes = {
        path: jobs.start_job(jobs.run_cli, fixture_directory, *command, path, **variables)
        for path in (tmp_path / "a", tmp_path / "b")
    }
    for path, process in processes.items():
        jobs.wait_for_job(process)
        assert json.loads(path.read_text()) == base.evaluate(data)
