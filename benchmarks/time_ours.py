"""The JAX side of the speed benchmark. Each `time_*` function returns the rows of one table."""

import collections
import dataclasses
import functools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import seeded
from measuring import (
    CLASSES,
    SIZES,
    TRAINING,
    divide_by_images,
    get_gpu_batch_size,
    get_peak_gigabytes,
    get_task_sets,
    lock_exclusively,
    time_interleaved,
)

from ovs_jax import Segmenter
from ovs_jax.core import device
from ovs_jax.core.programs import ProgramCache
from ovs_jax.data.sample import Sample
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.experiments.timer import measure_seconds
from ovs_jax.inference.pipeline import Pipeline, PreparedImage
from ovs_jax.models.interface import PaddedImage, Weights
from ovs_jax.ops.linear import apply_linear
from ovs_jax.training import trainer
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.examples import Example

_GPU_BATCH_COUNT = 32
_CPU_FILE_COUNTS = {"xdecoder_t": 6, "san_b16": 10, "siglip": 12}
_HOST_SIZES = (480, 640), (1080, 1920), (3000, 4000)


def _load_model(model: str) -> Segmenter:
    return seeded.load_model(model, short_edge=SIZES[model][0])


def _get_batch_size(model: str) -> int:
    return 1 if device.is_cpu() else get_gpu_batch_size(model)


def _create_images(model: str, scale: float = 1, batch_count: int = _GPU_BATCH_COUNT) -> list:
    """Returns one image on a CPU, and on a GPU enough to amortize filling the pipeline."""
    size = tuple(round(side * scale) for side in SIZES[model])
    if device.is_cpu():
        return [seeded.create_image(size)]
    return [seeded.create_image(size, seed) for seed in range(2)] * (
        batch_count * _get_batch_size(model) // 2
    )


def _get_peak_memory() -> float:
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] / 1e9 if stats else get_peak_gigabytes()


def _create_job(
    model: Segmenter, images: Iterable, batch_size: int | None, class_count: int = CLASSES
) -> Callable[[], object]:
    """From images to `labels` on the host, through `segment_many`."""
    options = {"exhaustive": True, "batch_size": batch_size}
    segment = functools.partial(
        model.segment_many, images, seeded.make_class_names(class_count), **options
    )
    return lambda: collections.deque((result.labels for result in segment()), maxlen=0)


def write_files(model: str) -> None:
    """Seeds and converts a model, in a process whose memory is not counted."""
    _load_model(model)


def measure_peak_gflops() -> dict:
    """Returns the GFLOP/s of a large matrix product."""
    first_device = jax.local_devices()[0]
    dtype, n = device.get_fastest_dtype(first_device), 2048 if device.is_cpu() else 8192
    x = jax.random.normal(jax.random.key(0), (n, n), dtype)
    multiply = device.jit(lambda x: apply_linear(x, x, dtype))
    best = min(measure_seconds(lambda: multiply(x).block_until_ready()) for _ in range(30))
    description = {"device": first_device.device_kind, "platform": first_device.platform}
    return description | {"dtype": dtype, "gflops": 2e-9 * n**3 / best}


