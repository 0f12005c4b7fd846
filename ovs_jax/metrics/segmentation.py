"""mIoU, panoptic quality and mask AP.

A metric's `add` takes the result for the image at `index` of the dataset. `compute_per_class`
returns values in [0, 1], or NaN where undefined. `metric_state` holds only integers and lists, so
states merge bit-identically in any order. Workdirs store it, so its keys must not change.
"""

from typing import Any

import numpy as np

from ovs_jax.core.types import Float, Int, ndarray
from ovs_jax.data.dataset import Divisor
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.postprocessing.segmentation import Segmentation

FIXED_POINT_SCALE = 2**36
"""The fixed-point value of 1. An int64 holds the sum of 10**8 values in [0, 1]."""


def to_fixed_point(fractions: Any) -> Int[ndarray, "..."]:
    return np.rint(np.asarray(fractions, np.float64) * FIXED_POINT_SCALE).astype(np.int64)


def _divide_or_nan(numerator: ndarray, denominator: ndarray, where: ndarray) -> ndarray:
    return np.divide(numerator, denominator, out=np.full(numerator.shape, np.nan), where=where)


def count_pixels(
    predicted: ndarray, labels: ndarray, class_count: int
) -> Int[ndarray, "3 classes"]:
    """Returns each class's correct, predicted and labelled pixel counts."""
    is_scored = labels != IGNORE
    predicted, labels = predicted[is_scored], labels[is_scored]
    groups, length = (labels[predicted == labels], predicted, labels), class_count + 1
    return np.stack([np.bincount(x + 1, minlength=length)[1:length] for x in groups])


def compute_iou(counts: Float[ndarray, "... 3 classes"]) -> Float[ndarray, "... classes"]:
    """Returns the IoU from `count_pixels`, or NaN for a class that is not in the labels."""
    correct, predicted, labelled = np.moveaxis(counts, -2, 0)
    return _divide_or_nan(correct, predicted + labelled - correct, labelled > 0)


class IoU:
    """Intersection over union of the pixels of all images. `divisor` selects the classes."""

    def __init__(self, class_count: int, divisor: Divisor = "labelled") -> None:
        self.class_count, self.divisor = class_count, divisor
        self.metric_state = {"counts": np.zeros((3, class_count), np.int64)}

    def add(self, result: Segmentation | ndarray, sample: Sample, index: int = 0) -> None:
        """`result` may be an array like that of `count_pixels`, computed on a device."""
        if not isinstance(result, ndarray):
            result = count_pixels(result.labels, sample.labels, self.class_count)
        self.metric_state["counts"] += result

    def compute_per_class(self, divisor: Divisor | None = None) -> Float[ndarray, " classes"]:
        _, predicted, labelled = (counts := self.metric_state["counts"]) > 0
        masks = {"labelled": labelled, "labelled_or_predicted": labelled | predicted, "all": True}
        is_scored = labelled.any() & np.asarray(masks[divisor or self.divisor])
        return np.where(is_scored, np.nan_to_num(compute_iou(counts)), np.nan)


class PanopticQuality:
    """PQ (Kirillov et al., 2019) by COCO's rules, for the classes that are labelled or predicted.

    Void pixels are excluded from unions, and crowds are neither matches nor false negatives. A
    prediction that lies mostly on void or on crowds of its class is not a false positive.
    """

    def __init__(self, class_count: int) -> None:
        self.metric_state = {key: np.zeros(class_count, np.int64) for key in ("iou", "segments")}

    def add(self, result: Segmentation, sample: Sample, index: int = 0) -> None:
        id_map, id_count = sample.segments, len(sample.crowd)
        assert id_map is not None
        areas, labels = np.bincount(id_map.ravel(), minlength=id_count), np.zeros(id_count, int)
        labels[id_map] = sample.labels
        ids = np.flatnonzero(areas[1:]) + 1  # Id 0 is void.
        areas, labels, is_crowd = areas[ids], labels[ids], sample.crowd[ids]

        rows = [np.bincount(id_map[x.slices][x.crop], minlength=id_count) for x in result.segments]
        overlaps = np.array(rows, int).reshape(-1, id_count)
        intersections, void_areas = overlaps[:, ids], overlaps[:, 0]
        predicted_areas = overlaps.sum(axis=1)
        predicted_labels = np.array([segment.label for segment in result.segments], int)

        is_same_class = predicted_labels[:, None] == labels
        iou = intersections / ((predicted_areas - void_areas)[:, None] + areas - intersections)
        is_match = (iou > 0.5) & is_same_class & ~is_crowd
        crowd_areas = np.sum(intersections * (is_same_class & is_crowd), axis=1)
        is_ignored = void_areas + crowd_areas > predicted_areas / 2
        iou_sums, counts = self.metric_state["iou"], self.metric_state["segments"]
        np.add.at(iou_sums, predicted_labels, to_fixed_point(np.sum(iou * is_match, axis=1)))
        np.add.at(counts, predicted_labels[is_match.any(axis=1) | ~is_ignored], 1)
        np.add.at(counts, labels[~is_crowd & (labels < len(counts))], 1)

    def compute_per_class(self) -> Float[ndarray, " classes"]:
        counts = self.metric_state["segments"]  # 2 TP + FP + FN.
        return _divide_or_nan(self.metric_state["iou"] / FIXED_POINT_SCALE, counts / 2, counts > 0)


