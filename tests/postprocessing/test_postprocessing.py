"""Selection and rendering in each platform's layout, against PyTorch and constructed inputs."""

import pickle
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from postprocessing_support import create_config, postprocess, select_candidates
from sklearn.metrics import confusion_matrix
from torch_reference import create_smooth_maps, interpolate

from ovs_jax.core import device
from ovs_jax.ops import TASKS
from ovs_jax.postprocessing.interface import Prediction
from ovs_jax.postprocessing.mask2former import MaskPostprocessor
from ovs_jax.postprocessing.rendering import count_batch, render_batch
from ovs_jax.postprocessing.voting import VotingPostprocessor

pytestmark = pytest.mark.gpu

SIZES = [(1, 1), (7, 5), (24, 40), (61, 83), (97, 161), (30, 700), (900, 1030)]
STRIPES_SHAPE = 6, 3, 12  # Tests with this shape and two classes share compiled programs.


def create_prediction(seed, class_count=40, frame=None):
    rng, ids = np.random.default_rng(seed), create_smooth_maps(30, seed).argmax(axis=0)
    logits = np.where(ids == np.arange(30)[:, None, None], 6, -6) + create_smooth_maps(30, seed + 1)
    probabilities = rng.dirichlet([0.1] * (class_count + 1), 30)
    assignments = torch.from_numpy(logits / 3).softmax(0).numpy()
    arrays = logits, probabilities, assignments, rng.random(30)
    return Prediction(*(x.astype(np.float32) for x in arrays), frame)


def create_names(count):
    return list(map(str, range(count)))


@pytest.mark.parametrize("task", TASKS)
def test_mask_postprocessor_equals_pytorch_baseline(task, platform):
    compute_results = runpy.run_path(str(ROOT / "benchmarks" / "baselines.py"))["results"]
    (logits, probabilities, *_), size = create_prediction(0), (200, 290)
    inputs = map(torch.from_numpy, (logits, probabilities))
    expected = compute_results(*inputs, size, [task], "bilinear")[task]
    prediction = Prediction(logits, np.pad(probabilities[:, :-1], [(0, 0), (0, 1)]))
    config = create_config(task, create_names(40), range(20), True)
    result = postprocess(prediction, config, MaskPostprocessor(min_score=0, exact=True), size)
    assert len(result.segments) > 5
    if task == "instance":
        scores, order = expected[1].sort(descending=True)
        np.testing.assert_allclose([x.score for x in result.segments], scores, atol=1e-4)
        assert np.mean([x.mask for x in result.segments] != expected[0][order].numpy()) < 1e-5
    elif task == "panoptic":
        areas = np.unique(expected[expected > 0], return_counts=True)[1]
        np.testing.assert_allclose(sorted(x.area for x in result.segments), sorted(areas), atol=2)
    else:
        assert np.mean(result.labels == expected.numpy()) > 0.9999
        masks = torch.from_numpy(interpolate(logits, size)).sigmoid().numpy()
        scores = np.tensordot(probabilities[:, :-1].T, masks, 1)
        confidence = scores.max(axis=0) / scores.sum(axis=0)
        for segment in result.segments:
            assert segment.score == pytest.approx(confidence[segment.mask].mean(), abs=1e-4)


@pytest.mark.parametrize("kernel", ["linear", "smooth"])
def test_padded_image_equals_two_resizes(kernel, platform):
    maps = create_smooth_maps(1, 0) + np.random.default_rng(1).standard_normal((1, 24, 40), "f") - 1
    options = {"mode": "bicubic", "antialias": True} if kernel == "smooth" else {"mode": "bilinear"}
    padded = F.interpolate(torch.from_numpy(maps)[None], (96, 160), **options)
    prediction = Prediction(maps, np.float32([[1, 0]]), frame=np.array([[96, 160], [70, 141]]))
    config, postprocessor = (
        create_config("instance", "a", {0}, True),
        MaskPostprocessor(kernel, exact=True),
    )
    for size in SIZES:
        expected = F.interpolate(padded[..., :70, :141], size, **options)[0, 0].numpy()
        (actual,) = postprocess(prediction, config, postprocessor, size).segments
        assert np.abs(expected[actual.mask != (expected > 0)]).max(initial=0) < 1e-4
        total = np.sum(1 / (1 + np.exp(-expected[actual.mask])), dtype=float)
        assert actual.score * actual.area == pytest.approx(total, rel=1e-4)


