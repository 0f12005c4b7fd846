"""The study's results as Markdown."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from ovs_jax.experiments.markdown import format_table
from ovs_jax.experiments.published import format_published_comparison, get_primary_metric
from ovs_jax.experiments.rows import DEFAULT, format_mean_weights
from ovs_jax.metrics.scorer import Scores

TITLES = {
    "main": "All domains",
    "single": "One domain",
    "ablations": "Routing",
    "sweep": "Fixed λ",
    "compression": "Size of the deltas",
    "crowd": "Domains loaded",
}


def _format_over_seeds(seeds: Iterable[Sequence[float]]) -> list[str]:
    """Returns each column's mean over `seeds` and, if there are several, its standard deviation."""
    return [
        f"{np.mean(x):.1f} ± {np.std(x, ddof=1):.1f}" if len(x) > 1 else f"{x[0]:.1f}"
        for x in zip(*seeds, strict=True)
    ]


def _group_by_row(results: Mapping[str, Any], *tables: str) -> dict[str, list[dict[str, Scores]]]:
    """Returns the scores of `tables`, indexed by row, seed and dataset."""
    rows: dict[str, dict[int, dict[str, Scores]]] = {}
    for run in results["runs"]:
        if run["table"] in tables:
            rows.setdefault(run["row"], {})[run["seed"]] = run["scores"]
    return {row: list(seeds.values()) for row, seeds in rows.items()}


def _format_score_table(config: ConfigDict, results: Mapping[str, Any], table: str) -> str:
    if table == "crowd":
        columns = {name: [name] for name in (*config.domains, *config.further)}
    else:
        columns = {name: [name] for name in (config.source, *config.domains, *config.unseen)}
        columns |= {"unseen mean": config.unseen} if config.unseen else {}

    def compute_means(scores: Mapping[str, Scores]) -> list[Any]:
        return [np.mean([get_primary_metric(scores[name]) for name in x]) for x in columns.values()]

    rows, titles = _group_by_row(results, table), list(columns)
    cells = {row: _format_over_seeds(map(compute_means, seeds)) for row, seeds in rows.items()}
    if table == "compression":
        titles.append("MB per domain")
        for run in (x for x in results["runs"] if x["table"] == table):
            cells[run["row"]].append(f"{run['bytes'] / 1e6 / len(config.domains):.2f}")
    return format_table(TITLES[table], titles, cells)


def format_report(config: ConfigDict, results: Mapping[str, Any]) -> str:
    main, unseen = _group_by_row(results, "main"), results["unseen_classes"]
    parts = [_format_score_table(config, results, x) for x in TITLES if _group_by_row(results, x)]
    parts.append(format_mean_weights("Mean λ", {row: seeds[0] for row, seeds in main.items()}))
    if config.unseen:
        cells = {
            row: _format_over_seeds(_compute_seen_unseen_iou(x, unseen) for x in seeds)
            for row, seeds in main.items()
        }
        parts.append(format_table("IoU, unseen datasets", ["seen classes", "truly unseen"], cells))
    cells = {
        method: ["; ".join(f"{strength:.3g}: {score:.1f}" for strength, score in trials)]
        for method, trials in results["strengths"].items()
    }
    parts.append(format_table("Method", ["strength: validation mIoU"], cells))
    stages = list(results["stages"][DEFAULT])
    times = {row: [x.get(k, math.nan) for k in stages] for row, x in results["stages"].items()}
    parts.append(format_table("Milliseconds per image", stages, times))
    if config.published:
        first_seed = {row: dict(x[0]) for row, x in _group_by_row(results, *TITLES).items()}
        for scores in first_seed.values():
            for name, classes in unseen.items():
                seen_iou, unseen_iou = _compute_seen_unseen_iou(scores, {name: classes})
                scores[name] = scores[name] | {"seen": seen_iou, "unseen": unseen_iou}
        parts += format_published_comparison(config.published, first_seed)
    return "\n\n".join(parts)


def _compute_seen_unseen_iou(scores: Mapping[str, Scores], unseen: dict[str, list]) -> list[float]:
    """Returns the mean IoU of seen and of unseen classes. `unseen` lists the latter by dataset."""
    seen_ious: list[float] = []
    unseen_ious: list[float] = []
    for dataset, names in unseen.items():
        for name, metrics in scores[dataset]["per_class"].items():
            if "miou" in metrics:
                (unseen_ious if name in names else seen_ious).append(metrics["miou"])
    return [float(np.mean(x)) if x else math.nan for x in (seen_ious, unseen_ious)]
