"""Evaluates any model, with any domains, on several datasets."""

import logging
import math
import urllib.parse
from pathlib import Path

from ml_collections import ConfigDict

from ovs_jax.adaptation.routing.routers import parse_routing
from ovs_jax.core.errors import UserError
from ovs_jax.core.files import hash_values
from ovs_jax.experiments.common import load_model, open_run, open_split, write_report
from ovs_jax.experiments.markdown import format_table
from ovs_jax.metrics.scorer import METRIC_TITLES, Scores

_log = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: Path) -> dict[str, Scores]:
    """Writes each dataset's scores to `results.json` and `results.md`, and prints the table."""
    datasets = {name: open_split(config, name, "val", config.images) for name in config.sets}
    if not datasets:
        raise UserError("config.sets is empty. List at least one directory of config.data_root.")
    model = load_model(config, domains=config.domains, routing=parse_routing(config.routing))
    results: dict[str, Scores] = {}
    with open_run(config, workdir, model.describe(), {}, datasets):
        for name, dataset in datasets.items():
            _log.info("Scoring %s", name)
            tasks = [x for x in config.tasks if x == "semantic" or dataset.has_instances]
            has_objects = set(tasks or dataset.protocol.tasks) != {"semantic"}
            predictions = workdir / "predictions" / urllib.parse.quote(name, safe="")
            results[name] = model.evaluate(
                dataset,
                tasks=tasks or config.tasks or None,
                tile=config.tile or None,
                batch_size=config.batch_size or None,
                workdir=workdir / "scores" / hash_values(name),
                predictions=predictions if config.get("predictions") and has_objects else None,
            )
        keys = [key for key in METRIC_TITLES if any(key in x for x in results.values())]
        columns = [METRIC_TITLES[key] for key in keys] + [f"λ {name}, %" for name in model.domains]
        rows = {
            name: [x.get(key, math.nan) for key in keys] + [100 * w for w in x["weights"].values()]
            for name, x in results.items()
        }
        write_report(workdir, results, format_table("set", columns, rows))
    return results
