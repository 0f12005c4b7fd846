"""The working directory of a resumable run."""

import contextlib
import importlib.metadata
import json
import platform
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
from flax import traverse_util

from ovs_jax.core import ownership
from ovs_jax.core.distributed import processes
from ovs_jax.core.errors import UserError, format_list
from ovs_jax.core.files import write_json
from ovs_jax.core.paths import reject_urls
from ovs_jax.core.version import __version__

SAVE_SECONDS = 60.0

_PROGRESS_NAMES = "checkpoint.safetensors", "domains", "scores", "training"
_IGNORED_SETTINGS = "batch_size", "layout", "predictions"
"""Settings that may change when a run resumes, since no result depends on them."""

_LIBRARIES = "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "pillow"


@contextlib.contextmanager
def lock_workdir(
    workdir: Path, settings: dict[str, Any], outputs: Iterable[Path] = ()
) -> Iterator[None]:
    """Locks `workdir` for one run, and records the run's settings and library versions.

    Raises a `UserError` if `workdir` is locked, or holds progress from different `settings`.

    Args:
        workdir: A directory that all processes share.
        settings: Everything that the results depend on, with the type of run as "experiment".
        outputs: The reports and plots to be written. Each must be absent or an earlier run's.
    """
    import filelock

    reject_urls(workdir, "workdir")
    settings = json.loads(json.dumps(settings, default=str))
    config_path = workdir / ownership.WORKDIR_CONFIG
    versions_path = workdir / ownership.WORKDIR_VERSIONS
    lock, run_id_path = filelock.FileLock(workdir / ".lock", timeout=0), workdir / ".start"

    def start_run() -> str:
        _check_settings(workdir, settings)
        paths = [config_path, versions_path, *outputs]
        hidden_paths = [] if ownership.is_workdir(workdir) else [Path(lock.lock_file), run_id_path]
        ownership.check_replaceable(paths + hidden_paths, ownership.OutputKind.WORKDIR)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise UserError(f"Another run is using {workdir}. Wait, or choose another.") from error
        with versions_path.open("a") as file:  # Written first, since it identifies a workdir.
            print(json.dumps(_get_versions()), file=file)
        write_json(config_path, settings)
        run_id_path.write_text(run_id := uuid.uuid4().hex)
        return run_id

    try:
        run_id = processes.run_on_primary_host(start_run)
        is_visible = run_id_path.exists() and run_id_path.read_text() == run_id
        if not all(processes.all_gather(is_visible)):
            raise UserError(f"Not every process can read {workdir}. Use a shared file system.")
        yield
    finally:
        lock.release()


def _check_settings(workdir: Path, settings: dict[str, Any]) -> None:
    path, hint = workdir / ownership.WORKDIR_CONFIG, "Choose another --workdir."
    has_progress = any((workdir / name).exists() for name in _PROGRESS_NAMES)
    if not (has_progress or path.exists()):
        return
    try:
        stored = json.loads(path.read_bytes())
        stored["experiment"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{workdir} is not a workdir, and holds something else. {hint}") from error
    old, new = map(traverse_util.flatten_dict, (stored, settings))
    # Only shared keys are compared, since new releases add settings.
    compared_keys = (stored.keys() & settings.keys()).difference(_IGNORED_SETTINGS)
    changes = format_list(
        f"{'.'.join(key)} was {old.get(key)!r}"
        for key in new | old
        if key[0] in compared_keys and old.get(key) != new.get(key)
    )
    if changes and has_progress:
        raise UserError(f"{workdir} holds a run with other settings: {changes}. {hint}")


def _get_versions() -> dict[str, Any]:
    return {
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "ovs_jax": __version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        "processes": jax.process_count(),
        "devices": jax.device_count(),
        "device": jax.local_devices()[0].device_kind,
    }


class SaveTimer:
    """Reports when `SAVE_SECONDS` have passed since the last reset."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._start_time = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._start_time >= SAVE_SECONDS