def time_prediction(model: str) -> dict:
    """From uint8 arrays to results on the host."""
    segmenter, batch_size = _load_model(model), _get_batch_size(model)
    images = _create_images(model)
    jobs = {"semantic": _create_job(segmenter, images, batch_size)}
    if tasks := get_task_sets(model).get("three tasks"):
        vocabulary = Vocabulary.of(seeded.make_class_names(CLASSES), range(CLASSES // 2))
        engine, options = segmenter.engine, {"exhaustive": True, "batch_size": batch_size}
        pipeline = Pipeline(engine, [segmenter.mixture], vocabulary, tasks, **options)
        prepared = [(None, PreparedImage.read(engine.family, x)) for x in images]
        jobs["three tasks"] = lambda: collections.deque(pipeline.run(prepared), maxlen=0)
    return divide_by_images(time_interleaved(jobs), len(images), memory=_get_peak_memory())


def _write_dataset(name: str, count: int, size: tuple[int, ...]) -> Path:
    directory = Path(os.environ["OVS_MODELS"]).parent / f"{name}-{count}"
    return (
        directory if directory.exists() else seeded.write_dataset(directory, count, size, CLASSES)
    )


def time_interfaces(model: str) -> dict:
    """Times the device alone, and each Python interface with its default batch size."""
    segmenter, batch_size = _load_model(model), _get_batch_size(model)
    names = seeded.make_class_names(CLASSES)
    count = _CPU_FILE_COUNTS.get(model, 2) if device.is_cpu() else _GPU_BATCH_COUNT * batch_size
    directory = _write_dataset(model, count, tuple(side * 5 // 4 for side in SIZES[model]))
    predict, params = segmenter.make_predict_fn(names, exhaustive=True)
    predict = device.jit(predict)
    batch = jax.device_put(np.stack(_create_images(model)[:batch_size]))

    def run_on_device() -> None:
        for _ in range(count // batch_size):
            output = predict(params, batch)
        jax.block_until_ready(output)

    jobs = {
        "make_predict_fn, on the device": run_on_device,
        "segment_many, JPEG files": _create_job(segmenter, directory / "images", None),
        "evaluate, JPEG files": lambda: segmenter.evaluate(directory),
    }
    return divide_by_images(time_interleaved(jobs, min_rounds=2), count)


def time_domains(model: str) -> dict:
    """Times batches in which each image has its own λ and merged decoder."""
    base, images = _load_model(model), _create_images(model, batch_count=8)
    models = {"no domain": base}
    models |= {f"{n} domains": seeded.add_domains(base, n, images[:2]) for n in (2, 16)}
    jobs = {name: _create_job(x, images, _get_batch_size(model)) for name, x in models.items()}
    return divide_by_images(time_interleaved(jobs, min_rounds=5), len(images))


def time_inputs(model: str) -> dict:
    """Varies the class count and the image size separately."""
    segmenter, batch_size = _load_model(model), _get_batch_size(model)
    create_images = functools.partial(_create_images, model, batch_count=4)
    images, scale = create_images(), (3e6 / np.prod(SIZES[model])) ** 0.5
    jobs = {
        f"{n} classes": _create_job(segmenter, images, batch_size, n) for n in (CLASSES, 3, 847)
    }
    for name, factor in ("a quarter of the side", 0.25), ("3 megapixels", scale):
        jobs[name] = _create_job(segmenter, create_images(factor), batch_size)
    return divide_by_images(time_interleaved(jobs), len(images))


def time_host(model: str) -> dict:
    """CPU seconds from a JPEG file to `labels`. Each compiled program repeats its first output."""
    segmenter, outputs, run_program = _load_model(model), {}, ProgramCache.__call__
    batch_size = _get_batch_size(model)

    def repeat_output(cache: ProgramCache, settings: tuple, *arguments: object) -> object:
        if (key := cache.get_program(settings, *arguments)) not in outputs:
            outputs[key] = run_program(cache, settings, *arguments)
        return outputs[key]

    jobs, count = {}, max(batch_size, 16)
    for height, width in _HOST_SIZES:
        (path,) = (_write_dataset(f"host-{width}", 1, (height, width)) / "images").iterdir()
        jobs[f"{width} x {height}"] = _create_job(segmenter, [path] * count, batch_size)
    timings = {}
    with mock.patch.object(ProgramCache, "__call__", repeat_output):
        for job in jobs.values():
            job()
        with lock_exclusively():
            for name, job in jobs.items():
                started = time.process_time()
                job()
                timings[name] = {"seconds": (time.process_time() - started) / count}
    return timings


def _time_command(*arguments: object) -> dict:
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "ovs_jax.cli", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"ovs {arguments} failed")
    return {"seconds": time.perf_counter() - started, "memory": get_peak_gigabytes(usage)}


def time_commands(model: str) -> dict:
    """`ovs segment` on one image, from start to exit. A first run has no compiled program yet."""
    directory = _write_dataset(f"{model}-command", 1, SIZES[model])
    options = seeded.get_load_options(model) | {"model": model, "short_edge": SIZES[model][0]}
    options |= {"classes_file": directory / "classes.txt", "out": directory / ".out"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(compiled := directory / ".compiled")
    with lock_exclusively():
        for path in compiled, Path(os.environ["OVS_CACHE"], "programs"):
            shutil.rmtree(path, ignore_errors=True)
        command = "segment", directory / "images", *flags
        return {name: _time_command(*command) for name in ("first run", "later run")}


def time_training() -> dict:
    """One step of FC-CLIP's decoder, by the times at which the trainer reads its samples."""
    base, (side, batch, object_count) = _load_model("fcclip_l"), TRAINING.values()
    engine, family, times = base.engine, base.engine.family, []
    labels = np.tile(np.arange(side) * object_count // side, (side, 1))
    sample = Sample(
        seeded.create_image((side, side)), labels, labels + 1, np.zeros(object_count + 1, bool)
    )
    inputs = PaddedImage.from_image(sample.image), family.targets(sample, CLASSES)

    def read_sample(_: object) -> object:
        times.append(time.perf_counter())
        return inputs

    text = engine.encode_vocabulary(
        Vocabulary.of(seeded.make_class_names(CLASSES)), exhaustive=False
    ).text
    steps = 8 if device.is_cpu() else 60
    recipe = dataclasses.replace(family.recipe(1), steps=steps, batch_size=batch)
    sources = [WeightedDataSource([Example(None, (), (), read_sample)], text, batch)]
    weights = Weights(engine.frozen, base.base.decoder)
    train = functools.partial(trainer.train, engine, sources, weights, recipe, seed=0)
    if not device.is_cpu():  # It compiles beside the other cases.
        train()
    with lock_exclusively():
        times.clear()
        train()
    durations = np.diff(times[::batch])
    return {"": {"seconds": float(durations[-steps // 3 :].mean()), "memory": _get_peak_memory()}}
