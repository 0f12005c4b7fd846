"""The stored formats of a domain: `domain.json`, and the Orbax checkpoint that it names.

Each format adds optional keys to the previous one, so one reader serves all of them.
"""

import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from ovs_jax.adaptation.compression import count_bytes, decompress_delta
from ovs_jax.adaptation.routing.density import Densities, Embeddings
from ovs_jax.adaptation.routing.support import SupportEstimator
from ovs_jax.adaptation.solvers.interface import SufficientStatistics
from ovs_jax.adaptation.solvers.presence import PresenceGate
from ovs_jax.adaptation.solvers.projection import Projection
from ovs_jax.adaptation.stored_keys import from_stored, to_stored
from ovs_jax.core.errors import UserError, summarize_error
from ovs_jax.core.files import atomic_directory, hash_values, write_json
from ovs_jax.core.ownership import DOMAIN_ARRAYS, DOMAIN_INDEX, OutputKind, check_replaceable
from ovs_jax.core.paths import check_writable_directory

if TYPE_CHECKING:
    from ovs_jax.adaptation.domain import Domain

FORMAT_VERSION = 3


def check_destination(directory: Path, *, overwrite: bool) -> None:
    """Raises a `UserError` if saving to `directory` would fail or lose files. Call it early."""
    target = directory.resolve()
    if (target / DOMAIN_INDEX).is_file():
        # A damaged index is recognized by the arrays beside it.
        if not any(DOMAIN_ARRAYS.fullmatch(path.name) for path in target.iterdir()):
            check_replaceable([directory / DOMAIN_INDEX], OutputKind.DOMAIN)
        if not overwrite:
            raise UserError(
                f"{directory} already holds a domain. Choose another directory, or replace it with "
                "--overwrite (overwrite=True in Python)."
            )
    elif target.exists() and not (target.is_dir() and all(map(_is_partial, target.iterdir()))):
        raise UserError(f"{directory} exists and is not a domain. Choose a new directory.")
    check_writable_directory(directory)


def write_domain(domain: "Domain", directory: Path) -> None:
    """Writes the arrays to a new subdirectory, then commits by replacing the index."""
    projection, old_path = domain.projection, _get_arrays_path(directory)
    arrays = {
        "embeddings": to_stored(domain.embeddings),
        "densities": domain.densities.to_arrays(),
        "territory": to_stored(domain.support),
        "delta": None if domain.compressed_delta else domain.delta,
        "packed": domain.compressed_delta,
        "projection": projection
        and {"read": projection.down_projection, "write": projection.up_projection},
        "presence": projection and projection.presence and to_stored(projection.presence),
        "sums": domain.statistics and to_stored(domain.statistics),
    }
    with (contextlib.nullcontext if directory.exists() else atomic_directory)(directory) as root:
        _write_files(root, domain, arrays)
    if old_path:
        shutil.rmtree(old_path, ignore_errors=True)


def _write_files(directory: Path, domain: "Domain", arrays: dict[str, Any]) -> None:
    # Checked first: after a failed write, Orbax's threads continue to print tracebacks.
    if shutil.disk_usage(directory).free < (size := count_bytes(arrays) + 2**20):
        raise OSError(f"The disk of {directory.parent} is full. The domain needs {size >> 20} MB.")
    path = directory / f"arrays-{uuid.uuid4().hex[:8]}"
    try:
        with _create_checkpointer() as checkpointer:
            checkpointer.save(path, arrays)
        (path / "commit_success.txt").write_bytes(b"")  # Orbax records the absolute path there.
        index = {
            "format_version": FORMAT_VERSION,
            "model": domain.model,
            "fingerprint": domain.fingerprint,
            "classes": domain.classes,
            "report": domain.report,
            "arrays": path.name,
            "checksums": _compute_checksums(path),
        }
        write_json(directory / DOMAIN_INDEX, index)
    except ValueError as error:  # Orbax raises it for a failed write.
        reason = summarize_error(error)
        raise OSError(f"Cannot write {directory} ({reason}). Is the disk full?") from error
    finally:
        if _get_arrays_path(directory) != path:
            for partial_path in directory.glob(f"{path.name}*"):
                shutil.rmtree(partial_path, ignore_errors=True)


def read_domain_fields(directory: Path) -> tuple[Any, ...]:
    """Returns the fields of the `Domain` that is stored in `directory`, in order."""
    if not (directory / DOMAIN_INDEX).is_file():
        problem = f"has no {DOMAIN_INDEX}" if directory.is_dir() else "is not a directory"
        raise UserError(f"{directory} {problem}. Pass the output of `ovs adapt` or `ovs finetune`.")
    try:
        index, arrays = _read_files(directory)
        projection, sums, compressed = map(arrays.get, ("projection", "sums", "packed"))
        gate = from_stored(PresenceGate, arrays["presence"]) if arrays.get("presence") else None
        return (
            Path(os.path.abspath(directory)).name,
            index["model"],
            index["fingerprint"],
            tuple(map(tuple, index["classes"])),
            index["report"],
            from_stored(Embeddings, arrays["embeddings"]),
            Densities.from_arrays(arrays["densities"]),
            from_stored(SupportEstimator, arrays["territory"]),
            decompress_delta(compressed) if compressed else arrays["delta"],
            Projection(projection["read"], projection["write"], gate) if projection else None,
            from_stored(SufficientStatistics, sums) if sums else None,
            compressed,
        )
    except UserError:
        raise
    except Exception as error:  # Orbax raises plain exceptions for damaged files.
        reason = summarize_error(error)
        raise UserError(f"The domain {directory} is damaged ({reason}). Copy it again.") from error


def _read_files(directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    index = json.loads((directory / DOMAIN_INDEX).read_bytes())
    if index["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{directory} has format {index['format_version']}, and this ovs_jax reads up to "
            f"{FORMAT_VERSION}. Upgrade ovs_jax."
        )
    if (path := _get_arrays_path(directory.resolve())) is None:
        raise ValueError("its index names no array directory")
    # Checked first: after a failed read, Orbax's threads continue to print tracebacks.
    if not index["checksums"].items() <= _compute_checksums(path).items():
        raise ValueError("its files do not match their checksums")
    with _create_checkpointer() as checkpointer:
        return index, checkpointer.restore(path)


def _create_checkpointer() -> Any:
    """Returns a single-process checkpointer. Orbax's default waits for the other processes."""
    import orbax.checkpoint as ocp

    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(index, {index}, f"process_{index}")
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _compute_checksums(directory: Path) -> dict[str, str]:
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return {x.relative_to(directory).as_posix(): hash_values(x.read_bytes()) for x in paths}


def _get_arrays_path(directory: Path) -> Path | None:
    """Returns the array directory that the index names, or None without a valid index."""
    try:
        name = json.loads((directory / DOMAIN_INDEX).read_bytes())["arrays"]
        return directory / name if DOMAIN_ARRAYS.fullmatch(name) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _is_partial(path: Path) -> bool:
    """Returns whether `path` was left by an interrupted save."""
    return bool(DOMAIN_ARRAYS.match(path.name)) or path.match(".*.partial.json")
