"""Cross-validated scores of closed-form projections, and the selection among them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.solvers.interface import ClosedForm, SufficientStatistics
from ovs_jax.adaptation.solvers.projection import Projection, compute_features
from ovs_jax.core.types import Array, Float, Int, ndarray
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.metrics.segmentation import compute_iou, count_pixels
from ovs_jax.models.interface import Family, Weights
from ovs_jax.ops.linear import einsum
from ovs_jax.training.closed_form.statistics import Fold, ValidationSample

_BOOTSTRAP_DRAW_COUNT = 200
_GAIN_QUANTILE = 0.1  # A gain must hold in 90 % of the draws.
_MIN_MIOU_GAIN = 0.1


@functools.partial(jax.jit, static_argnums=0)
def _predict_labels(
    family: Family,
    weights: Weights,
    text: TextEmbeddings,
    sample: ValidationSample,
    projection: Projection,
    scales: Float[Array, " scales"],
) -> Int[Array, "scales points"]:
    """Returns the semantic labels of `sample` with the shift of `projection` times each scale."""
    shift = projection.compute_shift(compute_features(sample.embeddings, sample.auxiliary_features))

    def predict_at_scale(scale: Array) -> Array:
        probabilities = family.classify(weights, sample.embeddings + scale * shift, text)
        probabilities = jnp.asarray(probabilities).at[:, -1].multiply(~text.exhaustive)
        return jnp.argmax(einsum("qp,qc->pc", sample.assignment_weights, probabilities), axis=1)

    return jax.vmap(predict_at_scale)(scales)


@dataclasses.dataclass(frozen=True)
class CrossValidation:
    """Scores projections of one decoder's embeddings on images that they were not fitted to."""

    family: Family
    weights: Weights
    text: TextEmbeddings  # The classes of the samples' labels.
    folds: Sequence[Fold]
    previous_statistics: SufficientStatistics | None  # Of `on`: part of every training split.
    up_projection: Float[Array, "views classes+1 dim"]

    def get_samples(self) -> list[ValidationSample]:
        return [sample for fold in self.folds for sample in fold.samples]

    def iterate_splits(self) -> Iterator[tuple[list[ValidationSample], SufficientStatistics]]:
        """Yields each fold's validation samples, and the statistics of all other images."""
        for fold in self.folds:
            others = [other.statistics for other in self.folds if other is not fold]
            others += [self.previous_statistics] if self.previous_statistics else []
            if fold.samples and others:
                yield fold.samples, functools.reduce(SufficientStatistics.merge, others)

    def evaluate_fit(self, fit: Callable[[SufficientStatistics], Projection]) -> float | None:
        """Returns the cross-validated mIoU of `fit`, or None if there is no split."""
        counts = [self._count_pixels(x, fit(others), [1.0]) for x, others in self.iterate_splits()]
        return float(compute_miou(np.concatenate(counts).sum(axis=(0, 1)))) if counts else None

    def evaluate_projection(self, projection: Projection | None) -> Int[ndarray, "images 3 _"]:
        """Returns pixel counts under a `projection` fitted to other images, or under none."""
        scale = float(projection is not None)
        placeholder = Projection(self.up_projection, self.up_projection)
        return self._count_pixels(self.get_samples(), projection or placeholder, [scale])[:, 0]

    def evaluate_configs(self, configs: Sequence[ClosedForm]) -> Int[ndarray, "configs images 3 _"]:
        """Returns each image's pixel counts, with each config fitted to the other folds."""
        groups: dict[tuple[float, ...], list[ClosedForm]] = {}  # One solve serves all scales.
        for config in configs:
            groups.setdefault(dataclasses.astuple(config)[1:], []).append(config)
        counts: dict[ClosedForm, list[ndarray]] = {config: [] for config in configs}
        for samples, statistics in self.iterate_splits():
            for group in groups.values():
                projection = Projection(
                    group[0].compute_down_projection(statistics), self.up_projection
                )
                group_counts = self._count_pixels(samples, projection, [x.size for x in group])
                for config, column in zip(group, group_counts.swapaxes(0, 1), strict=True):
                    counts[config].append(column)
        return np.stack([np.concatenate(counts[config]) for config in configs])

    def _count_pixels(
        self, samples: Sequence[ValidationSample], projection: Projection, scales: Sequence[float]
    ) -> Int[ndarray, "images scales 3 classes+1"]:
        label_count, counts = len(self.text.synonyms) + 1, []
        shared = jax.device_put((projection, np.array(scales, np.float32)))
        labels = [
            _predict_labels(self.family, self.weights, self.text, x, *shared) for x in samples
        ]
        for sample, rows in zip(samples, map(np.asarray, labels), strict=True):
            counts.append([count_pixels(x, np.asarray(sample.labels), label_count) for x in rows])
        return np.array(counts)


def compute_miou(counts: Float[ndarray, "... 3 classes"]) -> Float[ndarray, "..."]:
    """Returns the mIoU in percent."""
    return 100 * np.nanmean(compute_iou(counts), axis=-1)


def select_best_config(
    counts: Int[ndarray, "configs images 3 classes"],
    baseline_counts: Int[ndarray, "images 3 classes"],
    margins: Sequence[float],
    gain_fraction: float = 1.0,
) -> tuple[int, bool]:
    """Returns the index of the best config, and whether its gain exceeds `_MIN_MIOU_GAIN`.

    A config's gain is a low quantile of its mIoU gain under the Bayesian bootstrap (Rubin, 1981),
    which discounts gains that depend on one image, minus its entry of `margins`. If the highest
    gain is significant, the first config that reaches `gain_fraction` of it is the best.
    """
    draws = np.random.default_rng(0).exponential(size=(_BOOTSTRAP_DRAW_COUNT, len(baseline_counts)))
    baseline, *scores = (
        compute_miou(np.tensordot(draws, x, 1)) for x in (baseline_counts, *counts)
    )
    gains = np.subtract([np.quantile(x - baseline, _GAIN_QUANTILE) for x in scores], margins)
    if gains.max() <= _MIN_MIOU_GAIN:
        return int(gains.argmax()), False
    return int(np.argmax(gains >= gain_fraction * gains.max())), True
