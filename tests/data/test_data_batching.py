import itertools

import numpy as np
import pytest

from ovs_jax.data.batching import map_ahead, map_batches


@pytest.mark.parametrize("seed", range(5))
def test_map_batches_groups_by_key_in_order_with_bounded_buffer(seed):
    keys = np.random.default_rng(seed).choice(3, 200, p=[0.8, 0.19, 0.01])
    read = []

    def source():
        for index in range(len(keys)):
            read.append(index)
            yield index

    def run(batch):
        assert len(set(keys[batch])) == 1
        assert len(batch) <= 4
        return batch

    for position, index in enumerate(
        map_batches(run, source(), key=keys.__getitem__, batch_size=4)
    ):
        assert index == position >= len(read) - 25
    assert position == 199


def test_streams_are_lazy_and_raise_after_earlier_results():
    stream = map_ahead(lambda n: 12 // (3 - n), itertools.count(), ahead=2)
    stream = map_ahead(str, map_batches(list, stream, key=bool, batch_size=8), ahead=2)
    assert list(itertools.islice(stream, 3)) == ["4", "6", "12"]
    with pytest.raises(ZeroDivisionError):
        next(stream)
