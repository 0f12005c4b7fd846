"""Runs an experiment: `python -m ovs_jax.main --config configs/NAME.py --workdir DIR`.

Override any config value with `--config.key=value`.
"""

import itertools
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags
from ml_collections import config_flags

from ovs_jax.cli import run_guarded
from ovs_jax.core.distributed import processes
from ovs_jax.core.errors import create_unknown_name_error
from ovs_jax.core.paths import reject_urls
from ovs_jax.core.progress import log_above_bars
from ovs_jax.experiments import continual, evaluate, mada, train_source
from ovs_jax.experiments.study import run as study
from ovs_jax.processes import join

EXPERIMENTS = {
    "continual": continual,
    "evaluate": evaluate,
    "mada": mada,
    "study": study,
    "train_source": train_source,
}

_CONFIG = config_flags.DEFINE_config_file("config", help_string="A config file, as in configs/.")
_WORKDIR = flags.DEFINE_string("workdir", None, "The output directory.", required=True)
_CLUSTER = (
    flags.DEFINE_string("coordinator", None, "HOST:PORT of process 0, for a multi-process run."),
    flags.DEFINE_integer("processes", None, "The number of processes."),
    flags.DEFINE_integer("process_id", None, "The index of this process, from 0."),
)
_DETECT = flags.DEFINE_bool("detect_cluster", False, "Let JAX detect the cluster, as on a TPU pod.")


def _run_experiment() -> None:
    config, workdir = _CONFIG.value, Path(_WORKDIR.value)
    if config.get("experiment") not in EXPERIMENTS:
        raise create_unknown_name_error("experiment", config.get("experiment"), EXPERIMENTS)
    reject_urls(config.to_dict(), "config")
    coordinator, count, index = _CLUSTER
    if _DETECT.value or any(flag.present for flag in _CLUSTER):
        join(coordinator.value, count.value, index.value, detect=_DETECT.value)
    if not processes.is_primary_host():
        logging.getLogger("ovs_jax").setLevel(logging.ERROR)
    EXPERIMENTS[config.experiment].run(config, workdir)


def main(argv: Sequence[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. Write --config.key=value.")
    logging.getLogger().setLevel(logging.WARNING)  # absl enables INFO logs of all libraries.
    logging.getLogger("absl").setLevel(logging.WARNING)
    log_above_bars()
    return run_guarded(_run_experiment)


def _reject_url_arguments(argv: Sequence[str]) -> None:
    """Rejects URLs before ml_collections opens `--config`."""
    for previous, argument in itertools.pairwise(argv):
        name, _, value = (
            argument.partition("=") if argument[:1] == "-" else (previous, "", argument)
        )
        reject_urls(value, name)


def _resolve_config_path(argv: Sequence[str]) -> list[str]:
    """Replaces configs/NAME.py, if it does not exist, by the copy in the installed package."""

    def resolve_argument(argument: str) -> str:
        match = re.fullmatch(r"(--config=)?(configs/\w+\.py)(:.*)?", argument)
        if not match or Path(match[2]).exists():
            return argument
        installed = Path(__file__).parent / match[2]
        return argument.replace(match[2], str(installed), 1) if installed.exists() else argument

    return list(map(resolve_argument, argv))


if __name__ == "__main__":
    if status := run_guarded(lambda: _reject_url_arguments(sys.argv)):
        sys.exit(status)
    sys.argv = _resolve_config_path(sys.argv)  # ml_collections reads sys.argv itself.
    flags.mark_flag_as_required("config")
    try:
        app.run(main)
    except (AttributeError, KeyError) as error:
        if flags.FLAGS.is_parsed():
            raise
        sys.exit(f"error: {error}")  # The message has the unknown key and the closest match.
