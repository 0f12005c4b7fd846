"""The training and validation split of a labelled dataset."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from ovs_jax.core.types import Params
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.inference.evaluator import evaluate
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.models.interface import TrainConfig
from ovs_jax.training.domain_builder import create_no_labels_error
from ovs_jax.training.inputs.examples import Example, embed_dataset
from ovs_jax.training.inputs.feature_cache import FeatureCache

_MIN_IMAGES_TO_SPLIT = 4
_MAX_VALIDATION_IMAGES = 50
_RARE_FREQUENCY = 0.2  # Classes in a smaller fraction of the images are oversampled.


class TrainValidationSplit(NamedTuple):
    """A dataset, split and encoded for training."""

    dataset: Dataset
    original_examples: list[Example]  # All images, without augmentation.
    training_examples: list[Example]  # The training subset of those.
    examples: list[Example]  # The views of that subset, with rare classes oversampled.
    validation_dataset: Dataset
    text: TextEmbeddings
    recipe: TrainConfig

    @classmethod
    def create(
        cls, cache: FeatureCache, dataset: Dataset, seed: int, **overrides: int | None
    ) -> Self:
        """Splits `dataset`. Nonzero `overrides` replace fields of the family's `TrainConfig`."""
        engine, batch_size = cache.engine, cache.batch_size
        text = engine.encode_vocabulary(dataset.vocabulary, exhaustive=False).text
        originals = (
            cache.add(dataset) if cache.caches_views else embed_dataset(engine, dataset, batch_size)
        )
        labelled_indices = [i for i, example in enumerate(originals) if example.classes]
        if not labelled_indices:
            raise create_no_labels_error(dataset)
        validation_indices = _sample_validation_indices(originals, labelled_indices, seed)
        indices = sorted(set(labelled_indices) - set(validation_indices))

        changes: dict = {name: value for name, value in overrides.items() if value}
        recipe = dataclasses.replace(engine.family.recipe(len(indices)), **changes)
        views = range(1, min(recipe.views, -(-recipe.steps * recipe.batch_size // len(indices))))
        training, validation = [originals[i] for i in indices], dataset.select(validation_indices)
        augmented = cache.add(dataset.select(indices), views, zoom=recipe.zoom, seed=seed)
        examples = _oversample_rare_classes(training + augmented)
        return cls(dataset, originals, training, examples, validation, text, recipe)

    def compute_miou(
        self, cache: FeatureCache, decoder: Params, finetuned_classes: Sequence[tuple[str, ...]]
    ) -> float:
        """Returns the validation mIoU of `decoder`."""
        engine, dataset, size = cache.engine, self.validation_dataset, cache.batch_size
        mixture = DecoderMixture.from_finetuned(engine.shard_params(decoder), finetuned_classes)
        return evaluate(engine, [mixture], dataset, batch_size=size, encode=cache.encode)[0]["miou"]


def _sample_validation_indices(
    examples: Sequence[Example], candidates: Sequence[int], seed: int
) -> list[int]:
    """Samples up to 10 % of the indices `candidates`, but never the last image of a class."""
    if len(candidates) < _MIN_IMAGES_TO_SPLIT:
        return []
    max_count = min(math.ceil(len(candidates) / 10), _MAX_VALIDATION_IMAGES)
    image_counts = np.bincount([label for example in examples for label in example.classes])
    indices: list[int] = []
    for index in np.random.default_rng(seed).permutation(candidates).tolist():
        classes = list(examples[index].classes)
        if len(indices) < max_count and image_counts[classes].min() > 1:
            image_counts[classes] -= 1
            indices.append(index)
    return sorted(indices)


def _oversample_rare_classes(examples: Sequence[Example]) -> list[Example]:
    """Applies the repeat factor sampling of LVIS, since mIoU weights all classes equally."""
    frequencies = np.bincount([label for x in examples for label in x.classes]) / len(examples)
    min_frequencies = [frequencies[list(example.classes)].min(initial=1) for example in examples]
    repeats = np.sqrt(_RARE_FREQUENCY / np.array(min_frequencies)).round().clip(1, 4).astype(int)
    return [example for example, count in zip(examples, repeats, strict=True) for _ in range(count)]
