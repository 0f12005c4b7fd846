"""Trees of arrays in safetensors files, which hold no code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from ovs_jax.core.errors import UserError
from ovs_jax.core.files import atomic_file
from ovs_jax.core.types import Params


@contextmanager
def open_tensors(path: Path, hint: str) -> Iterator[Any]:
    """Opens a file for reading tensors lazily. `hint` is appended to error messages."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. {hint}")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged, or no safetensors file ({error}). {hint}") from error


def read_tree(path: Path, hint: str, **expected: str) -> tuple[Params, dict[str, str]]:
    """Returns a file's tree and metadata. Raises a `UserError` if that differs from `expected`."""
    with open_tensors(path, hint) as file:
        metadata, names = file.metadata() or {}, file.keys()
        for key, value in expected.items():
            if metadata.get(key) != value:
                raise UserError(f"The {key} of {path} is not {value!r}. {hint}")
        tensors = {name: file.get_tensor(name) for name in names}
    return traverse_util.unflatten_dict(tensors, sep="/"), metadata


def write_tree(path: Path, tree: Params, **metadata: str) -> None:
    flat_tree = traverse_util.flatten_dict(tree, sep="/")
    tensors = {name: np.asarray(x, order="C") for name, x in flat_tree.items()}
    with atomic_file(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode
        try:
            safetensors.numpy.save_file(tensors, temporary_path, metadata or None)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path} ({error}). Is the disk full?") from error
        temporary_path.chmod(mode)  # The library sets mode 0600, regardless of the umask.
