"""Runs the study: training, evaluation, the report and the plots."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ovs_jax.core import device
from ovs_jax.core.distributed.processes import run_on_primary_host
from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.vocabulary import is_background, normalize_name
from ovs_jax.experiments import common
from ovs_jax.experiments.published import get_primary_metric
from ovs_jax.experiments.rows import BASE, DEFAULT, PAPER, evaluate_rows
from ovs_jax.experiments.study.report import TITLES, format_report
from ovs_jax.experiments.study.table_builder import TableBuilder
from ovs_jax.experiments.study.trainer import StudyTrainer
from ovs_jax.experiments.timing import time_stages
from ovs_jax.metrics.scorer import check_scorable
from ovs_jax.training.inputs.feature_cache import FeatureCache

_MULTI_SEED_TABLES = "main", "single", "ablations"


def run(config: ConfigDict, workdir: Path) -> dict[str, Any]:
    """Writes `results.json`, `results.md` and the plots, and prints the tables."""
    common.require_plotting()
    if not config.quick:
        return _run_study(config, workdir)
    with device.disable_optimizations():
        return _run_study(ConfigDict(config.to_dict() | config.when_quick.to_dict()), workdir)


def _run_study(config: ConfigDict, workdir: Path) -> dict[str, Any]:
    if not (config.domains and config.seeds):
        raise UserError("config.domains and config.seeds each need at least one entry.")
    for table in config.tables:
        if table not in TITLES:
            raise create_unknown_name_error("table in config.tables:", table, TITLES)
    seen, further = (config.source, *config.domains), config.further * ("crowd" in config.tables)
    names = dict.fromkeys([*seen, *further])
    train_splits = {x: common.open_split(config, x, "train", config.training_images) for x in names}
    names = dict.fromkeys([*seen, *config.unseen, *further])
    val_splits = {x: common.open_split(config, x, "val", config.images) for x in names}
    tasks = {x: common.get_dataset_options(config, x).get("tasks", ("semantic",)) for x in names}
    for name, dataset in val_splits.items():  # Fails before the training, which can take days.
        check_scorable(dataset, tasks[name])
    model = common.load_model(config)
    plot_names = ["weights", *(f"{x}_examples" for x in names)]
    plot_names += [f"sweep_{x}" for x in config.domains if "sweep" in config.tables]
    with common.open_run(config, workdir, model.describe(), train_splits, val_splits, plot_names):
        trainer = StudyTrainer(config, workdir, model, train_splits)
        cache, decoder = trainer.cache, model.engine.shard_params(trainer.base.decoder)
        rows = {
            (table, title, seed): row
            for index, seed in enumerate(config.seeds)
            for table in dict.fromkeys(("main", *config.tables))
            if table in _MULTI_SEED_TABLES or index == 0
            for title, row in TableBuilder(trainer, decoder, seed).build_table(table).items()
        }
        scores: dict[tuple, dict] = {key: {} for key in rows}
        for name, dataset in val_splits.items():
            for key, x in evaluate_rows(cache, rows, name, dataset, workdir, tasks[name]).items():
                scores[key][name] = x

        titles = BASE, DEFAULT, PAPER, f"fine-tuned on {', then '.join(config.domains)}"
        mixtures = {title: rows["main", title, config.seeds[0]].mixture for title in titles}
        timed = {title: mixtures[title] for title in (BASE, DEFAULT, PAPER)}
        plotted = {x.replace(", ", ",\n"): mixtures[x] for x in (BASE, titles[-1], DEFAULT)}
        seen_classes = [group for x in seen for group in train_splits[x].vocabulary.classes]
        results = {
            "runs": [
                dict(zip(("table", "row", "seed"), key, strict=True))
                | {"bytes": row.byte_count, "scores": scores[key]}
                for key, row in rows.items()
            ],
            "strengths": {x: sorted(trials.items()) for x, trials in trainer.trials.items()},
            "unseen_classes": {x: _list_unseen(val_splits[x], seen_classes) for x in config.unseen},
            "stages": time_stages(model.engine, timed, val_splits[config.domains[0]]),
        }
        common.write_report(workdir, results, format_report(config, results))
        run_on_primary_host(lambda: _plot_scores(config, workdir, scores))
        run_on_primary_host(lambda: _plot_examples(workdir, cache, plotted, val_splits))
    return results


def _list_unseen(dataset: Dataset, seen_classes: Iterable[Sequence[str]]) -> list[str]:
    """Returns the classes of `dataset` that have no synonym in common with `seen_classes`."""
    seen_names = {normalize_name(name) for group in seen_classes for name in group}
    groups = (group for group in dataset.vocabulary.classes if not is_background(group))
    return [group[0] for group in groups if seen_names.isdisjoint(map(normalize_name, group))]


def _plot_scores(config: ConfigDict, workdir: Path, scores: Mapping[tuple, dict]) -> None:
    from ovs_jax.experiments.plots import plot_histograms, plot_lines

    seed = config.seeds[0]
    rules = {x.removeprefix("interpolation, "): scores["main", x, seed] for x in (PAPER, DEFAULT)}
    plot_histograms(workdir / "weights.png", rules)
    for domain in config.domains if "sweep" in config.tables else ():
        points = [scores["sweep", f"{domain}, λ = {x:g}", seed] for x in config.sweep]
        names = scores["main", BASE, seed]
        curves = {name: [get_primary_metric(x[name]) for x in points] for name in names}
        path = common.get_plot_path(workdir, f"sweep_{domain}")
        plot_lines(path, config.sweep, curves, f"λ of {domain}", "score", x_scale="linear")


def _plot_examples(
    workdir: Path, cache: FeatureCache, mixtures: dict[str, Any], datasets: Mapping[str, Dataset]
) -> None:
    from ovs_jax.experiments.plots import plot_examples

    for name, dataset in datasets.items():
        plot_examples(common.get_plot_path(workdir, f"{name}_examples"), cache, mixtures, dataset)