def test_voting_semantic_batch_of_mixed_sizes_equals_pytorch(platform):
    exhaustive = platform == "cpu"
    sizes = SIZES if platform == "cpu" else SIZES[1:-1]  # The last size takes several calls.
    predictions = [create_prediction(seed) for seed in range(len(sizes))]
    config = create_config("semantic", create_names(40), (), exhaustive)
    candidates, layout, mesh = select_candidates(predictions, config, VotingPostprocessor())
    results = render_batch(candidates, sizes, layout, mesh, config.names)
    for prediction, size, result in zip(predictions, sizes, results, strict=True):
        probabilities = prediction.probabilities[:, : 41 - exhaustive]
        scores = interpolate(np.tensordot(probabilities.T, prediction.assignment_weights, 1), size)
        label_scores = np.take_along_axis(scores, result.labels[None], axis=0)[0]
        np.testing.assert_allclose(label_scores, scores.max(axis=0), atol=1e-5)
        assert not exhaustive or result.labels.min() >= 0

    rng = np.random.default_rng(0)
    truths = [rng.integers(-1, 41, size).astype(np.int16) for size in sizes]
    counts = count_batch(candidates, truths, layout, mesh, 40)
    for truth, result, actual in zip(truths[1:], results[1:], counts[1:], strict=True):
        matrix = confusion_matrix(truth.ravel(), result.labels.ravel(), labels=range(-1, 41))[1:]
        expected = matrix.diagonal(1)[:40], matrix.sum(axis=0)[1:41], matrix.sum(axis=1)[:40]
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("class_count", [100, 300, 500])
def test_voting_semantic_with_padded_vocabulary_equals_pytorch(class_count):
    prediction, size = create_prediction(0, class_count), (61, 83)
    scores = np.tensordot(prediction.probabilities.T, prediction.assignment_weights, 1)[:-1]
    padded = np.insert(prediction.probabilities, [class_count] * (511 - class_count), 0, axis=1)
    config = create_config("semantic", create_names(class_count), (), True)
    result = postprocess(
        prediction._replace(probabilities=padded), config, VotingPostprocessor(), size
    )
    assert np.mean(result.labels == interpolate(scores, size).argmax(axis=0)) > 0.999
    for segment in result.segments:
        argmax_scores = scores[segment.label][scores.argmax(axis=0) == segment.label]
        assert segment.score == pytest.approx(
            argmax_scores.sum() / max(len(argmax_scores), 1), abs=1e-5
        )


def test_exhaustive_labels_pixels_far_outside_every_mask(platform):
    probabilities = np.zeros((2, 62), np.float32)
    probabilities[:, 1] = 0.9
    prediction = Prediction(np.full((2, 4, 4), -100, np.float32), probabilities)
    config = create_config("semantic", create_names(61), (), True)
    assert (postprocess(prediction, config, MaskPostprocessor(), (20, 20)).labels == 1).all()


def test_pruning_keeps_class_that_is_argmax_only_between_cells(platform):
    assignments = np.float32(np.eye(4).reshape(4, 2, 2))
    probabilities = np.zeros((4, 41), np.float32)
    probabilities[range(4), range(4)], probabilities[:, 39] = 0.76, 0.24
    config = create_config("semantic", create_names(40), (), True)
    prediction = Prediction(assignments, probabilities, assignments)
    labels = postprocess(prediction, config, VotingPostprocessor(), (9, 9)).labels
    assert (labels[0, 0], labels[4, 4], labels[8, 8]) == (0, 39, 3)


def test_pruning_keeps_class_that_is_argmax_only_in_sum_of_proposals(platform):
    probabilities = np.zeros((60, 62), np.float32)
    probabilities[range(60), range(60)], probabilities[:, 60] = 0.982, 0.018
    prediction = Prediction(np.full((60, 4, 4), 5, np.float32), probabilities)
    config = create_config("semantic", create_names(61), (), True)
    assert (postprocess(prediction, config, MaskPostprocessor(), (20, 20)).labels == 60).all()


@pytest.mark.parametrize(
    "postprocessor",
    [
        MaskPostprocessor("smooth", min_score=0, min_overlap=0.3),
        VotingPostprocessor(min_score=0.05),
    ],
)
@pytest.mark.parametrize("task", TASKS[1:])
def test_results_do_not_depend_on_platform(task, postprocessor):
    prediction = create_prediction(0, frame=np.array([[96, 160], [70, 141]]))
    config, results = create_config(task, create_names(40), range(25), True), []
    for platform in "cpu", "cuda":
        with device.target(platform):
            result = postprocess(prediction, config, postprocessor, (203, 301))
        results.append(pickle.loads(pickle.dumps(result)))
    expected, actual = results
    assert (actual.labels.dtype, len(expected.segments) > 3) == (np.int32, True)
    assert np.mean(actual.labels == expected.labels) > 0.9999
    for a, b in zip(actual.segments, expected.segments, strict=True):
        assert (a.label, a.score) == (b.label, pytest.approx(b.score, abs=1e-4))
        assert np.sum(a.mask != b.mask) <= 3


