"""A disk cache of frozen features. The encoders cost several times as much as a training step."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from flax import serialization

from ovs_jax.core.checksums import read_entry, write_entry
from ovs_jax.core.errors import UserError
from ovs_jax.core.files import hash_arrays, hash_values
from ovs_jax.core.types import PyTree
from ovs_jax.data.augment import augment_random_crop
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.sample import Sample, list_present_classes
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Encoded, PaddedImage
from ovs_jax.training.inputs.examples import Example
from ovs_jax.training.inputs.sharded_map import map_images


class FeatureCache:
    """A content-addressed directory with one file per image, which several runs can share."""

    def __init__(
        self, engine: InferenceEngine, directory: Path, batch_size: int | None = None
    ) -> None:
        family = engine.family
        self.engine, self.batch_size = engine, engine.get_batch_size(batch_size)
        self.caches_views = family.recipe(1).views > 0  # Whether the family trains on cached views.
        self._directory = directory / hash_values(family.encoder_id, family.options.dtype)
        dummy = Sample(np.zeros((1, 1, 3), np.uint8), np.zeros((1, 1), np.int32))
        encoded = jax.eval_shape(family.encode_image, engine.frozen, family.prepare(dummy.image))
        self._encoded_structure = jax.tree.structure(encoded)
        self._targets_structure = jax.tree.structure(family.targets(dummy, 1))

    def encode(self, images: Sequence[PaddedImage], batch_size: int) -> list[Encoded]:
        """Like `InferenceEngine.encode`, but encodes only the images that are not cached."""
        return self._encode(images, list(map(_get_entry_name, images)), batch_size)

    def encode_large_dataset(self, images: Sequence[PaddedImage], batch_size: int) -> list[Encoded]:
        """Like `encode`, but bypasses the cache if the features are too large to train from."""
        return (self.encode if self.caches_views else self.engine.encode)(images, batch_size)

    def _encode(
        self, images: Sequence[PaddedImage], names: list[str], batch_size: int
    ) -> list[Encoded]:
        features = {x: _read_tree(self._directory / x, self._encoded_structure) for x in names}
        missing = {name: x for name, x in zip(names, images, strict=True) if features[name] is None}
        outputs = self.engine.encode([*missing.values()], batch_size) if missing else []
        for name, encoded in zip(missing, outputs, strict=True):
            _write_tree(self._directory / name, encoded)
            features[name] = encoded
        return [features[name] for name in names]

    def add(
        self, dataset: Dataset, views: Sequence[int] = (0,), *, zoom: float = 1, seed: int = 0
    ) -> list[Example]:
        """Caches `views` of every image. View 0 is not augmented, and odd views are mirrored."""
        family, class_count = self.engine.family, len(dataset.vocabulary)

        def read_view(key: tuple[int, int]) -> tuple[PaddedImage, list]:
            index, view = key
            sample = dataset[index]
            if view:
                rng = np.random.default_rng([seed, index, view])
                sample = augment_random_crop(sample, rng, mirror=view % 2 == 1, zoom=zoom)
            image, targets = family.prepare(sample.image), family.targets(sample, class_count)
            _write_tree(self._directory / (name := f"{hash_arrays(targets)}.targets"), targets)
            classes = list_present_classes(sample.labels, class_count)
            return image, [_get_entry_name(image), name, list(classes), list(image.shape)]

        def cache_batch(images: Sequence[PaddedImage], records: Sequence[list]) -> list[list]:
            encoded = self._encode(images, [x[0] for x in records], self.batch_size)
            return [[*x, y.embedding.copy()] for x, y in zip(records, encoded, strict=True)]

        keys = [(index, view) for index in range(len(dataset)) for view in views]
        records, examples = map_images(read_view, cache_batch, keys, self.batch_size), []
        for *names, classes, shape, embedding in records:
            read = functools.partial(self._read_example, *names)
            examples.append(Example(embedding, tuple(classes), tuple(shape), read, is_cached=True))
        return examples

    def _read_example(
        self, features_name: str, targets_name: str, _: np.random.Generator
    ) -> tuple[Encoded, PyTree]:
        encoded = _read_tree(self._directory / features_name, self._encoded_structure)
        targets = _read_tree(self._directory / targets_name, self._targets_structure)
        if encoded is None or targets is None:
            raise UserError(
                f"A cache entry in {self._directory} was damaged or deleted during this run. Run "
                "the same command again to rebuild it."
            )
        return encoded, targets


def _get_entry_name(image: PaddedImage) -> str:
    return f"{hash_values((*image.valid_size.tolist(), 3), image.pixels.tobytes())}.features"


def _write_tree(path: Path, tree: PyTree) -> None:
    write_entry(path, serialization.msgpack_serialize(jax.tree.leaves(tree)))


def _read_tree(path: Path, structure: PyTree) -> PyTree:
    """Returns the tree at `path`, or None if the entry is absent or damaged."""
    if (content := read_entry(path)) is None:
        return None
    return jax.tree.unflatten(structure, serialization.msgpack_restore(content))
