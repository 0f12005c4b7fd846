"""The per-image records that stay in memory during training."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ovs_jax.core.types import Array, Float, PyTree
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.sample import list_present_classes
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Encoded, PaddedImage
from ovs_jax.training.inputs.sharded_map import map_images


class Example(NamedTuple):
    """A labelled image, or one augmented view of it.

    Attributes:
        embedding: The global image embedding.
        classes: The labels that occur in the image.
        shape: Examples of equal shape can share a batch.
        read: Returns the image, or its cached features, and its targets.
        is_cached: Whether `read` ignores its generator, so that its result may be reused.
    """

    embedding: Float[Array, " channels"]
    classes: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[np.random.Generator], tuple[PaddedImage | Encoded, PyTree]]
    is_cached: bool = False


def embed_dataset(engine: InferenceEngine, dataset: Dataset, batch_size: int) -> list[Example]:
    """Returns an uncached example for each image: every `read` augments the image again."""
    family, class_count = engine.family, len(dataset.vocabulary)

    def read_augmented(index: int, rng: np.random.Generator) -> tuple[PaddedImage, PyTree]:
        view = family.augment_sample(dataset[index], rng)
        return PaddedImage.from_image(view.image), family.targets(view, class_count)

    def read_image(index: int) -> tuple[PaddedImage, list[int]]:
        sample = dataset[index]
        return family.prepare(sample.image), list(list_present_classes(sample.labels, class_count))

    def embed_batch(images: Sequence[PaddedImage], classes: Sequence[list[int]]) -> list[list]:
        encoded = engine.encode(images, batch_size)
        return [[x.embedding, labels] for x, labels in zip(encoded, classes, strict=True)]

    records = map_images(read_image, embed_batch, range(len(dataset)), batch_size)
    return [
        Example(embedding, tuple(classes), (), functools.partial(read_augmented, index))
        for index, (embedding, classes) in enumerate(records)
    ]
