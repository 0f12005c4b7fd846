import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_reference import apply_channels_last, sample_normal

from ovs_jax.core import device
from ovs_jax.ops.convolution import convolve, convolve_depthwise
from ovs_jax.ops.cpu import chunking


@pytest.mark.gpu
@pytest.mark.parametrize(("target", "is_banded"), [("cpu", False), ("cpu", True), ("cuda", False)])
def test_convolve_equals_pytorch(target, is_banded, monkeypatch):
    if is_banded:
        monkeypatch.setattr(chunking, "_CACHE_CAPACITY", 500)
    x = sample_normal(0, 13, 18 + is_banded, 5)  # A different width bypasses the trace cache.
    for size, stride, padding in (1, 1, 0), (4, 4, 0), (3, 1, 1), (3, 2, 1), (7, 4, 2):
        weight = sample_normal(1, 3, 5, size, size)
        expected = apply_channels_last(F.conv2d, x, torch.from_numpy(weight), None, stride, padding)
        with device.target(target):
            actual = convolve(x, weight, stride, padding, "float32")
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("size", [(32, 32), (33, 38), (1, 1027)])
def test_winograd_convolution_and_gradients_equal_pytorch(size):
    inputs, cotangent = (
        (sample_normal(0, *size, 64), sample_normal(1, 65, 64, 3, 3) / 24),
        sample_normal(2, *size, 65),
    )
    x, weight = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs)
    expected = F.conv2d(x.permute(2, 0, 1), weight, padding=1).permute(1, 2, 0)
    expected.backward(torch.tensor(cotangent))
    y, backward = jax.vjp(lambda x, weight: convolve(x, weight, 1, 1, "float32"), *inputs)
    for actual, reference in zip(
        (y, *backward(cotangent)), (expected, x.grad, weight.grad), strict=True
    ):
        np.testing.assert_allclose(
            actual, reference.detach(), atol=1e-5 * reference.abs().max().item()
        )


@pytest.mark.gpu
def test_convolve_depthwise_equals_pytorch(platform):
    for shape in (1, 1, 4), (2, 9, 5), (12, 7, 48):
        x, weight = sample_normal(0, *shape), sample_normal(1, shape[2], 1, 5, 5)
        expected = apply_channels_last(
            F.conv2d, x, torch.from_numpy(weight), padding=2, groups=shape[2]
        )
        np.testing.assert_allclose(convolve_depthwise(x, weight), expected, atol=1e-5)
