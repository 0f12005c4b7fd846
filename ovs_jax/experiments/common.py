"""Config and workdir handling that all experiments share."""

import contextlib
import importlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ovs_jax.adaptation.domain import Domain
from ovs_jax.api.loading import load
from ovs_jax.api.segmenter import Segmenter
from ovs_jax.core.distributed import processes
from ovs_jax.core.errors import UserError
from ovs_jax.core.files import write_json, write_text
from ovs_jax.core.paths import reject_urls
from ovs_jax.core.workdir import lock_workdir
from ovs_jax.data.checks import check_dataset, check_scorable_labels, compute_fingerprint
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.fcclip_vocabularies import read_classes
from ovs_jax.data.opening import open_dataset

_log = logging.getLogger(__name__)

_OPTIONS = "checkpoint", "dtype", "exact", "short_edge", "long_edge", "seen_classes", "source_file"


def load_model(config: ConfigDict, **options: Any) -> Segmenter:
    """Loads `config.model`. Configs do not use None, so an empty value selects the default."""
    options |= {name.removesuffix("_file"): config[name] for name in _OPTIONS if config.get(name)}
    return load(config.model, **config.get("layout", {}), **options)


def get_dataset_options(config: ConfigDict, name: str) -> Mapping[str, Any]:
    """Returns `config.options[name]`: any of `folder`, `format`, `classes` and `tasks`."""
    return dict(config.get("options", {}).items()).get(name, {})


def open_split(
    config: ConfigDict, name: str, purpose: str, max_images: int = 0, seed: int = 0
) -> Dataset:
    """Opens and checks a "train" or "val" split, subsampled to `max_images` unless that is 0."""
    reject_urls(config.to_dict(), "config")
    options = get_dataset_options(config, name)
    path = Path(config.data_root, options.get("folder", name))
    classes = read_classes(options["classes"]) if options.get("classes") else None
    dataset = open_dataset(path, format=options.get("format"), classes=classes, purpose=purpose)
    for note in dataset.notes:
        _log.info("%s: %s", name, note)
    dataset = check_dataset(dataset.draw(max_images, seed) if max_images else dataset)
    if purpose == "val" and "semantic" in options.get("tasks", dataset.protocol.tasks):
        check_scorable_labels(dataset)
    return dataset


def require_plotting() -> None:
    try:
        importlib.import_module("ovs_jax.experiments.plots")
    except ImportError as error:
        raise UserError(f'Plots require {error.name}. Run: pip install ".[plots]"') from error


@contextlib.contextmanager
def open_run(
    config: ConfigDict,
    workdir: Path,
    model: Mapping[str, Any],
    train_splits: Mapping[str, Dataset],
    val_splits: Mapping[str, Dataset],
    plot_names: Iterable[str] = (),
) -> Iterator[None]:
    """Locks `workdir`, and records `config`, the description `model` and the data's fingerprints.

    `plot_names` are the names that the run will pass to `get_plot_path`.
    """
    for name, train in train_splits.items():
        val = val_splits.get(name)
        if val is not None and (train.name, train.split) == (val.name, val.split):
            raise UserError(f"{train.name} has only one split; it needs a train and a val split.")
    splits = {**val_splits, **{f"{name}/train": x for name, x in train_splits.items()}}
    resolved = {"model": model, "data": {k: compute_fingerprint(x) for k, x in splits.items()}}
    settings = config.to_dict() | {"fingerprint": model.get("fingerprint"), "resolved": resolved}
    outputs = [workdir / "results.json", workdir / "results.md"] if val_splits else []
    outputs += [get_plot_path(workdir, name) for name in plot_names]
    with lock_workdir(workdir, settings, outputs):
        yield
        processes.all_gather(None)  # No process may exit before all have finished.


def escape_name(name: str) -> str:
    """Returns a dataset's `name`, which may be a path, as a single file name."""
    escaped = name.replace("/", "%2F").replace("\\", "%5C")
    return escaped if escaped.strip(".") else escaped.replace(".", "%2E")


def get_subdirectory(directory: Path, name: str) -> Path:
    """Returns `directory / name`, with `name` escaped if it would resolve outside `directory`."""
    is_outside = Path(name).anchor or ".." in Path(name).parts
    return directory / (escape_name(name) if is_outside else name)


def get_plot_path(workdir: Path, name: str) -> Path:
    return workdir / f"{escape_name(name)}.png"


def load_or_create_domain(directory: Path, create_domain: Callable[[], Domain]) -> Domain:
    """Loads the domain in `directory`, after creating and saving it if it does not exist."""
    if not processes.run_on_primary_host(directory.exists):
        domain = create_domain()
        processes.run_on_primary_host(lambda: str(domain.save(directory)))
    return Domain.load(directory)


def write_report(workdir: Path, results: dict[str, Any], markdown: str) -> None:
    """Writes `results.json` and `results.md`, and prints the latter."""

    def write_files() -> None:
        write_json(workdir / "results.json", results)
        write_text(workdir / "results.md", markdown + "\n")
        print(markdown, flush=True)

    processes.run_on_primary_host(write_files)
