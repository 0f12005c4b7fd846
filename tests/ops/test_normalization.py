import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_reference import apply_channels_last, sample_normal

from ovs_jax.ops.normalization import normalize_channels


@pytest.mark.parametrize("groups", [None, 4])
def test_normalize_channels_equals_pytorch(groups, platform):
    x, scale, bias = 3 + sample_normal(0, 5, 7, 16), sample_normal(1, 16), sample_normal(2, 16)
    affine = torch.from_numpy(scale), torch.from_numpy(bias)
    expected = F.layer_norm(torch.from_numpy(x), (16,), *affine)
    if groups:
        expected = apply_channels_last(F.group_norm, x, groups, *affine)
    np.testing.assert_allclose(
        normalize_channels(x, scale, bias, 1e-5, groups), expected, atol=1e-4
    )
