"""Wall-clock timing. It imports no JAX, so that the PyTorch benchmarks can use it."""

import statistics
import time
from collections.abc import Callable


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    """Returns the median duration of `repeat_count` calls, after one warm-up call."""
    function()
    return statistics.median(measure_seconds(function) for _ in range(repeat_count))