class MaskAP:
    """COCO's mask AP over IoU 0.5 to 0.95, for the thing classes that occur in the labels.

    As in COCO, void pixels count against a mask. Pixels of a class that the user dropped do not,
    and a detection that lies mostly on them is ignored. As in LVIS, detections of a class in
    `sample.unlabelled` are ignored, as are unmatched ones of a class in `sample.incomplete`.
    """

    THRESHOLDS = np.linspace(0.5, 0.95, 10)
    RECALLS = np.linspace(0, 1, 101)

    def __init__(self, class_count: int, things: frozenset[int]) -> None:
        self.is_thing = np.isin(np.arange(class_count + 1), list(things))
        # The instance count of each class, and [index, labels, scores, outcomes] of each image.
        self.metric_state: dict = {"objects": np.zeros(class_count, np.int64), "pictures": []}

    def add(self, result: Segmentation, sample: Sample, index: int = 0) -> None:
        unlabelled, instances = set(sample.unlabelled), sample.instances()
        segments = [x for x in result.segments if x.label not in unlabelled]
        segments.sort(key=lambda segment: -segment.score)
        labels = np.array([x.shape.label for x in instances], int)
        areas = np.array([x.shape.area for x in instances], int)
        is_crowd = np.array([x.crowd for x in instances], bool)
        is_counted = ~is_crowd & self.is_thing[labels] & (areas > 0)
        np.add.at(self.metric_state["objects"], labels[is_counted], 1)
        is_unmatched = np.tile(~is_crowd, (len(self.THRESHOLDS), 1))
        # Per threshold: 1 for a true positive, 0 for a false positive, -1 for an ignored detection.
        outcomes = np.zeros((len(segments), len(self.THRESHOLDS)), np.int8)
        for segment, outcome in zip(segments, outcomes, strict=True):
            scored_area, intersections = segment.area, np.zeros(len(instances))
            if sample.dropped is not None:
                scored_area -= int(sample.dropped[segment.slices][segment.crop].sum())
            for i in np.flatnonzero(labels == segment.label):
                intersections[i] = segment.count_intersection(instances[i].shape)
            unions = scored_area + np.where(is_crowd, 0, areas - intersections)
            iou = intersections / unions.clip(1)
            is_ignored = scored_area < segment.area / 2 or segment.label in sample.incomplete
            outcome[is_ignored | (iou[is_crowd].max(initial=0) >= self.THRESHOLDS)] = -1
            unmatched_iou = iou * is_unmatched
            for row in np.flatnonzero(unmatched_iou.max(axis=1, initial=0) >= self.THRESHOLDS):
                outcome[row], is_unmatched[row, unmatched_iou[row].argmax()] = 1, False
        columns = np.array([x.label for x in segments], int), np.array([x.score for x in segments])
        self.metric_state["pictures"].append([index, *columns, outcomes])

    def compute_per_class(self) -> Float[ndarray, " classes"]:
        counts, images = self.metric_state["objects"], self.metric_state["pictures"]
        values = np.full(len(counts), np.nan)
        if not images:
            return values
        _, *columns = zip(*sorted(images, key=lambda x: x[0]), strict=True)
        labels, scores, outcomes = map(np.concatenate, columns)
        order = np.argsort(-scores, kind="stable")  # As in COCO, ties go to the earlier image.
        labels, outcomes = labels[order], outcomes[order]
        for label in np.flatnonzero(counts):
            per_threshold = outcomes[labels == label].T
            values[label] = np.mean([self._compute_ap(x, counts[label]) for x in per_threshold])
        return values

    def _compute_ap(self, outcomes: Int[ndarray, " detections"], instance_count: int) -> float:
        """Returns the mean over `RECALLS` of the maximum precision at that recall or higher."""
        true_positives = np.cumsum(outcomes[outcomes >= 0])
        precision = np.append(true_positives / np.arange(1, len(true_positives) + 1), 0)
        recall = true_positives / instance_count
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        return float(envelope[np.searchsorted(recall, self.RECALLS)].mean())
