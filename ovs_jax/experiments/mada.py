"""The analyses of the MADA paper, for both closed-form solvers."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.solvers.mada import Mada
from ovs_jax.core.distributed.processes import run_on_primary_host
from ovs_jax.data.dataset import Dataset
from ovs_jax.experiments import common
from ovs_jax.experiments.markdown import format_table
from ovs_jax.experiments.published import format_published_comparison
from ovs_jax.experiments.rows import BASE, Row, RowFactory, evaluate_rows
from ovs_jax.experiments.timing import time_solves
from ovs_jax.training.closed_form.adapt import adapt
from ovs_jax.training.closed_form.hyperparameters import METHODS
from ovs_jax.training.closed_form.statistics import accumulate_statistics
from ovs_jax.training.inputs.feature_cache import FeatureCache

_log = logging.getLogger(__name__)

_SWEEP_KEYS = {"ridge": "strength", "mada": "mu1"}


class Run(NamedTuple):
    """A solve and its routing. The field names are keys of `results.json`."""

    domain: str
    method: str
    shots: int
    seed: int
    size: float | None = None  # The swept hyperparameter; None to cross-validate it.
    always_on: bool = False  # λ = 1 instead of the default router.


def run(config: ConfigDict, workdir: Path) -> dict[str, Any]:
    """Writes `results.json`, `results.md` and the plots, and prints the tables."""
    common.require_plotting()
    names = *config.domains, *config.others
    train_splits = {name: common.open_split(config, name, "train") for name in config.domains}
    val_splits = {name: common.open_split(config, name, "val", config.images) for name in names}
    model = common.load_model(config)
    plot_names = ["shots", "solve_time", *_SWEEP_KEYS.values()]
    plot_names += [f"{name}_{kind}" for name in config.domains for kind in ("examples", "tsne")]
    main = [Run(d, m, config.main_shots, config.seeds[0]) for d in config.domains for m in METHODS]
    curve = [x._replace(shots=n, seed=s) for x in main for n in config.shots for s in config.seeds]
    sweep = [x._replace(size=size) for x in main for size in config[_SWEEP_KEYS[x.method]]]
    always_on = [x._replace(always_on=True) for x in main]

    with common.open_run(config, workdir, model.describe(), train_splits, val_splits, plot_names):
        engine = model.engine
        cache = FeatureCache(engine, workdir / "features", config.batch_size or None)
        factory = RowFactory(engine, model.mixture.decoder, {})

        def solve(run: Run) -> Domain:
            domain = adapt(
                engine,
                model.base,
                train_splits[run.domain],
                shots=run.shots,
                method=run.method,
                settings={} if run.size is None else {_SWEEP_KEYS[run.method]: run.size},
                seed=run.seed,
                batch_size=cache.batch_size,
                encode=cache.encode,
            )
            _log.info("%s, %s, %d shots, seed %d: %s", *run[:4], domain.report["settings"])
            return dataclasses.replace(domain, statistics=None)

        rows, reports = {}, {}
        for x in dict.fromkeys((*main, *curve, *sweep, *always_on)):
            directory = common.get_subdirectory(workdir / "domains", "_".join(map(str, x[:5])))
            domain = common.load_or_create_domain(directory, functools.partial(solve, x))
            domain = dataclasses.replace(domain, projection=engine.shard_params(domain.projection))
            row = factory.create_row([domain], {domain.name: 1.0} if x.always_on else None)
            rows[x], reports[x] = Row(row.mixture), domain.report

        miou: dict[Any, dict[str, float]] = {x: {} for x in (BASE, *curve, *sweep, *always_on)}
        for name, dataset in val_splits.items():
            runs = always_on + ([x for x in curve + sweep if x.domain == name] or curve)
            table = {BASE: Row(model.mixture)} | {x: rows[x] for x in runs}
            for key, entry in evaluate_rows(cache, table, name, dataset, workdir).items():
                miou[key][name] = entry["miou"]

        base = miou.pop(BASE)
        solve_ms = time_solves(engine, model.base.decoder, config.shots)
        tables = _build_tables(config, base, miou)
        tables["solve_time"] = _Table("solve time, ms", config.shots, solve_ms, digits=2)
        parts = [format_table(*table) for table in tables.values()]
        if config.get("published"):
            measured = {
                title: {name: {"miou": x} for name, x in zip(base, values, strict=True)}
                for title, values in tables["always_on"].rows.items()
            }
            parts += format_published_comparison(config.published, measured)
        records = [x._asdict() | {"miou": miou[x], "report": reports[x]} for x in miou]
        results = {"base": base, "runs": records, "solve_ms": solve_ms}
        common.write_report(workdir, results, "\n\n".join(parts))

        run_on_primary_host(lambda: _plot_tables(workdir, tables))
        for name in config.domains:
            mixtures: dict[str, Any] = {"before": model.mixture}
            mixtures |= {x.method: rows[x].mixture for x in main if x.domain == name}
            _plot_domain(workdir, name, val_splits[name], cache, mixtures)
    return results


class _Table(NamedTuple):
    title: str
    columns: list[Any]
    rows: dict[str, list[float]]
    digits: int = 1


def _build_tables(
    config: ConfigDict, base: dict[str, float], miou: dict[Run, dict[str, float]]
) -> dict[str, _Table]:
    def list_gains(name: str, method: str, shots: int) -> list[float]:
        runs = (Run(x, method, shots, seed) for x in config.domains for seed in config.seeds)
        return [miou[x][name] - base[name] for x in runs if name in miou[x]]

    def tabulate_shots(title: str, names: list[str], reduce: Any, digits: int) -> _Table:
        rows = {
            f"{name}, {method}": [float(reduce(list_gains(name, method, n))) for n in config.shots]
            for method in METHODS
            for name in names
        }
        return _Table(title, config.shots, rows, digits)

    tables = {
        "shots": tabulate_shots("mean mIoU gain, by shots", config.domains, np.mean, 1),
        "worst": tabulate_shots("minimum gain of any run, by shots", list(base), np.min, 2),
    }
    for method, key in _SWEEP_KEYS.items():
        rows = {}
        for name in config.domains:
            runs = (Run(name, method, config.main_shots, config.seeds[0], x) for x in config[key])
            rows[name] = [miou[x][name] - base[name] for x in runs]
        tables[key] = _Table(f"{method}: mIoU gain, by {key}", config[key], rows)
    rows = {f"{x.domain}, {x.method}": list(miou[x].values()) for x in miou if x.always_on}
    tables["always_on"] = _Table("mIoU, always on", list(base), {BASE: list(base.values())} | rows)
    return tables


def _plot_tables(workdir: Path, tables: dict[str, _Table]) -> None:
    from ovs_jax.experiments.plots import plot_lines

    for name in ("shots", "solve_time", *_SWEEP_KEYS.values()):
        labels = ("shots", "milliseconds") if name == "solve_time" else (name, "mIoU gain")
        table = tables[name]
        plot_lines(common.get_plot_path(workdir, name), table.columns, table.rows, *labels)


def _plot_domain(
    workdir: Path, name: str, dataset: Dataset, cache: FeatureCache, mixtures: dict[str, Any]
) -> None:
    from ovs_jax.experiments.plots import plot_embeddings, plot_examples

    path = common.get_plot_path(workdir, f"{name}_examples")
    run_on_primary_host(lambda: plot_examples(path, cache, mixtures, dataset))
    dataset = dataset.drop_background()
    arguments = cache.engine, mixtures["before"], dataset, Mada.get_fallback_config(1)
    folds, _ = accumulate_statistics(
        *arguments, seed=0, batch_size=cache.batch_size, encode=cache.encode_large_dataset
    )
    samples = [x for fold in folds for x in fold.samples]
    path = common.get_plot_path(workdir, f"{name}_tsne")
    run_on_primary_host(lambda: plot_embeddings(path, mixtures, dataset.vocabulary.names, samples))
