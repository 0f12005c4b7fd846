"""Loads a published model from its official files."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax

from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.downloads import Source, check_shapes
from ovs_jax.core.errors import UserError
from ovs_jax.core.types import ndarray
from ovs_jax.models.interface import Options
from ovs_jax.models.mask2former.conversion import convert_checkpoint, flatten_by_key, read_tensors
from ovs_jax.models.mask2former.family import ModelParams, Published, PublishedConfig


class File(NamedTuple):
    source: Source
    name: str

    def get_path(self, advice: str = "") -> Path:
        try:
            return self.source.file(self.name)
        except UserError as error:
            raise UserError(f"{error} {advice}".strip()) from error


@dataclasses.dataclass(frozen=True)
class Release:
    """A preset with its authors' weights in `file`. `clip` has the encoders if `file` does not."""

    family: type[Published]
    config: PublishedConfig
    file: File
    clip: File | None = None

    def open(self, name: str, options: Options, path: Path | None) -> tuple[Published, Checkpoint]:
        """Returns the family and the converted checkpoint at `path`, by default `self.file`."""
        self.family(self.config, options)  # Validates `options` before any download.
        path = path or self.file.get_path("Or pass it as --checkpoint (checkpoint= in Python).")
        decoder, encoders = convert_checkpoint(name, path, self._read_tensors, self._get_shapes)
        family = self.family(self.config.fit_to(flatten_by_key(decoder)), options, encoders)
        return family, Checkpoint(name, decoder, encoders.constants)

    def _read_tensors(self, path: Path) -> dict[str, ndarray]:
        tensors, prefix = read_tensors(path, self.family.unused_keys), f"{self.family.text_prefix}."
        if not self.clip or any(key.startswith(prefix) for key in tensors):
            return tensors
        # The encoders are large, so the decoder is validated before they are downloaded.
        check_shapes(tensors, flatten_by_key(self._get_shapes(tensors).decoder), path)
        encoders = read_tensors(self.clip.get_path(), self.family.unused_keys)
        return tensors | {prefix + key: tensor for key, tensor in encoders.items()}

    def _get_shapes(self, tensors: dict[str, ndarray]) -> ModelParams:
        family = self.family(self.config.fit_to(tensors), Options())
        return jax.eval_shape(family.init_model_params, jax.random.key(0))
