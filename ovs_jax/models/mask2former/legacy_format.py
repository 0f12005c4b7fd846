"""Reads the non-zip format of `torch.save`, which `torch.load(weights_only=True)` rejects.

The file holds five pickles: a magic number, a format version, a description of the writer's
platform, the saved object, and a list of storage keys. Each key's storage follows, as a 64-bit
element count and the little-endian elements.
"""

import collections
import io
import os
import pickle
from typing import Any

import torch

_MAGIC_NUMBER, _FORMAT_VERSION = 0x1950A86A20F9469CFC6C, 1001
_STORAGE_DTYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_TRAINER_STATE_GLOBALS = {
    "__builtin__.set",
    "_codecs.encode",
    "collections.Counter",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "torch.Size",
    "torch.device",
}


class ForbiddenGlobalError(Exception):
    """The pickle refers to a class or function that a state dict does not need."""


class _Placeholder:
    """Replaces a value of a trainer's state, which the conversion does not read."""

    def __setstate__(self, state: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """Resolves a fixed set of globals, and never imports one that the file names."""

    def __init__(self, file: io.BufferedReader) -> None:
        super().__init__(file, encoding="utf-8")
        self.file_size = os.fstat(file.fileno()).st_size
        self.storages: dict[str, torch.Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each function is a new object, since a pickle can set attributes on what this returns.
        match qualified_name := f"{module}.{name}":
            case "collections.OrderedDict":
                return collections.OrderedDict
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: torch.as_strided(
                    storage, shape, strides, offset
                )
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
        if qualified_name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[qualified_name]
        if qualified_name in _TRAINER_STATE_GLOBALS:
            return lambda *_: _Placeholder()
        raise ForbiddenGlobalError(qualified_name)

    def persistent_load(self, reference: Any) -> torch.Tensor:
        """Allocates a storage, which `load_legacy_file` fills afterwards."""
        _, dtype, key, _, element_count, view = reference
        if view is not None or element_count * dtype.itemsize > self.file_size:
            raise ValueError(f"Storage {key} is a view, or is larger than the file.")
        if key not in self.storages:
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key]


def load_legacy_file(file: io.BufferedReader) -> object:
    """Returns the saved object, with its tensors in host memory.

    Raises:
        ForbiddenGlobalError: If the file holds more than tensors, containers and numbers.
        Exception: Of any other type, if the file is damaged or in another format.
    """
    if _Unpickler(file).load() != _MAGIC_NUMBER or _Unpickler(file).load() != _FORMAT_VERSION:
        raise ValueError("The magic number or the format version is wrong.")
    _Unpickler(file).load()  # The platform description.
    unpickler = _Unpickler(file)
    state = unpickler.load()
    keys = _Unpickler(file).load()
    if set(keys) != set(unpickler.storages):
        raise ValueError("The storage keys differ from those that the tensors refer to.")
    for key in keys:
        storage = unpickler.storages[key]
        element_count = int.from_bytes(file.read(8), "little")
        byte_count = file.readinto(storage.view(torch.uint8).numpy().data) if element_count else 0
        if (element_count, byte_count) != (storage.numel(), storage.nbytes):
            raise ValueError(f"Storage {key} is truncated.")
    return state
