"""Lazy streams: prefetching in threads, and batches of one shape."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

_MAX_PENDING_BATCHES = 6
_MAX_MEASURED_BATCHES, _MAX_PENDING_BYTES = 32, 2**31
"""The limits on pending items if `get_byte_count` is given."""


class Batch[T](NamedTuple):
    """Items of a stream, with their indices in it."""

    indices: list[int]
    items: Sequence[T]


def map_ahead[T, R](
    function: Callable[[T], R], items: Iterable[T], *, ahead: int, threads: int = 2
) -> Iterator[R]:
    """Maps in `threads` threads, in order, prefetching at most `ahead` items.

    An error in `function` or in `items` is raised after all earlier results. `Executor.map` raises
    an error in `items` before the pending results, and has no `buffersize` in Python 3.12.
    """
    pending: collections.deque[Future[R]] = collections.deque()
    pool, iterator = ThreadPoolExecutor(threads), iter(items)
    try:
        while True:
            try:
                pending.append(pool.submit(function, next(iterator)))
            except StopIteration:
                break
            except Exception as error:
                pending.append(Future())
                pending[-1].set_exception(error)
                break
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def group_batches[T](
    items: Iterable[T],
    *,
    key: Callable[[T], Hashable],
    batch_size: int,
    get_byte_count: Callable[[T], int] | None = None,
) -> Iterator[Batch[T]]:
    """Yields batches of items that share a `key`.

    A partial batch is yielded once the items after its first exceed a count or byte limit, which
    bounds memory. An error in `items` is raised after the batches of all earlier items.
    """
    max_count = batch_size * (_MAX_MEASURED_BATCHES if get_byte_count else _MAX_PENDING_BATCHES)
    pending: dict[Hashable, tuple[int, dict[int, T]]] = {}  # Ordered by oldest item.
    byte_count, failure = 0, None

    def pop_batch(group: Hashable) -> Batch[T]:
        _, group_items = pending.pop(group)
        return Batch(list(group_items), list(group_items.values()))

    try:
        for index, item in enumerate(items):
            _, group_items = pending.setdefault(key(item), (byte_count, {}))
            group_items[index] = item
            byte_count += get_byte_count(item) if get_byte_count else 0
            if len(group_items) == batch_size:
                yield pop_batch(key(item))
            for group, (start, oldest_items) in list(pending.items())[:1]:
                if (
                    index - min(oldest_items) >= max_count
                    or byte_count - start > _MAX_PENDING_BYTES
                ):
                    yield pop_batch(group)
    except Exception as error:
        failure = error
    yield from map(pop_batch, list(pending))
    if failure:
        raise failure


def restore_order[R](batches: Iterable[Batch[R]]) -> Iterator[R]:
    """Yields the batches' items by index, each as soon as all earlier ones have arrived."""
    buffered: dict[int, R] = {}
    index = 0
    for batch in batches:
        buffered.update(zip(*batch, strict=True))
        while index in buffered:
            yield buffered.pop(index)
            index += 1


def map_batches[T, R](
    function: Callable[[list[T]], Sequence[R]],
    items: Iterable[T],
    *,
    key: Callable[[T], Hashable],
    batch_size: int,
) -> Iterator[R]:
    """Applies `function` to each batch of `group_batches`, and yields results in input order."""
    batches = group_batches(items, key=key, batch_size=batch_size)
    return restore_order(Batch(x.indices, function(list(x.items))) for x in batches)
