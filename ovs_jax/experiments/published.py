"""Measured scores beside those that a paper published."""

import math
import statistics
import tomllib
from collections.abc import Mapping
from pathlib import Path

from ovs_jax.experiments.markdown import format_table
from ovs_jax.metrics.scorer import METRIC_TITLES, Scores


def get_primary_metric(scores: Scores) -> float:
    """Returns the metric of the first evaluated task."""
    return next(value for key, value in scores.items() if key in METRIC_TITLES)


def format_published_comparison(
    path: str | Path, scores: Mapping[str, Mapping[str, Scores]]
) -> list[str]:
    """Returns the tables of a file in `configs/published`, with "measured / published" cells.

    `scores` is keyed by row and dataset. A missing score is shown as a dash.
    """

    def get_score(row: str, name: str, metric: str) -> float:
        if not (entry := scores.get(row, {}).get(name)):
            return math.nan
        return get_primary_metric(entry) if metric == "mean" else entry.get(metric, math.nan)

    def format_score(row: str, value: float, base: float) -> str:
        gain = "" if row == "base" else f" ({value - base:+.1f})"
        return "-" if math.isnan(value) else f"{value:.1f}{gain}"

    def format_cell(row: str, column: str, value: float | str, base: float) -> str:
        names, metric = column.split()
        measured = (
            statistics.fmean(get_score(x, name, metric) for name in names.split("+"))
            for x in (row, "base")
        )
        published = base + float(value) if isinstance(value, str) else value
        return f"{format_score(row, *measured)} / {format_score(row, published, base)}"

    tables = []
    for title, rows in tomllib.loads(Path(path).read_text("utf-8")).items():
        columns = rows.pop("columns")
        cells = {
            row: [format_cell(row, *x) for x in zip(columns, values, rows["base"], strict=True)]
            for row, values in rows.items()
        }
        tables.append(format_table(f"{title}: ours / published", columns, cells))
    return tables
