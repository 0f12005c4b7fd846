"""Collective operations and termination of a multi-process run.

All processes make the same collective calls in the same order. Each handles its shard of the images
on its local devices, and they synchronize only in `all_gather` and in training steps, so uneven
shards and different padded shapes cannot cause a deadlock.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.experimental import multihost_utils

from ovs_jax.core.errors import UserError

type Serializable = Any
"""Numbers, strings, None and arrays, in lists and in dicts with string keys."""

TIMEOUT_SECONDS = 60
"""The run fails if a process sends no heartbeat, or does not shut down, within this time."""


def is_primary_host() -> bool:
    return jax.process_index() == 0


def is_multi_process() -> bool:
    return jax.process_count() > 1


def get_local_shard[T](items: Sequence[T]) -> Sequence[T]:
    return items[jax.process_index() :: jax.process_count()]


def all_gather(value: Serializable) -> list[Serializable]:
    """Returns the `value` of every process, ordered by process index. It is a barrier."""
    if not is_multi_process():
        return [value]
    data = np.frombuffer(serialization.msgpack_serialize(value), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    padded_size = 1 << max(int(sizes.max()).bit_length(), 12)  # Each size compiles once.
    rows = multihost_utils.process_allgather(np.pad(data, (0, padded_size - len(data))))
    return [
        serialization.msgpack_restore(row[:size].tobytes())
        for row, size in zip(rows, sizes, strict=True)
    ]


def all_gather_shards(results: Iterable[Serializable]) -> list[Serializable]:
    """Gathers one result per item of each `get_local_shard`, in the items' original order."""
    shards = all_gather(list(results))
    return [shards[i % len(shards)][i // len(shards)] for i in range(sum(map(len, shards)))]


def run_on_primary_host(job: Callable[[], Serializable]) -> Serializable:
    """Runs `job` in process 0, and broadcasts its result, `UserError` or `OSError`."""
    if not is_multi_process():
        return job()
    try:
        outcome = {"value": job() if is_primary_host() else None}
    except (UserError, OSError) as error:
        outcome = {"error": str(error)}
    if "error" in (outcome := all_gather(outcome)[0]):
        raise UserError(outcome["error"])
    return outcome["value"]


class Terminated(SystemExit):
    """Raised once a job has saved its state after SIGTERM. The exit status is that of SIGTERM."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def defer_sigterm(enabled: bool) -> Iterator[threading.Event]:
    """Makes SIGTERM set the yielded event, so that the job can save, then raise `Terminated`."""
    event = threading.Event()
    if not enabled or threading.current_thread() is not threading.main_thread():
        yield event
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: event.set())
    try:
        yield event
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
    if event.is_set():
        raise Terminated
