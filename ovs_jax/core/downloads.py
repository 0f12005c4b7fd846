"""Downloading and validating pretrained files."""

import abc
import dataclasses
import hashlib
import logging
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

import jax
from flax import traverse_util

from ovs_jax.core.checksums import is_intact, read_entry, record_checksum
from ovs_jax.core.errors import UserError, format_list
from ovs_jax.core.files import get_cache_directory, hash_values
from ovs_jax.core.paths import to_local_path
from ovs_jax.core.types import DTypeLike, Params, ndarray

MODELS_VARIABLE = "OVS_MODELS"
_MAX_TIMEOUT_SECONDS = 7 * 24 * 3600


@dataclasses.dataclass(frozen=True)
class Source(abc.ABC):
    """A location of published files. `name` has the form OWNER/NAME."""

    name: str

    def file(self, filename: str) -> Path:
        """Returns the file in `$OVS_MODELS/OWNER/NAME` if that is set, or else downloads it."""
        hint = (
            f"Save {self._get_url(filename)} as DIRECTORY/{self.name}/{filename}, and set "
            f"{MODELS_VARIABLE}=DIRECTORY."
        )
        if root := os.environ.get(MODELS_VARIABLE):
            path = to_local_path(root, MODELS_VARIABLE) / self.name / filename
            if not path.is_file():
                raise UserError(f"{path} is missing. {hint}")
            return path
        try:
            return self._download_file(filename)
        except UserError:
            raise
        except Exception as error:  # The HTTP libraries' errors have no common base class.
            reason = "wrong checksum" if "SHA256" in str(error) else type(error).__name__
            message = f"Could not download {filename} of {self.name} ({reason}). {hint}"
            raise UserError(message) from error

    @abc.abstractmethod
    def _get_url(self, filename: str) -> str: ...

    @abc.abstractmethod
    def _download_file(self, filename: str) -> Path:
        """Downloads a file unless an undamaged copy is cached."""


@dataclasses.dataclass(frozen=True)
class Repository(Source):
    """A repository on the Hugging Face hub, at a commit or a branch."""

    revision: str

    def _get_url(self, filename: str) -> str:
        return f"https://huggingface.co/{self.name}/resolve/{self.revision}/{filename}"

    def _download_file(self, filename: str) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
        if isinstance(cached, str) and _verify_hub_file(Path(cached)):
            return Path(cached)
        cap_timeouts()
        logging.getLogger("huggingface_hub.utils._http").addFilter(_filter_login_warning)
        is_damaged = isinstance(cached, str)
        path = Path(
            hf_hub_download(self.name, filename, revision=self.revision, force_download=is_damaged)
        )
        record_checksum(path, _get_hub_record_path(path))
        return path


def _get_hub_record_path(path: Path) -> Path:
    """The record is in this package's cache, since the hub's cache belongs to its library."""
    return get_cache_directory("downloads") / f"{hash_values(str(path.absolute()))}.checksum"


def _verify_hub_file(path: Path) -> bool:
    """Returns whether a file in the hub's cache matches its record or else its blob's name.

    A large file's blob is named by its SHA-256, and a small one's by its Git object id. A file
    with neither a record nor a blob is recorded as it is.
    """
    record_path = _get_hub_record_path(path)
    blob_name = path.readlink().name if path.is_symlink() else ""
    if read_entry(record_path) or re.fullmatch("[0-9a-f]{64}", blob_name):
        return is_intact(path, record_path, expected=blob_name)
    if re.fullmatch("[0-9a-f]{40}", blob_name):
        content = path.read_bytes()
        if hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest() != blob_name:
            return False
    record_checksum(path, record_path)
    return True


def cap_timeouts() -> None:
    """Limits the hub's timeouts to one week. Much larger values overflow when connecting."""
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_TIMEOUT_SECONDS))


def _filter_login_warning(record: logging.LogRecord) -> bool:
    """Drops the hub's once-per-process request to log in, since the files are public."""
    return "unauthenticated requests" not in record.getMessage()


@dataclasses.dataclass(frozen=True)
class Download(Source):
    """A single file at `url`, whose SHA-256 is `checksum`."""

    url: str
    checksum: str

    def _get_url(self, filename: str) -> str:
        return self.url

    def _download_file(self, filename: str) -> Path:
        import pooch

        path = get_cache_directory("downloads") / f"{self.checksum[:12]}-{filename}"
        if not is_intact(path, expected=self.checksum):  # Pooch replaces a damaged file.
            has_bar = path.suffix != ".txt" and sys.stderr.isatty()
            pooch.retrieve(self.url, self.checksum, path.name, path.parent, progressbar=has_bar)
        return path


def build_params(tensors: Iterable[tuple[str, ndarray]], dtype: DTypeLike) -> Params:
    """Nests `tensors` by their "a/b/c" paths, and casts each "weight" to `dtype`."""
    flat_params = {
        path: tensor.astype(dtype, copy=False) if path.endswith("/weight") else tensor
        for path, tensor in tensors
    }
    return traverse_util.unflatten_dict(flat_params, sep="/")


def check_shapes(params: Params, expected: Params, source: object) -> None:
    """Raises a `UserError` unless `params` has exactly the paths and shapes of `expected`."""
    shapes, expected_shapes = (
        {
            jax.tree_util.keystr(path, simple=True, separator="/"): tuple(leaf.shape)
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (params, expected)
    )
    mismatches = [
        f"{x} is {shapes.get(x, 'missing')} and should be {expected_shapes.get(x, 'absent')}"
        for x in sorted(shapes | expected_shapes)
        if shapes.get(x) != expected_shapes.get(x)
    ]
    if mismatches:
        raise UserError(f"{source} does not fit this model: {format_list(mismatches)}.")
