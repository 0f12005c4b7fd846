"""The settings that identify a resumable `Segmenter` job in its workdir."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.files import hash_values
from ovs_jax.core.workdir import lock_workdir
from ovs_jax.data.checks import compute_fingerprint
from ovs_jax.data.dataset import Dataset
from ovs_jax.models.interface import Family


def describe_base_model(base: Checkpoint, family: Family) -> dict[str, Any]:
    options = dataclasses.asdict(family.options)
    if (path := Path(options["seen_classes"] or "")).is_file():
        options["seen_classes"] = hash_values(path.read_bytes())
    return {"model": base.model, "fingerprint": base.fingerprint, "options": options}


def lock_job_workdir(
    workdir: Path | None, job: str, dataset: Dataset, get_settings: Callable[[], dict[str, Any]]
) -> contextlib.AbstractContextManager[None]:
    """Locks `workdir` for `job`. Without a workdir, neither the data nor the model is hashed."""
    if not workdir:
        return contextlib.nullcontext()
    identity = {"experiment": job, "data": compute_fingerprint(dataset)}
    return lock_workdir(workdir, identity | get_settings())
