"""The per-user cache, content hashes and atomic writes."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs

from ovs_jax.core.errors import UserError
from ovs_jax.core.paths import to_local_path
from ovs_jax.core.types import PyTree

CACHE_VARIABLE = "OVS_CACHE"


def get_cache_directory(name: str) -> Path:
    """Returns a subdirectory of the user's cache. It is private, since it may hold programs."""
    root = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("ovs_jax")
    directory = to_local_path(root, CACHE_VARIABLE) / name
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache directory {directory}: {error.strerror}. "
            f"Set {CACHE_VARIABLE} to a writable directory."
        ) from error
    return directory


@contextlib.contextmanager
def create_temporary_directory(name: str) -> Iterator[Path]:
    """Yields a temporary directory in the cache, since the system's is often in memory.

    It is locked while in use, so the unlocked directories of killed runs can be removed.
    """
    import filelock

    root = get_cache_directory(name)
    for stale in root.glob("[0-9a-f]" * 32 + "/"):  # `OVS_CACHE` may also hold a user's files.
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(f"{stale}.lock", timeout=0):
            shutil.rmtree(stale, ignore_errors=True)
    directory = root / uuid.uuid4().hex
    with filelock.FileLock(f"{directory}.lock"):
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)
    Path(f"{directory}.lock").unlink(missing_ok=True)


def hash_values(*values: object) -> str:
    """Returns a stable 32-digit hash. Values other than bytes are hashed by their repr."""
    encoded = (x if isinstance(x, bytes) else repr(x).encode() for x in values)
    return hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in encoded)).hexdigest()[:32]


def hash_arrays(tree: PyTree, stored_keys: Mapping[str, str] = {}) -> str:
    """Hashes the paths, shapes and bytes of `tree`, with field names mapped by `stored_keys`."""

    def format_key(key: Any) -> str:
        is_field = isinstance(key, jax.tree_util.GetAttrKey)
        return f".{stored_keys.get(key.name, key.name)}" if is_field else str(key)

    values: list[object] = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        values += "".join(map(format_key, path)), np.shape(leaf), np.asarray(leaf).tobytes()
    return hash_values(*values)


def _create_temporary_path(path: Path) -> Path:
    """Returns an unused hidden sibling of `path`, from which a rename to `path` is atomic."""
    return path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _create_temporary_path(path)
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """`atomic_file` for a directory. It fails unless `path` is absent or empty at the end."""
    temporary_path = _create_temporary_path(path := path.resolve())
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
        if path.is_dir():
            path.rmdir()
        temporary_path.rename(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=1) + "\n")
