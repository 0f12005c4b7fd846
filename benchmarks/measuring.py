"""The workloads and the timing procedure that the JAX and PyTorch benchmarks share."""

import contextlib
import fcntl
import functools
import os
import resource
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from ovs_jax.experiments.timer import measure_seconds

SIZES = {
    "fcclip_l": (800, 1216),
    "xdecoder_t": (512, 704),
    "xdecoder_l": (512, 704),
    "san_b16": (640, 640),
    "san_l14": (640, 640),
    "siglip": (384, 512),
}
GPU_BATCH_SIZES = {"fcclip_l": 8, "xdecoder_t": 16, "xdecoder_l": 16, "san_l14": 16}
CLASSES = 150
TRAINING = {"side": 512, "batch": 2, "objects": 8}

_MIN_SECONDS, _MAX_SECONDS = 2.0, 60.0
"""The limits of the total duration of the warm calls in one measurement."""


def get_gpu_batch_size(model: str) -> int:
    return GPU_BATCH_SIZES.get(model, 32)


def get_task_sets(model: str) -> dict[str, list[str]]:
    all_tasks = {"three tasks": ["semantic", "panoptic", "instance"]}
    return {"semantic": ["semantic"]} | ({} if model.startswith(("san", "siglip")) else all_tasks)


@functools.cache
def _open_lock() -> TextIO:
    return (Path(os.environ["OVS_MODELS"]).parent / "timing.lock").open("w")


def start_warm_up() -> None:
    """Cases may compile concurrently. None is timed until all of them have finished."""
    fcntl.flock(_open_lock(), fcntl.LOCK_SH)


@contextlib.contextmanager
def lock_exclusively() -> Iterator[None]:
    """Waits until no other case is warming up or being timed."""
    fcntl.flock(_open_lock(), fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(_open_lock(), fcntl.LOCK_UN)


def time_interleaved(
    jobs: dict[str, Callable[[], object]], min_rounds: int = 3
) -> dict[str, dict[str, float]]:
    """Alternates `jobs`, and returns each one's `first` duration and later median `seconds`."""
    first_seconds = {name: measure_seconds(job) for name, job in jobs.items()}
    rounds: list[list[float]] = []
    with lock_exclusively():
        while (elapsed := sum(map(sum, rounds))) < _MIN_SECONDS or (
            len(rounds) < min_rounds and elapsed < _MAX_SECONDS
        ):
            rounds.append([measure_seconds(job) for job in jobs.values()])
    medians = map(statistics.median, zip(*rounds, strict=True))
    return {
        name: {"first": first_seconds[name], "seconds": x}
        for name, x in zip(jobs, medians, strict=True)
    }


def divide_by_images(timings: dict[str, dict], image_count: int, **extra: float) -> dict[str, dict]:
    return {k: x | {"seconds": x["seconds"] / image_count} | extra for k, x in timings.items()}


def get_peak_gigabytes(usage: resource.struct_rusage | None = None) -> float:
    """Returns the peak of a process's resident memory."""
    peak = (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9
