import jax
import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image
from torch_reference import apply_channels_last, create_smooth_maps, interpolate, sample_normal

from ovs_jax.ops.resize import (
    compute_resize_matrix,
    compute_resize_weights,
    from_patches,
    max_pool,
    resize,
    resize_image,
    to_patches,
)


@pytest.mark.parametrize("size", [(1, 1), (7, 5), (24, 40), (97, 33)])
@pytest.mark.parametrize("kernel", ["linear", "cubic"])
def test_resize_equals_pytorch(size, kernel, platform):
    maps = create_smooth_maps(3, 0)
    actual = jax.jit(resize, static_argnums=(1, 2))(
        maps.transpose(1, 2, 0), size, kernel
    ).transpose(2, 0, 1)
    np.testing.assert_allclose(actual, interpolate(maps, size, "bi" + kernel), atol=2e-5)


def test_area_resize_averages_covered_cells():
    row = np.array([3, 6, 12], np.float32).reshape(1, 3, 1)
    np.testing.assert_allclose(resize(row, (1, 2), "area").ravel(), [4, 10], rtol=1e-6)


@pytest.mark.parametrize("kernel", ["linear", "smooth"])
def test_compute_resize_weights_equals_static_matrix(kernel):
    traced = jax.jit(compute_resize_weights, static_argnums=4)
    for target in (1, 7, 24, 25, *np.random.default_rng(0).integers(1, 3000, 8).tolist()):
        start = target // 3
        expected = np.pad(compute_resize_matrix(24, target, kernel)[start:], [(0, 16), (0, 4)])[:16]
        actual = traced(start + np.arange(16), target, np.arange(28), 24, kernel)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("size", [(20, 90), (64, 48), (131, 77)])
@pytest.mark.parametrize("resampling", [Image.Resampling.BILINEAR, Image.Resampling.BICUBIC])
def test_resize_image_equals_pillow(size, resampling):
    image = np.random.default_rng(0).integers(0, 256, (64, 90, 3), np.uint8)
    expected = np.asarray(Image.fromarray(image).resize(size[::-1], resampling), int)
    actual = jax.jit(resize_image, static_argnums=(1, 2))(image, size, resampling)
    errors = np.abs(np.asarray(actual) - expected)
    assert errors.max() <= 1
    assert errors.mean() < 0.02


@pytest.mark.parametrize("size", [(1, 1), (4, 5), (7, 9), (10, 13)])
def test_max_pool_equals_pytorch(size):
    x = sample_normal(0, 7, 9, 2)
    np.testing.assert_array_equal(
        max_pool(x, size), apply_channels_last(F.adaptive_max_pool2d, x, size)
    )


def test_from_patches_inverts_to_patches():
    x = np.arange(48).reshape(4, 6, 2)
    np.testing.assert_array_equal(to_patches(x, 2)[1, 2], x[2:4, 4:6].ravel())
    np.testing.assert_array_equal(from_patches(to_patches(x, 2), 2), x)
