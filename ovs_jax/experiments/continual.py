"""Fine-tunes on several domains, and measures the forgetting with and without interpolation."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ovs_jax.adaptation.routing.routers import Routing
from ovs_jax.experiments import common, rows
from ovs_jax.experiments.markdown import format_table
from ovs_jax.metrics.scorer import Scores
from ovs_jax.training.finetune import finetune
from ovs_jax.training.inputs.feature_cache import FeatureCache

_log = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: Path) -> dict[str, Any]:
    """Writes the domains, `results.json` and `results.md`, and prints the tables."""
    names, sampling = (config.source, *config.domains, *config.unseen), (config.images, config.seed)
    train_splits = {x: common.open_split(config, x, "train", *sampling) for x in config.domains}
    val_splits = {x: common.open_split(config, x, "val", *sampling) for x in names}
    model = common.load_model(config)
    with common.open_run(config, workdir, model.describe(), train_splits, val_splits):
        engine, domains = model.engine, []
        cache = FeatureCache(engine, workdir / "features", config.batch_size or None)
        options: dict = {"steps": config.steps or None, "seed": config.seed}
        for name, dataset in train_splits.items():
            _log.info("Fine-tuning on %s", name)
            options["output_directory"] = workdir / "training" / common.escape_name(name)
            train = functools.partial(finetune, cache, model.base, dataset, **options)
            directory = workdir / "domains" / common.escape_name(name)
            domain = common.load_or_create_domain(directory, train)
            delta = engine.shard_params(domain.delta)
            domains.append(dataclasses.replace(domain, name=name, delta=delta))

        routings: dict[str, Routing] = {rows.BASE: {}}
        routings |= {f"fine-tuned on {name}": {name: 1.0} for name in train_splits}
        routings |= {rows.PAPER: "paper"} if model.base.source else {}
        routings[rows.DEFAULT] = None
        factory = rows.RowFactory(engine, model.mixture.decoder, model.base.source)
        table = {title: factory.create_row(domains, x) for title, x in routings.items()}
        scores: dict[str, dict[str, Scores]] = {title: {} for title in table}
        for name, dataset in val_splits.items():
            has_pq = name == config.source and dataset.has_instances
            has_pq &= "panoptic" in engine.family.tasks
            tasks = ("semantic", "panoptic") if has_pq else ("semantic",)
            for title, x in rows.evaluate_rows(cache, table, name, dataset, workdir, tasks).items():
                scores[title][name] = x

        results = {"scores": scores, "domains": {x.name: x.report for x in domains}}
        common.write_report(workdir, results, _format_tables(scores, config.source))
    return results


def _format_tables(scores: dict[str, dict[str, Scores]], source: str) -> str:
    columns = {name: (name, "miou") for name in scores[rows.BASE]}
    if "pq" in scores[rows.BASE][source]:
        columns[f"{source} PQ"] = source, "pq"
    cells = {row: [x[name][key] for name, key in columns.values()] for row, x in scores.items()}
    weights = rows.format_mean_weights("mean weight", scores)
    return f"{format_table('mIoU', list(columns), cells)}\n\n{weights}"
