import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist
from torch_reference import apply_channels_last, sample_normal

from ovs_jax.core import device
from ovs_jax.ops.sampling import deformable_attention, sample_bilinear, sample_farthest_points


def test_sample_bilinear_equals_pytorch_inside_and_outside_map():
    x, points = sample_normal(0, 5, 7, 3), 0.5 + 0.5 * sample_normal(1, 200, 2)
    grid = torch.from_numpy(2 * points - 1)[None, None]
    expected = apply_channels_last(F.grid_sample, x, grid, align_corners=False)[0]
    np.testing.assert_allclose(jax.jit(sample_bilinear)(x, points), expected, atol=1e-5)


def test_sample_farthest_points_equals_reference_loop(platform):
    points, priorities, expected = 0.3 * sample_normal(0, 200, 3), np.abs(sample_normal(1, 200)), []
    for _ in range(20):
        distances = cdist(points, points[expected], "sqeuclidean").min(axis=1, initial=1)
        expected.append(np.argmax(distances * priorities))
    actual = sample_farthest_points(jnp.asarray(points), priorities, 20)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.gpu
def test_deformable_attention_and_gradient_equal_pytorch(platform):
    values = [sample_normal(i, *grid, 2, 3) for i, grid in enumerate([(1, 2), (5, 4)])]
    points, weights = 0.5 + 0.6 * sample_normal(2, 30, 2, 2, 4, 2), sample_normal(3, 30, 2, 2, 4)
    grid = torch.tensor(points, requires_grad=True)
    expected = sum(
        F.grid_sample(
            torch.from_numpy(x).permute(2, 3, 0, 1),
            2 * grid[:, :, i].transpose(0, 1) - 1,
            align_corners=False,
        )
        .mul(torch.from_numpy(weights[:, :, i]).transpose(0, 1)[:, None])
        .sum(-1)
        .permute(2, 0, 1)
        for i, x in enumerate(values)
    )
    expected.sum().backward()
    actual, backward = jax.vjp(lambda x: deformable_attention(values, x, weights), points)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(backward(np.ones_like(actual))[0], grid.grad, atol=1e-4)


@pytest.mark.gpu
def test_packed_deformable_attention_and_gradient_equal_float32_under_vmap():
    values = [
        sample_normal(i, 3, *grid, 2, 6).astype(jnp.bfloat16)
        for i, grid in enumerate([(1, 2), (5, 4)])
    ]
    points, weights = (
        0.5 + 0.6 * sample_normal(2, 3, 30, 2, 2, 4, 2),
        sample_normal(3, 3, 30, 2, 2, 4),
    )

    @functools.partial(jax.jit, static_argnums=1)
    def attend_with_gradient(points, dtype):
        def attend(points):
            tables = [x.astype(dtype) for x in values]
            return jax.vmap(deformable_attention)(tables, points, weights).astype(jnp.float32)

        return attend(points), jax.grad(lambda x: attend(x).sum())(points)

    with device.target("cuda"):
        packed, unpacked = (attend_with_gradient(points, x) for x in (jnp.bfloat16, jnp.float32))
    for actual, expected in zip(packed, unpacked, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2**-8, atol=1e-4)
