import numpy as np
import pytest

from ovs_jax.ops.segments import Segment


@pytest.mark.parametrize("seed", range(20))
def test_from_window_preserves_mask_area_and_box(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 30, 2)) < rng.choice([0, 0.01, 0.5])
    segment = Segment.from_window(0, "", 1, mask, (3, 5), (40, 40))
    full_mask = np.zeros((40, 40), bool)
    full_mask[3 : 3 + mask.shape[0], 5 : 5 + mask.shape[1]] = mask
    np.testing.assert_array_equal(segment.mask, full_mask)
    ys, xs = np.nonzero(full_mask)
    box = (xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1) if len(xs) else (0, 0, 0, 0)
    assert (segment.area, segment.box) == (len(xs), box)
