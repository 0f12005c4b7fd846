import numpy as np
import pytest

from ovs_jax.ops.tiling import Tiling


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_image_and_overlap(seed):
    rng = np.random.default_rng(seed)
    size, side = tuple(rng.integers(1, 900, 2)), rng.integers(64, 300)
    tiling = Tiling.create(size, side)
    for spans, length in zip((tiling.rows, tiling.cols), size, strict=True):
        starts, stops = np.array([(x.start, x.stop) for x in spans]).T
        assert (starts[0], stops[-1], {*stops - starts}) == (0, length, {min(side, length)})
        assert np.all(stops[:-1] - starts[1:] >= side // 4 - 1)
