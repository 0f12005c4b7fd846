"""The experiments' plots. They require the extra `plots`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from ovs_jax.adaptation.solvers.projection import apply_projections
from ovs_jax.core.files import atomic_file
from ovs_jax.data.dataset import Dataset
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.inference.pipeline import Pipeline, PreparedImage
from ovs_jax.metrics.scorer import Scores
from ovs_jax.ops.linear import normalize
from ovs_jax.training.closed_form.statistics import ValidationSample
from ovs_jax.training.inputs.feature_cache import FeatureCache

_MAX_CLASSES, _MAX_POINTS_PER_CLASS = 10, 150
_PLAIN_TEXT = {"parse_math": False}  # Class and dataset names may contain "$".


def _save_figure(figure: Figure, path: Path) -> None:
    with atomic_file(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def _add_legend(figure: Figure, location: str = "outside right upper", columns: int = 1) -> None:
    handles = figure.axes[0].get_legend_handles_labels()
    for text in figure.legend(*handles, loc=location, ncols=columns, frameon=False).get_texts():  # type: ignore[call-overload]
        text.set(**_PLAIN_TEXT)


def plot_lines(
    path: Path, x: Sequence, rows: Mapping, x_label: str, y_label: str, x_scale: str = "log"
) -> None:
    """Plots each entry of `rows`, a name and its values, against `x`."""
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, values in rows.items():
        axes.plot(x, values, marker="o", label=name)
    axes.set(xscale=x_scale, xlabel=x_label, ylabel=y_label)
    axes.set_xticks(x, list(map(str, x)))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    _add_legend(figure)
    _save_figure(figure, path)


def plot_histograms(path: Path, scores: Mapping[str, Mapping[str, Scores]]) -> None:
    """Plots the distribution of each domain's λ, from `scores[routing rule][dataset]`."""
    dataset_count = len(next(iter(scores.values())))
    figure = Figure((2.1 * dataset_count + 1.2, 1.9 * len(scores) + 0.4), layout="constrained")
    grid = figure.subplots(len(scores), dataset_count, squeeze=False, sharex=True, sharey=True)
    for (rule, entries), row in zip(scores.items(), grid, strict=True):
        for (name, entry), axes in zip(entries.items(), row, strict=True):
            fractions = np.array([*entry["weight_histograms"].values()]).T / entry["images"]
            edges = np.linspace(0, 1, len(fractions) + 1)
            bin_values = np.broadcast_to(edges[:-1, None] + 0.01, fractions.shape)
            axes.hist(bin_values, edges, weights=fractions, label=list(entry["weights"]))
            axes.set_title(name, **_PLAIN_TEXT)
        row[0].set_ylabel(f"{rule}\nfraction of images")
    figure.supxlabel("λ")
    _add_legend(figure)
    _save_figure(figure, path)


def plot_examples(
    path: Path, cache: FeatureCache, mixtures: Mapping[str, DecoderMixture], dataset: Dataset
) -> None:
    """Plots four evenly spaced images with their ground truth and each mixture's prediction."""
    engine, titles = cache.engine, ["image", "labels", *mixtures]
    samples = [dataset[i] for i in np.unique(np.linspace(0, len(dataset) - 1, 4).astype(int))]
    arguments = engine, list(mixtures.values()), dataset.vocabulary
    pipeline = Pipeline(
        *arguments, exhaustive=True, batch_size=cache.batch_size, encode=cache.encode_large_dataset
    )
    outputs = pipeline.run((x, PreparedImage.read(engine.family, x.image)) for x in samples)
    figure = Figure((2.6 * len(titles), 2.3 * len(samples)), layout="constrained")
    grid = figure.subplots(len(samples), len(titles), squeeze=False)
    for (sample, outcomes), row in zip(outputs, grid, strict=True):
        for axes in row:
            axes.imshow(sample.image)
            axes.axis("off")
        label_maps = [sample.labels, *(x.results[0].labels for x in outcomes)]
        for axes, labels in zip(row[1:], label_maps, strict=True):
            colors = np.ma.masked_where(labels < 0, labels * 7 % 20)
            axes.imshow(colors, "tab20", vmin=0, vmax=19, alpha=0.8, interpolation="nearest")
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, **_PLAIN_TEXT)
    _save_figure(figure, path)


def plot_embeddings(
    path: Path,
    mixtures: Mapping[str, DecoderMixture],
    class_names: Sequence[str],
    samples: Sequence[ValidationSample],
) -> None:
    """Plots a t-SNE of the proposals under each mixture's projection, colored by true class."""
    ids = np.arange(len(class_names) + 1)
    areas = np.concatenate([x.assignment_weights @ (x.labels[:, None] == ids) for x in samples])
    labels = np.where(areas.max(axis=1) > 0.7 * areas.sum(axis=1), areas.argmax(axis=1), ids[-1])
    counts, rng = np.bincount(labels, minlength=len(ids))[:-1], np.random.default_rng(0)
    classes = [int(c) for c in np.argsort(-counts, kind="stable")[:_MAX_CLASSES] if counts[c]]
    indices = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == c))[:_MAX_POINTS_PER_CLASS] for c in classes]
    )
    embeddings = np.concatenate([x.embeddings for x in samples])[indices]
    features = np.concatenate([x.auxiliary_features for x in samples])[indices]

    figure = Figure((4 * len(mixtures), 4.4), layout="constrained")
    for axes, (title, x) in zip(figure.subplots(1, len(mixtures)), mixtures.items(), strict=True):
        projected = apply_projections(embeddings, features, x.projections, np.ones(1, np.float32))
        tsne = TSNE(perplexity=min(30, len(indices) / 3), random_state=0)
        points = tsne.fit_transform(np.asarray(normalize(projected)).reshape(len(indices), -1))
        for c in classes:
            axes.scatter(*points[labels[indices] == c].T, s=5, label=class_names[c])
        axes.set(xticks=[], yticks=[], title=title)
    _add_legend(figure, "outside lower center", _MAX_CLASSES // 2)
    _save_figure(figure, path)
