"""Converts an official PyTorch checkpoint to cached safetensors files."""

import dataclasses
import logging
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from flax import traverse_util

from ovs_jax.core.checksums import is_intact, record_checksum
from ovs_jax.core.downloads import check_shapes
from ovs_jax.core.errors import UserError
from ovs_jax.core.files import get_cache_directory, hash_arrays, hash_values
from ovs_jax.core.tensors import open_tensors, read_tree, write_tree
from ovs_jax.core.types import DTypeLike, Params, ndarray

_log = logging.getLogger(__name__)

_WRAPPERS = ("model", "state_dict", "module", "_orig_mod")
"""Keys and key prefixes that trainers, `DataParallel` and `torch.compile` add to a state dict."""

_ZIP_SIGNATURE = b"PK\x03\x04"


def _load_file(path: Path) -> object:
    """Loads either format of `torch.save` without running code from the file."""
    import torch

    from ovs_jax.models.mask2former.legacy_format import ForbiddenGlobalError, load_legacy_file

    # A trainer's state may contain NumPy scalars. No other global is allowed.
    scalar = np.float64(0).__reduce__()[0]
    safe_globals = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype]
    safe_globals += [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]
    with path.open("rb") as file:
        is_zip = file.peek().startswith(_ZIP_SIGNATURE)
        forbidden_error = pickle.UnpicklingError if is_zip else ForbiddenGlobalError
        try:
            if not is_zip:
                return load_legacy_file(file)
            with torch.serialization.safe_globals(safe_globals):  # type: ignore[arg-type]
                return torch.load(file, map_location=lambda storage, _: storage, weights_only=True)
        except forbidden_error as error:
            raise UserError(
                f"{path} contains objects other than tensors, which could run code. If you trust "
                "it, save only its state dict with torch.save's default options and pass that."
            ) from error
        except Exception as error:  # The exception type depends on the corrupted offset.
            raise UserError(f"{path} is not a complete PyTorch file. Download it again.") from error


def _unwrap_state(state: Mapping) -> Mapping:
    """Removes each of `_WRAPPERS` that holds the state dict, or that prefixes all of its keys."""
    for name in _WRAPPERS:
        if isinstance(state.get(name), Mapping):
            return _unwrap_state(state[name])
        if state and all(str(key).startswith(f"{name}.") for key in state):
            return _unwrap_state({key.removeprefix(f"{name}."): x for key, x in state.items()})
    return state


def read_tensors(path: Path, unused_keys: str) -> dict[str, ndarray]:
    """Reads a file's state dict as float32, without the keys that match the regex `unused_keys`."""
    try:
        import torch
    except ImportError as error:
        message = f'Converting {path} requires PyTorch. Run: pip install ".[convert]"'
        raise UserError(message) from error

    state = _load_file(path)
    if not isinstance(state, Mapping):
        raise UserError(f"{path} contains a {type(state).__name__}, not a state dict.")
    tensors = {}
    for key, value in _unwrap_state(state).items():
        if re.fullmatch(unused_keys, str(key)):
            continue
        if not isinstance(value, torch.Tensor) or not value.isfinite().all():
            raise UserError(f"{key} in {path} is not a tensor of finite values.")
        tensors[str(key)] = value.detach().float().contiguous().numpy()
    return tensors


def flatten_by_key(params: Params) -> dict[str, ndarray]:
    """Returns `params` under their state dict keys."""
    return traverse_util.flatten_dict(params, sep=".")


def _read_converted(path: Path) -> tuple[Params, dict[str, str]]:
    return read_tree(path, f"Delete {path.parent} to repeat the conversion.")


@dataclasses.dataclass(frozen=True)
class ConvertedEncoders:
    """The cached parameters of the frozen encoders, addressed by their content hash `digest`."""

    digest: str

    @property
    def constants(self) -> Params:
        """The arrays that identify the encoders in a checkpoint and its fingerprint."""
        return {"towers": np.frombuffer(bytes.fromhex(self.digest), np.uint8)}

    def get_path(self, part: str) -> Path:
        return get_cache_directory("converted") / f"{self.digest}.{part}.safetensors"

    def load(self, part: str, dtype: DTypeLike) -> Params:
        """Reads the "image" or "text" part, with the matrices of linear layers in `dtype`."""
        tensors = traverse_util.flatten_dict(_read_converted(self.get_path(part))[0], sep="/")
        for key, tensor in tensors.items():
            if tensor.ndim == 2 and key.endswith("weight") and "embedding" not in key:
                tensors[key] = tensor.astype(dtype, copy=False)
        return traverse_util.unflatten_dict(tensors, sep="/")


def _is_converted(decoder_path: Path) -> bool:
    """Returns whether the decoder's and the encoders' files exist and match their checksums."""
    if not is_intact(decoder_path):
        return False
    with open_tensors(decoder_path, f"Delete {decoder_path.parent}.") as file:
        encoders = ConvertedEncoders(file.metadata()["towers"])
    return all(is_intact(encoders.get_path(part)) for part in ("image", "text"))


def convert_checkpoint(
    name: str,
    path: Path,
    read: Callable[[Path], dict[str, ndarray]],
    get_shapes: Callable[[dict[str, ndarray]], tuple[Params, Params, Params]],
) -> tuple[Params, ConvertedEncoders]:
    """Returns the decoder and encoders of model `name` in `path`. A cache miss requires PyTorch.

    Args:
        read: Returns all of the model's tensors, given `path`.
        get_shapes: Returns the expected image, text and decoder trees, given those tensors.
    """
    if not path.is_file():
        raise UserError(f"The checkpoint {path} is not a file.")
    stat = path.stat()
    key = hash_values(name, str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    decoder_path = get_cache_directory("converted") / f"{key}.decoder.safetensors"
    if not _is_converted(decoder_path):
        _log.info("Converting %s", path)
        tensors = read(path)
        parts = dict(zip(("image", "text", "decoder"), get_shapes(tensors), strict=True))
        frozen_shapes = flatten_by_key(parts["image"]) | flatten_by_key(parts["text"])
        check_shapes(tensors, frozen_shapes | flatten_by_key(parts["decoder"]), path)
        encoders = ConvertedEncoders(hash_arrays({x: tensors[x] for x in frozen_shapes}))
        for part, shapes in parts.items():  # The decoder is last: its file marks completion.
            params = {x: tensors[".".join(x)] for x in traverse_util.flatten_dict(shapes)}
            output_path = decoder_path if part == "decoder" else encoders.get_path(part)
            write_tree(output_path, traverse_util.unflatten_dict(params), towers=encoders.digest)
            record_checksum(output_path)
    decoder, metadata = _read_converted(decoder_path)
    return decoder, ConvertedEncoders(metadata["towers"])
