"""Each metric against a reference implementation, on random scenes with void and crowds."""

import numpy as np
import pytest
from cityscapesscripts.evaluation.evalPanopticSemanticLabeling import pq_compute_single_core
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import jaccard_score

from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.metrics.segmentation import IoU, MaskAP, PanopticQuality
from ovs_jax.ops.segments import Segment
from ovs_jax.postprocessing.segmentation import Segmentation

CLASS_COUNT, SIZE, BOX_COUNT = 5, (48, 64), 9


def generate_scenes(seed, *, overlapping=False):
    """Yields boxes over void, with jittered copies as predictions. Class 4 is never labelled."""
    rng = np.random.default_rng(seed)
    for _ in range(12):
        corners = rng.integers(0, (40, 56), (BOX_COUNT, 2))
        boxes = np.hstack([corners, corners + rng.integers(6, 26, (BOX_COUNT, 2))])
        classes = np.append(IGNORE, rng.integers(0, CLASS_COUNT - 1, BOX_COUNT))
        crowd = np.zeros(BOX_COUNT + 1, bool)
        crowd[rng.integers(1, 4)] = True  # As in COCO, a class has at most one crowd per image.
        truth, ids = np.zeros(SIZE, int), np.zeros(SIZE, int)
        masks = []
        for i, box in enumerate(boxes, start=1):
            truth[box[0] : box[2], box[1] : box[3]] = i
            top, left, bottom, right = (box + rng.integers(-2, 3, 4)).clip(0)
            ids[top:bottom, left:right] = i
            masks += [ids == i, np.roll(ids == i, 1, axis=0)]
        predicted_labels = np.where(
            rng.random(BOX_COUNT + 1) < 0.2, rng.integers(0, CLASS_COUNT, BOX_COUNT + 1), classes
        )
        predicted_labels[0] = -1
        pairs = [(predicted_labels[i], ids == i) for i in range(1, BOX_COUNT + 1)]
        if overlapping:
            pairs = list(zip(np.repeat(predicted_labels[1:], 2), masks, strict=True))
        segments = [
            Segment.from_window(label, "", round(rng.random(), 2), mask, (0, 0), SIZE)
            for label, mask in pairs
            if mask.any()
        ]
        yield (
            Segmentation(predicted_labels[ids], segments),
            Sample(None, classes[truth], truth, crowd),
        )


def iterate_true_segments(sample):
    for i in np.unique(sample.segments[sample.segments > 0]):
        mask = sample.segments == i
        label, crowd = int(sample.labels[mask][0]), int(sample.crowd[i])
        yield mask, {"id": int(i), "category_id": label, "iscrowd": crowd, "area": int(mask.sum())}


def compute_metric(metric, pairs):
    for pair in pairs:
        metric.add(*pair)
    return metric.compute_per_class()


@pytest.mark.parametrize("seed", range(5))
def test_iou_matches_scikit_learn(seed):
    pairs = list(generate_scenes(seed))
    predicted, truth = (
        np.concatenate([x.labels.ravel() for x in side]) for side in zip(*pairs, strict=True)
    )
    is_scored = truth != IGNORE
    expected = jaccard_score(truth[is_scored], predicted[is_scored], labels=range(4), average=None)
    np.testing.assert_allclose(compute_metric(IoU(CLASS_COUNT), pairs), [*expected, np.nan])


