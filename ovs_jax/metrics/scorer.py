"""Scoring predictions against a labelled dataset."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from ovs_jax.core.errors import UserError
from ovs_jax.core.types import Float, ndarray
from ovs_jax.data.dataset import Dataset, Divisor
from ovs_jax.data.sample import Sample
from ovs_jax.metrics import segmentation
from ovs_jax.metrics.segmentation import IoU, MaskAP, PanopticQuality
from ovs_jax.postprocessing.segmentation import Segmentation

type Scores = dict[str, Any]
"""`miou`, `pq` and `ap` as requested, `per_class`, `images`, `weights` and benchmark extras."""
type _Metric = IoU | PanopticQuality | MaskAP

METRIC_TITLES = {"miou": "mIoU", "pq": "PQ", "ap": "AP"}
_SCORE_KEYS = {"semantic": "miou", "panoptic": "pq", "instance": "ap"}
_BIN_COUNT = 10


def check_scorable(dataset: Dataset, tasks: Sequence[str]) -> None:
    for task in tasks:
        if task != "semantic" and not dataset.has_instances:
            raise UserError(
                f"{dataset.name} does not tell objects apart: the {task} task requires instance "
                "labels. Use the semantic task."
            )


class Scorer:
    """Accumulates one model's metrics on one dataset, from exhaustive results at label size.

    Workdirs store `metric_state`, so its keys must not change.
    """

    def __init__(self, dataset: Dataset, tasks: Sequence[str], domains: Sequence[str]) -> None:
        check_scorable(dataset, tasks)
        vocabulary = dataset.vocabulary
        metrics: dict[str, _Metric] = {
            "semantic": IoU(len(vocabulary), dataset.protocol.divisor),
            "panoptic": PanopticQuality(len(vocabulary)),
            "instance": MaskAP(len(vocabulary), vocabulary.things),
        }
        self._dataset, self._domains = dataset, domains
        self._metrics = {task: metrics[task] for task in tasks}
        counts = np.zeros((len(domains), _BIN_COUNT), np.int64)
        self.metric_state = {task: metrics[task].metric_state for task in tasks}
        # The indices of the scored images, and the sum and the histogram of each domain's λ.
        self._totals: dict = {"places": [], "weights": counts.sum(axis=1), "histograms": counts}
        self.metric_state["set"] = self._totals

    def add(
        self,
        results: Sequence[Segmentation],
        weights: Float[ndarray, " domains"],
        sample: Sample,
        index: int,
    ) -> None:
        """Adds one result per task, and the λ `weights`, of the dataset's image at `index`."""
        for metric, result in zip(self._metrics.values(), results, strict=True):
            metric.add(result, sample, index)
        weights = weights[: len(self._domains)]
        bins = np.minimum(weights * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
        self._totals["places"].append(index)
        self._totals["weights"] += segmentation.to_fixed_point(weights)
        self._totals["histograms"][np.arange(len(bins)), bins] += 1

    def merge_state(self, metric_state: dict[str, dict[str, Any]]) -> None:
        """Adds the `metric_state` of a scorer of other images."""
        for group, values in metric_state.items():
            for key, value in values.items():
                self.metric_state[group][key] += value

    def compute_scores(self) -> Scores:
        """Returns the scores in percent. A class has only the metrics that are defined for it."""
        names, image_count = self._dataset.vocabulary.names, len(self._totals["places"])
        scores: Scores = {}
        per_class: dict[str, dict[str, float]] = {name: {} for name in names}
        for task, metric in self._metrics.items():
            values = 100 * metric.compute_per_class()
            if not len(scored_classes := np.flatnonzero(~np.isnan(values))):
                raise UserError(f"{self._dataset.name} has no labels for the {task} task to score.")
            scores[_SCORE_KEYS[task]] = float(values[scored_classes].mean())
            for i in scored_classes:
                per_class[names[i]][_SCORE_KEYS[task]] = float(values[i])
            scores |= self._compute_benchmark_scores(metric, values)
        if self._domains:
            histograms = self._totals["histograms"].tolist()
            scores["weight_histograms"] = dict(zip(self._domains, histograms, strict=True))
        mean_weights = self._totals["weights"] / segmentation.FIXED_POINT_SCALE / image_count
        return scores | {
            "per_class": {name: values for name, values in per_class.items() if values},
            "images": image_count,
            "weights": dict(zip(self._domains, mean_weights.tolist(), strict=True)),
        }

    def _compute_benchmark_scores(self, metric: _Metric, values: ndarray) -> Scores:
        protocol = self._dataset.protocol
        if isinstance(metric, IoU) and protocol.benchmark:
            means = {x: np.nanmean(metric.compute_per_class(x)) for x in get_args(Divisor)}
            return {"miou_by_divisor": {x: 100 * float(mean) for x, mean in means.items()}}
        scores = {}
        for name, ids in protocol.groups.items() if isinstance(metric, MaskAP) else ():
            group_values = values[[value in ids for value in self._dataset.category_ids]]
            if not np.isnan(group_values).all():
                scores[name] = float(np.nanmean(group_values))
        return scores
