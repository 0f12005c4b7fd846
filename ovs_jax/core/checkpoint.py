"""A base model's trained parameters, stored as one safetensors file."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

from ovs_jax.core.files import hash_arrays, hash_values
from ovs_jax.core.tensors import read_tree, write_tree
from ovs_jax.core.types import DTypeLike, Params

FORMAT = "ovs_jax checkpoint 1"


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """The parameters of a base model, other than its pretrained encoders.

    Attributes:
        model: The name of the preset.
        decoder: The parameters that domains modify.
        constants: The parameters that domains do not modify.
        source: The densities of the training data, if available.
    """

    model: str
    decoder: Params
    constants: Params
    source: Params = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The hash of the stored weights. It is independent of the compute dtype and device."""
        return hash_values(self.model, hash_arrays([self.decoder, self.constants]))

    def save(self, path: Path) -> None:
        """Writes the file, with the decoder rounded to float16."""
        tree = {
            "decoder": _cast_tree(self.decoder, np.float16),
            "constants": _cast_tree(self.constants, np.float32),
            "source": _cast_tree(self.source, np.float32),
        }
        write_tree(path, tree, format=FORMAT, model=self.model)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        hint = "Pass a checkpoint of configs/train_source.py or, for an official one, its --model."
        tree, metadata = read_tree(path, hint, format=FORMAT)
        parts = (tree.get(key, {}) for key in ("decoder", "constants", "source"))
        return cls(metadata["model"], *(_cast_tree(part, np.float32) for part in parts))


def _cast_tree(tree: Params, dtype: DTypeLike) -> Params:
    return jax.tree.map(lambda x: np.asarray(x, dtype), tree)
