import collections
import time

import numpy as np
import pytest

from ovs_jax import UserError
from ovs_jax.data.pipeline import create_shuffled_batches, read_in_threads


@pytest.mark.parametrize(("keys", "size", "steps"), [("a", 1, 1), ("aabab", 2, 13), ("ab", 1, 5)])
def test_sliced_batch_order_resumes(keys, size, steps):
    order = create_shuffled_batches(keys, size, steps, seed=0)
    whole = list(read_in_threads(str, order, ahead=3))
    assert len(whole) == steps
    for start in (0, 1, steps):
        assert list(read_in_threads(str, order[start:], ahead=3)) == whole[start:]


def test_read_in_threads_bounds_prefetch_and_raises_in_order():
    requested = []

    def read(index):
        requested.append(index)
        if index == 5:
            raise UserError("the fifth")

    items = read_in_threads(read, range(10**9), ahead=3)
    assert [next(items) for _ in range(5)] == [None] * 5
    time.sleep(0.05)
    assert max(requested) <= 8
    with pytest.raises(UserError) as caught:
        next(items)
    assert str(caught.value) == "the fifth"


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_batches_share_key_and_sample_uniformly(seed):
    keys = np.random.default_rng(seed).choice(3, 40, p=[0.7, 0.25, 0.05]).tolist()
    order = create_shuffled_batches(keys, 4, 100, seed)
    steps, batches = zip(*read_in_threads(tuple, order, ahead=2), strict=True)
    assert steps == tuple(range(100))
    assert all(len(batch) == 4 and len({keys[i] for i in batch}) == 1 for batch in batches)
    draws = collections.Counter(i for batch in batches for i in batch)
    assert (len(draws), {*draws.values()} <= {8, 9, 10, 11, 12}) == (40, True)
    assert create_shuffled_batches(keys, 4, 100, seed)[77][1] == batches[77]
    assert create_shuffled_batches(keys, 4, 100, seed + 1)[77][1] != batches[77]
