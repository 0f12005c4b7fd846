"""Detecting damaged cache entries with SHA-256.

An entry in this package's own format starts with its checksum. A file in another library's format
has a separate checksum record.
"""

import contextlib
import hashlib
import json
import time
from pathlib import Path

from ovs_jax.core.files import atomic_file

_CHECKSUM_SIZE = 32
_WRITEBACK_SECONDS = 60
"""A file that was changed more recently may not be on disk yet, so a crash could still zero it."""


def write_entry(path: Path, content: bytes) -> None:
    """Writes `content` and its checksum atomically."""
    with atomic_file(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(content).digest() + content)


def read_entry(path: Path) -> bytes | None:
    """Returns the content that `write_entry` wrote, or None if the entry is absent or damaged."""
    try:
        with path.open("rb") as file:
            checksum, content = file.read(_CHECKSUM_SIZE), file.read()
    except OSError:
        return None
    return content if hashlib.sha256(content).digest() == checksum else None


def get_record_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.checksum")


def record_checksum(path: Path, record_path: Path | None = None) -> None:
    """Records the current content of the file `path` as correct, for `is_intact`."""
    signature = _get_signature(path)
    _write_record(record_path or get_record_path(path), _hash_file(path), signature)


def is_intact(path: Path, record_path: Path | None = None, expected: str | None = None) -> bool:
    """Returns whether the file `path` has its recorded SHA-256 or, without a record, `expected`.

    The file is hashed only if its size or timestamps differ from those at the last verification,
    so a warm start does not hash gigabytes.
    """
    record_path = record_path or get_record_path(path)
    record = read_entry(record_path)
    checksum, recorded_signature = json.loads(record) if record else (expected, None)
    try:
        if (signature := _get_signature(path)) and signature == recorded_signature:
            return True
        if checksum is None or _hash_file(path) != checksum:
            return False
    except OSError:
        return False
    if signature or not record:
        with contextlib.suppress(OSError):  # A read-only cache is still valid.
            _write_record(record_path, checksum, signature)
    return True


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_signature(path: Path) -> list[int] | None:
    """Returns the size and timestamps, or None within `_WRITEBACK_SECONDS` of a change."""
    stat = path.stat()
    is_on_disk = time.time() - stat.st_ctime > _WRITEBACK_SECONDS
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] if is_on_disk else None


def _write_record(record_path: Path, checksum: str, signature: list[int] | None) -> None:
    write_entry(record_path, json.dumps([checksum, signature]).encode())