def test_duplicates_are_suppressed_greedily():
    """The first mask suppresses the second, which therefore cannot suppress the third."""
    starts = np.array([0, 3, 6])[:, None, None]
    logits = np.where((np.arange(20) >= starts) & (np.arange(20) < starts + 10), 9.0, -9)
    probabilities = np.float32([[0.9, 0, 0.1], [0.9, 0, 0.1], [0, 0.9, 0.1]])
    prediction = Prediction(logits, probabilities, None, np.array([0.9, 0.8, 0.7]))
    config = create_config("instance", "ab", {0, 1}, False)
    result = postprocess(prediction, config, VotingPostprocessor(), (1, 20))
    assert [(x.name, x.box) for x in result.segments] == [
        ("a", (0, 0, 10, 1)),
        ("b", (6, 0, 10, 1)),
    ]


def segment_stripes(task, *, exhaustive=False, things=(0,)):
    """Segments vertical stripes: a duplicated cat, another cat, grass in two parts, background."""
    spans = [(0, 4), (0, 4), (4, 6), (6, 8), (10, 12), (8, 10)]
    inside = np.zeros(STRIPES_SHAPE, bool)
    for mask, (start, stop) in zip(inside, spans, strict=True):
        mask[:, start:stop] = True
    cat, grass, background = (0.9, 0.05, 0.05), (0.1, 0.8, 0.1), (0.1, 0.2, 0.7)
    probabilities = np.array([cat, cat, (0.6, 0.1, 0.3), grass, grass, background], np.float32)
    assignments = (inside / inside.sum(axis=0)).astype(np.float32)
    prediction = Prediction(
        20 * inside.astype(np.float32) - 10, probabilities, assignments, np.ones(6)
    )
    config = create_config(task, ["cat", "grass"], things, exhaustive)
    result = postprocess(prediction, config, VotingPostprocessor(), (3, 12))
    labels, segments = result.labels, result.segments
    for segment in segments:
        assert segment.mask.sum() == segment.area
    return labels[0].tolist(), [(s.name, round(s.score, 3), s.area, s.box) for s in segments]


def test_semantic_result_has_one_segment_per_class():
    labels, segments = segment_stripes("semantic")
    assert labels == [0] * 6 + [1, 1, -1, -1, 1, 1]
    assert segments == [("cat", 0.8, 18, (0, 0, 6, 3)), ("grass", 0.8, 12, (6, 0, 6, 3))]
    assert segment_stripes("semantic", exhaustive=True)[0] == [0] * 6 + [1] * 6


def test_panoptic_result_separates_things_and_merges_stuff():
    labels, segments = segment_stripes("panoptic")
    assert labels == [0] * 6 + [1, 1, -1, -1, 1, 1]
    cats = [("cat", 0.9, 12, (0, 0, 4, 3)), ("cat", 0.6, 6, (4, 0, 2, 3))]
    assert segments == [*cats, ("grass", 0.8, 12, (6, 0, 6, 3))]
    assert len(segment_stripes("panoptic", things=(0, 1))[1]) == 4


def test_instance_result_contains_only_things():
    labels, segments = segment_stripes("instance")
    assert labels == [0] * 6 + [-1] * 6
    assert segments == [("cat", 0.9, 12, (0, 0, 4, 3)), ("cat", 0.6, 6, (4, 0, 2, 3))]
    scores = [segment[1] for segment in segment_stripes("instance", exhaustive=True)[1]]
    assert scores == [0.9, 0.6, 0.1, 0.1, 0.1]


@pytest.mark.parametrize("task", ["panoptic", "instance"])
def test_fragment_of_object_is_suppressed(task):
    logits, probabilities = np.full(STRIPES_SHAPE, -9.0), np.tile([0, 0, 1.0], (6, 1))
    logits[0, :, :8] = logits[1, :2, :3] = 9
    probabilities[:2] = 0.9, 0, 0.1
    prediction = Prediction(logits, probabilities, logits, np.array([0.9, 0.6, 0, 0, 0, 0]))
    config = create_config(task, "ab", [0], False)
    result = postprocess(prediction, config, VotingPostprocessor(), (3, 12))
    assert [segment.area for segment in result.segments] == [24]


@pytest.mark.parametrize("task", TASKS)
def test_background_proposals_give_empty_result(task):
    logits, probabilities = np.ones(STRIPES_SHAPE), np.tile([0.01, 0, 0.99], (6, 1))
    prediction = Prediction(logits, probabilities, logits / 6, np.ones(6))
    config = create_config(task, "ab", [0], False)
    result = postprocess(prediction, config, VotingPostprocessor(), (9, 5))
    assert result.segments == []
    np.testing.assert_array_equal(result.labels, np.full((9, 5), -1))