@pytest.mark.parametrize("seed", range(5))
def test_pq_matches_cityscapes_evaluator(seed, tmp_path):
    def write_annotation(name, ids, info):
        Image.fromarray(np.stack([ids, 0 * ids, 0 * ids], -1).astype(np.uint8)).save(
            tmp_path / name
        )
        return {"image_id": name, "file_name": name, "segments_info": info}

    pairs, annotations = list(generate_scenes(seed)), []
    for n, (result, sample) in enumerate(pairs):
        ids = sum(i * s.mask for i, s in enumerate(result.segments, start=1))
        info = [{"id": i, "category_id": s.label} for i, s in enumerate(result.segments, start=1)]
        truth = write_annotation(
            f"t{n}.png", sample.segments, [x for _, x in iterate_true_segments(sample)]
        )
        annotations.append((truth, write_annotation(f"p{n}.png", ids, info)))
    categories = {i: {"isthing": 1} for i in range(CLASS_COUNT)}
    stats = pq_compute_single_core(0, annotations, tmp_path, tmp_path, categories)
    overall, per_class = stats.pq_average(categories, None)

    actual = compute_metric(PanopticQuality(CLASS_COUNT), pairs)
    np.testing.assert_allclose(
        np.nan_to_num(actual), [per_class[i]["pq"] for i in range(CLASS_COUNT)]
    )
    assert np.nanmean(actual) == pytest.approx(overall["pq"])
    assert 0.1 < overall["pq"] < 0.9


@pytest.mark.parametrize("seed", range(5))
def test_mask_ap_matches_pycocotools(seed):
    def encode_mask(mask):
        return rle.encode(np.asfortranarray(mask, np.uint8))

    pairs, objects, detections = list(generate_scenes(seed, overlapping=True)), [], []
    for n, (result, sample) in enumerate(pairs):
        for mask, info in iterate_true_segments(sample):
            objects.append(
                info | {"id": len(objects) + 1, "image_id": n, "segmentation": encode_mask(mask)}
            )
        detections += [
            {
                "image_id": n,
                "category_id": s.label,
                "score": s.score,
                "segmentation": encode_mask(s.mask),
            }
            for s in result.segments
        ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": n, "height": SIZE[0], "width": SIZE[1]} for n in range(len(pairs))],
        "categories": [{"id": i} for i in range(CLASS_COUNT)],
        "annotations": objects,
    }
    truth.createIndex()
    evaluator = COCOeval(truth, truth.loadRes(detections), "segm")
    evaluator.evaluate()
    evaluator.accumulate()
    expected = evaluator.eval["precision"][:, :, :4, 0, -1].mean(axis=(0, 1))

    actual = compute_metric(MaskAP(CLASS_COUNT, frozenset(range(CLASS_COUNT))), pairs)
    np.testing.assert_allclose(actual, [*expected, np.nan], atol=1e-9)
    assert expected.mean() > 0.02


def test_mask_ap_ignores_pixels_of_dropped_class():
    inside = np.arange(100).reshape(10, 10) < 30
    full_mask = Segment.from_window(0, "", 0.5, np.ones((10, 10), bool), (0, 0), (10, 10))
    outside_mask = Segment.from_window(0, "", 0.9, ~inside, (0, 0), (10, 10))
    result = Segmentation(np.zeros((10, 10), int), [full_mask, outside_mask])
    for dropped, expected in ((None, 0), (~inside, 1)):
        sample = Sample(None, inside - 1, 1 * inside, np.zeros(2, bool), dropped=dropped)
        assert compute_metric(MaskAP(1, frozenset({0})), [(result, sample)]) == [expected]


def test_empty_prediction_scores_zero():
    _, sample = next(generate_scenes(0))
    empty_result = Segmentation(np.full(SIZE, -1), [])
    for metric in (
        IoU(CLASS_COUNT),
        PanopticQuality(CLASS_COUNT),
        MaskAP(CLASS_COUNT, frozenset({0, 1})),
    ):
        assert np.nanmax(compute_metric(metric, [(empty_result, sample)])) == 0


@pytest.mark.parametrize(
    ("divisor", "count"), [("labelled", 2), ("labelled_or_predicted", 3), ("all", 5)]
)
def test_iou_divisor_selects_classes(divisor, count):
    pair = Segmentation(np.array([[0, 1, 2, 3]]), []), Sample(None, np.array([[0, 1, 1, IGNORE]]))
    assert np.nanmean(compute_metric(IoU(CLASS_COUNT, divisor), [pair])) == pytest.approx(
        1.5 / count
    )
