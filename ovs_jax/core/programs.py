"""A bounded in-memory cache of compiled programs, and a disk cache of their traces.

JAX's persistent cache avoids compiling a program again, but not the seconds of tracing it.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib.metadata
import os
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export
from jax.sharding import Mesh

from ovs_jax.core import device
from ovs_jax.core.checksums import read_entry, write_entry
from ovs_jax.core.distributed import sharding
from ovs_jax.core.files import get_cache_directory, hash_values
from ovs_jax.core.types import PyTree

_LIBRARIES = "jax", "jaxlib", "flax", "numpy"
_MAX_PROGRAM_COUNT = 32


class ProgramCache:
    """Compiles a function for each set of shapes, and evicts the least recently used program.

    A jitted function never releases a program, and each takes device memory or memory maps.
    """

    def __init__(self, create_function: Callable[..., Callable[..., PyTree]]) -> None:
        @functools.lru_cache(_MAX_PROGRAM_COUNT)
        def create_program(settings: tuple[Hashable, ...], *signature: Hashable) -> Any:
            function = create_function(*settings)
            # JAX keeps programs for as long as the function object lives, so this one is new.
            return device.jit(functools.wraps(function)(lambda *x: function(*x)))

        self._create_program, self._lock = create_program, threading.Lock()

    def __call__(self, settings: tuple[Hashable, ...], *arguments: PyTree) -> PyTree:
        """Runs `create_function(*settings)` on `arguments`."""
        return self.get_program(settings, *arguments)(*arguments)

    def get_program(self, settings: tuple[Hashable, ...], *arguments: PyTree) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        with self._lock:
            return self._create_program(settings, device.target.value, tree, *map(np.shape, leaves))


def compile_per_device(step: Callable[..., PyTree], trace_key: object = None) -> ProgramCache:
    """Compiles `step(*settings, shared, batch)`, as `call((mesh, *settings), shared, batch)`.

    `step` receives one device's shard of `batch`. A `trace_key` enables `cache_trace`, and must
    include everything that `step` depends on other than its arguments.
    """

    def create_function(mesh: Mesh, *settings: Hashable) -> Callable[..., PyTree]:
        function = sharding.map_devices(functools.wraps(step)(lambda *x: step(*settings, *x)), mesh)
        if trace_key is None:
            return function
        return cache_trace(function, (step.__qualname__, trace_key, mesh.size, settings))

    return ProgramCache(create_function)


def register_outputs(*record_types: type) -> None:
    """Lets `cache_trace` functions return these named tuples."""
    for cls in record_types:
        export.register_namedtuple_serialization(cls, serialized_name=f"ovs_jax.{cls.__name__}")


@functools.cache
def _hash_code() -> str:
    """Hashes this package's source files and the versions of `_LIBRARIES`."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hash_values(*sources, *map(importlib.metadata.version, _LIBRARIES))


class _OpaqueSettingError(Exception):
    """A setting whose behavior can differ between two values with the same description."""


def _get_import_name(value: Any) -> str:
    """Returns the name of a module-level class or function whose code `_hash_code` covers."""
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")
    is_versioned = module.partition(".")[0] in ("ovs_jax", "builtins", *_LIBRARIES)
    if not is_versioned or getattr(sys.modules.get(module), name, None) is not value:
        raise _OpaqueSettingError
    return f"{module}.{name}"


def _describe_setting(value: Any) -> object:
    """Returns plain values whose repr identifies `value` across processes."""
    if value is None or isinstance(value, str | bytes | int | float | np.generic | np.dtype):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return _get_import_name(type(value)), value.name
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [getattr(value, field.name) for field in dataclasses.fields(value)]
        if not callable(value) and type(value).__bases__ == (object,):  # It overrides no method.
            return repr(type(value)), list(map(_describe_setting, items))
    elif isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, set | frozenset):
        items = sorted(value, key=repr)
    elif isinstance(value, tuple | list):
        items = list(value)
    else:
        return _get_import_name(value)
    return _get_import_name(type(value)), list(map(_describe_setting, items))


def cache_trace(function: Callable[..., PyTree], settings: object) -> Callable[..., PyTree]:
    """Returns an equivalent of `function` whose trace is stored in the user's cache.

    Args:
        function: A function of this package. Named tuples in its result need `register_outputs`.
        settings: Everything that it depends on other than argument shapes. If they include a
            user's function, subclass or closure, whose code may change, the trace is not stored.
    """
    if not device.is_cpu():  # `jax.export` rejects cuDNN's custom calls.
        return function
    try:
        description = _describe_setting(settings)
    except _OpaqueSettingError:
        return function

    @functools.wraps(function)
    def call(*arguments: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(arguments)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        jax_config = sorted(jax.config.values.items())
        key = hash_values(_hash_code(), description, str(tree), shapes, jax_config)
        path = get_cache_directory("programs") / key
        if (program := read_entry(path)) is None:
            flat_function = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
            program = bytes(export.export(flat_function)(*shapes).serialize())
            with contextlib.suppress(OSError):  # A full or read-only cache only costs time.
                write_entry(path, program)
        return export.deserialize(bytearray(program)).call(*leaves)

    return call
