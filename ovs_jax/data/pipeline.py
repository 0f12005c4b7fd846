"""The input pipeline, on grain. Every pass over a dataset goes through `read_in_threads`.

A read order is a lazy sequence, so resuming a run and sharding over processes are both slices.
"""

import collections
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

_MAX_THREAD_COUNT = 16


def read_in_threads[T, R](read: Callable[[T], R], items: Sequence[T], *, ahead: int) -> Iterator[R]:
    """Yields `read` of each of `items`, in order, prefetching at most `ahead` results in threads.

    Only the items being read are accessed. An error is raised after all earlier results.
    """
    import grain

    if not len(items):
        return
    indices = grain.MapDataset.range(len(items))
    thread_count = min(os.cpu_count() or 1, _MAX_THREAD_COUNT, ahead)
    # In a tuple, since grain drops None.
    wrapped = indices.map(lambda i: (read(items[i]),))
    results = iter(wrapped.to_iter_dataset(grain.ReadOptions(thread_count, ahead)))
    try:
        for (result,) in results:
            yield result
    finally:
        results.close()


def create_shuffled_batches(
    keys: Sequence[Hashable], batch_size: int, step_count: int, seed: int
) -> Sequence[tuple[int, list[int]]]:
    """Returns, for each training step, its number and a batch of indices with equal `keys`.

    The indices of each key are reshuffled after each epoch.
    """
    import grain

    groups = collections.defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    shuffled = (grain.MapDataset.source(group).shuffle(seed).repeat() for group in groups.values())
    length = step_count * batch_size
    batches: list[Any] = [x[:length].batch(batch_size, batch_fn=list) for x in shuffled]
    mixed = grain.MapDataset.mix(batches, [len(group) for group in groups.values()])
    return grain.MapDataset.range(step_count).map(lambda step: (step, mixed[step]))
