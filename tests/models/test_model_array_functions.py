"""The array functions of model layers and Mask2Former training, against references."""

import dataclasses

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch_reference import sample_normal

from ovs_jax.data.augment import augment_scale_jitter
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.models.interface import PaddedImage
from ovs_jax.models.layers import Conv3x3
from ovs_jax.models.mask2former import classifier, criterion
from ovs_jax.models.presets import PRESETS
from ovs_jax.training.closed_form.statistics import resize_labels_to_grid
from ovs_jax.training.optimizer import OptimizerConfig


def test_conv3x3_equals_pytorch():
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.normal(size=s).astype(np.float32) for s in [(5, 6, 2), (4, 3, 3, 2), 4])
    params = {"taps": {"weight": weight.reshape(4, -1), "bias": bias}}
    inputs = map(torch.from_numpy, (x.transpose(2, 0, 1), weight.transpose(0, 3, 1, 2), bias))
    expected = F.conv2d(*inputs, padding=1).permute(1, 2, 0)
    np.testing.assert_allclose(Conv3x3(4).apply({"params": params}, x), expected, atol=1e-5)


@pytest.mark.parametrize(("proposals", "targets"), [(1, 1), (8, 8), (30, 7)])
def test_match_targets_equals_scipy(proposals, targets):
    costs = sample_normal(proposals, proposals, targets)
    np.testing.assert_array_equal(
        jax.jit(criterion.match_targets)(costs), linear_sum_assignment(costs.T)[1]
    )


@pytest.mark.parametrize("count", [0, 1, 5, 12])
def test_match_targets_ignores_padding(count):
    costs = sample_normal(count, 15, 12)
    actual = np.asarray(jax.jit(criterion.match_targets)(costs, np.arange(12) < count))
    np.testing.assert_array_equal(actual[:count], linear_sum_assignment(costs.T[:count])[1])
    assert (actual[count:] >= 15).all()


def test_make_targets_excludes_ignored_pixels_and_crowds():
    labels = np.array([[0, 0, 0, 0, 0, 1, IGNORE, 2]])
    segments = np.array([[1, 1, 1, 2, 2, 3, 0, 0]])
    sample = Sample(None, labels, segments, np.array([False, False, False, True]))
    objects = criterion.make_targets(sample, 4, by_class=False, exact=False)
    assert objects.classes.tolist() == [0, 0, 2, -1]
    assert objects.target_index_map.tolist() == [[0, 0, 0, 1, 1, -2, -2, 2]]
    classes = criterion.make_targets(sample, 4, by_class=True, exact=True)
    assert classes.classes.tolist() == [0, 1, 2, -1]
    assert classes.target_index_map.tolist() == [[0, 0, 0, 0, 0, 1, -1, 2]]


def test_set_criterion_has_zero_gradient_on_ignored_pixels():
    labels = np.zeros((32, 32), int)
    labels[:, 8:], labels[16:] = 1, IGNORE
    targets = criterion.make_targets(Sample(None, labels), 4, by_class=True, exact=False)
    log_probabilities, masks = (
        jax.nn.log_softmax(sample_normal(0, 1, 5, 4)),
        sample_normal(1, 1, 5, 8, 8),
    )

    def compute_loss(masks):
        sampler = criterion.sample_random_points(jax.random.key(0))
        return criterion.SetCriterion(points=512)(
            log_probabilities, masks, targets, 2.0, sampler
        ).sum()

    gradient = np.abs(jax.jit(jax.grad(compute_loss))(masks))
    assert gradient[..., :4, :].max() > 1e-3
    assert gradient[..., 5:, :].max() == 0


@pytest.mark.parametrize("seed", range(8))
def test_scale_jitter_keeps_labels_aligned_with_pixels(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 3, (4, 5)).repeat(20, axis=0).repeat(20, axis=1)
    image = np.uint8(255) * np.eye(3, dtype=np.uint8)[labels]
    jittered = augment_scale_jitter(
        Sample(image, labels, labels + 1), rng, scale=rng.uniform(0.3, 3), side=96
    )
    inside = jittered.labels != IGNORE
    assert jittered.image.shape == (96, 96, 3)
    assert np.mean(jittered.image.argmax(axis=2)[inside] == jittered.labels[inside]) > 0.96
    assert (jittered.image[~inside] == 128).all()
    np.testing.assert_array_equal(jittered.segments, jittered.labels + 1)


def test_resize_labels_to_grid_ignores_padding():
    padded = PaddedImage.from_image(np.zeros((16, 24, 3), np.uint8), 32)
    actual = resize_labels_to_grid(np.array([[0, 1, 2], [3, 4, 5]]), padded, (4, 4))
    assert actual.tolist() == [[0, 1, 2, -1], [3, 4, 5, -1], [-1] * 4, [-1] * 4]


def test_select_competing_negatives_drops_only_synonyms():
    def create_unit_vectors(*degrees):
        return np.c_[np.cos(np.radians(degrees)), np.sin(np.radians(degrees))]

    negatives = create_unit_vectors(0, 20, 90)  # For example cat, dog and bus.
    for angle, expected in (0, [False, True, True]), (-8, [False, True, True]), (200, [True] * 3):
        actual = classifier.select_competing_negatives(create_unit_vectors(angle), negatives)
        assert actual.tolist() == expected


@pytest.mark.parametrize(
    ("name", "rates"),
    [("fcclip_l", [1, 1, 0.1, 0.01]), ("san_b16", [1, 0.5**0.9, 0.1**0.9, 0.02**0.9])],
)
def test_learning_rate_follows_published_schedule(name, rates):
    train_config = dataclasses.replace(PRESETS[name].config.recipe, steps=1000)
    schedule = OptimizerConfig.from_recipe(train_config).compute_learning_rate
    np.testing.assert_allclose(
        [schedule(x) for x in (0, 500, 900, 980)], 1e-4 * np.array(rates), rtol=1e-4
    )
