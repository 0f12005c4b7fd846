"""JAX's persistent compilation cache, with checksums.

JAX writes an entry non-atomically and without a checksum, and never replaces an existing one. So
each entry gets a checksum record after its compilation, and entries that do not match are deleted
before JAX reads them.
"""

import contextlib
import threading
from pathlib import Path

import jax

from ovs_jax.core.checksums import get_record_path, is_intact, record_checksum
from ovs_jax.core.files import get_cache_directory

_ENTRY_PATTERN = "*-cache"


class _CompilationCache(threading.local):
    """Listens to JAX's events. `_is_writing` is per thread, as a compilation is."""

    def __init__(self, directory: Path) -> None:
        self.directory, self._is_writing = directory, False

    def delete_damaged_entries(self) -> None:
        for path in self.directory.glob(_ENTRY_PATTERN):
            if not is_intact(path):
                with contextlib.suppress(OSError):
                    get_record_path(path).unlink(missing_ok=True)
                    path.unlink()

    def handle_event(self, event: str, **_: object) -> None:
        """JAX reports a miss directly before it writes an entry."""
        self._is_writing |= event == "/jax/compilation_cache/cache_misses"

    def handle_duration(self, event: str, duration_secs: float, **_: object) -> None:
        """JAX reports a compilation's duration after it has written the entry."""
        if self._is_writing and event == "/jax/core/compile/backend_compile_duration":
            self._is_writing = False
            for path in self.directory.glob(_ENTRY_PATTERN):
                with contextlib.suppress(OSError):  # Another process may have deleted the entry.
                    if not get_record_path(path).exists():
                        record_checksum(path)


_cache: _CompilationCache | None = None


def cache_compilations() -> None:
    """Enables the cache and deletes its damaged entries, unless the user has configured JAX's."""
    global _cache
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _cache = _CompilationCache(get_cache_directory("compiled"))
        jax.config.update("jax_compilation_cache_dir", str(_cache.directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        jax.monitoring.register_event_listener(_cache.handle_event)
        jax.monitoring.register_event_duration_secs_listener(_cache.handle_duration)
    if _cache:
        _cache.delete_damaged_entries()
