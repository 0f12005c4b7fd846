"""Jobs that tests run in subprocesses: `python jobs.py JOB FIXTURE_DIRECTORY ARGUMENT...`."""

import json
import os
import re
import resource
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import tiny
from flax import serialization

import ovs_jax
from ovs_jax.core import workdir
from ovs_jax.core.distributed import processes, sharding
from ovs_jax.data.reader import Reader
from ovs_jax.experiments.common import load_or_create_domain
from ovs_jax.metrics.scorer import Scorer
from ovs_jax.processes import join
from ovs_jax.training import trainer
from ovs_jax.training.checkpointer import TrainingCheckpointer
from ovs_jax.training.inputs import batches

TASKS = ["semantic", "panoptic", "instance"]


def start_job(job, fixture_directory, *arguments, device_count=1, **variables):
    """Runs the function `job` in a subprocess, with the environment `variables`."""
    variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": device_count}
    return subprocess.Popen(
        [sys.executable, __file__, job.__name__, *map(str, (fixture_directory, *arguments))],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stderr=subprocess.STDOUT,
        stdout=subprocess.PIPE,
        text=True,
    )


def wait_for_job(process, *expected_statuses):
    """Checks the exit status, by default 0, and returns the output."""
    try:
        output, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode in (expected_statuses or [0]), output[-4000:]
    return output


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def read_logged_losses(directory):
    """Returns the total loss by step, as TensorBoard reads it."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory)).Reload().Scalars("loss/total")
    return {event.step: event.value for event in events}


def inject_signal(owner, method_name, call_number, signal_number):
    """Returns a patch that sends this process a signal before that call of the method."""
    original, calls = getattr(owner, method_name), []

    def call_method(*arguments, **options):
        calls.append(None)
        if len(calls) == call_number:
            os.kill(os.getpid(), signal_number)
        return original(*arguments, **options)

    return mock.patch.object(owner, method_name, call_method)


def load_model(fixture_directory, **layout):
    domains = [fixture_directory / "domains" / name for name in ("night", "snow")]
    return ovs_jax.load("tiny", domains=domains, routing="paper", dtype="float32", **layout)


def compute_results(model, data, output_directory):
    """Returns results that must not depend on the devices, and the images this process read."""
    images_read, read_annotation = [], Reader.read_annotation

    def record_read(reader, source):
        images_read.append(reader.name)
        return read_annotation(reader, source)

    with mock.patch.object(Reader, "read_annotation", record_read):
        scores = model.evaluate(data, tasks=TASKS, predictions=output_directory / "predictions")
    adapted = load_or_create_domain(
        output_directory / "adapted", lambda: model.adapt(data, strength=4, damping=0.01)
    )
    finetuned = model.finetune(data, steps=6, batch_size=5, workdir=output_directory / "run")
    source = model.fit_source(data, output_directory / "source")
    single_image = ovs_jax.open_dataset(data).select([0])  # Fewer images than processes.
    return {
        "images_read": sorted(images_read),
        "scores": dict(scores),
        "predictions": summarize_predictions(output_directory / "predictions"),
        "single_image_miou": model.evaluate(single_image, tasks=TASKS)["miou"],
        "densities": adapted.densities.to_arrays(),
        "source": ovs_jax.load("tiny", source=source).base.source,
        "projection": adapted.projection.down_projection,
        "validation_miou": [
            x.report[key] for x in (adapted, finetuned) for key in ("miou_before", "miou_after")
        ],
    }


def summarize_predictions(directory):
    """Returns the names of the files, and each instance's image, class and area in file order."""
    names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*"))
    records = json.loads((directory / "instance_predictions.json").read_text())
    confident = (x for x in records if x["score"] > 0.3)
    return [names, [[x["image_id"], x["category_id"], x["area"]] for x in confident]]


def inspect_programs(model, data):
    """Returns the collectives in the compiled prediction, and its argument bytes per device."""
    engine, dataset = model.engine, ovs_jax.open_dataset(data)
    query = engine.encode_vocabulary(dataset.vocabulary, exhaustive=True)
    batch = engine.stack_batch([engine.family.prepare(dataset[0].image)], engine.mesh.size)
    inputs = (engine.frozen, model.mixture, query.mean), batch
    propose = engine._propose.get_program((engine.mesh,), *inputs)
    classify = jax.jit(sharding.map_devices(engine.classify_step, engine.mesh))
    classify_inputs = (
        (engine.frozen, model.mixture, query),
        propose(*inputs).get_classifier_inputs(),
    )
    programs = propose.lower(*inputs).compile(), classify.lower(*classify_inputs).compile()
    text = "".join(program.as_text() for program in programs)
    names = re.findall("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter", text)
    return [sorted(set(names)), programs[0].memory_analysis().argument_size_in_bytes]


def write_results(fixture_directory, data, output_directory):
    """Writes `compute_results`. With PORT, it is one of two processes that minimize memory."""
    layout = {}
    if port := os.environ.get("PORT"):
        join(f"127.0.0.1:{port}", 2, int(os.environ["PROCESS_ID"]))
        layout = {"shard_weights": True, "remat": True, "micro_batch": 2}
    batches.get_resident_budget = lambda _: 2**30  # The single-device reference streams instead.
    model, output_directory = load_model(fixture_directory, **layout), Path(output_directory)
    results = compute_results(model, data, output_directory)
    results["device_count"] = jax.device_count()
    if not port:
        results["replicated"] = inspect_programs(model, data)
        sharded_model = load_model(fixture_directory, shard_weights=True)
        results["sharded"] = inspect_programs(sharded_model, data)
    path = output_directory / f"{jax.process_index()}.msgpack"
    path.write_bytes(serialization.msgpack_serialize(results))


def run_main(fixture_directory, *flags):
    """Runs `python -m ovs_jax.main` with the fault FAULT="SIGNAL:METHOD:CALL_NUMBER", if set."""
    from etils import epath

    processes.TIMEOUT_SECONDS, workdir.SAVE_SECONDS = 15, 1e9
    if fault := os.environ.get("FAULT"):
        signal_name, method_name, call_number = fault.split(":")
        owner = {
            "run_step": trainer._TrainRun,
            "save": TrainingCheckpointer,
            "rename": type(epath.Path()),  # Orbax commits a checkpoint by renaming it.
            "add": Scorer,
        }[method_name]
        inject_signal(owner, method_name, int(call_number), signal.Signals[signal_name]).start()
        if method_name != "run_step":
            workdir.SAVE_SECONDS = 0
    sys.argv = ["main", *flags]
    runpy.run_module("ovs_jax.main", run_name="__main__")


def save_domain_on_full_disk(fixture_directory, *directories):
    """Saves the domain "snow" to each directory under a file size limit, and prints the errors."""
    domain = ovs_jax.Domain.load(fixture_directory / "domains" / "snow")
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    for directory in directories:
        try:
            domain.save(directory, overwrite=True)
        except OSError as error:
            print(f"error: {error}")


def save_domain_until_killed(fixture_directory, directory):
    """Saves the domain "snow", and gets SIGKILL directly before the final rename."""
    domain = ovs_jax.Domain.load(fixture_directory / "domains" / "snow")
    with inject_signal(Path, "replace", 1, signal.SIGKILL):
        domain.save(directory, overwrite=True)


def run_cli(fixture_directory, *arguments):
    from ovs_jax import cli

    sys.exit(cli.main(arguments))


if __name__ == "__main__":
    tiny.register_preset(Path(sys.argv[2]))
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
