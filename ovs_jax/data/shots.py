"""Selecting few-shot images that cover as many classes as possible."""

import numpy as np

from ovs_jax.data.checks import OnError, check_dataset
from ovs_jax.data.dataset import Dataset

_IMAGES_PER_CLASS = 2
"""With two images, a class can be both trained on and validated."""


def select_shots(
    dataset: Dataset, count: int, seed: int, on_error: OnError | None = None
) -> Dataset:
    """Returns up to `count` labelled images. A smaller `count` gives a subset of the same ones.

    The selection is greedy: first by the number of classes that have no image yet, then by those
    that have one. Ties and all later selections are random.
    """
    if any(reader.present_labels is None for reader in dataset.readers):
        dataset = check_dataset(dataset, on_error)
    order = np.random.default_rng(seed).permutation(len(dataset)).tolist()
    remaining = {i: labels for i in order if (labels := dataset.readers[i].present_labels)}
    selected: list[int] = []
    image_counts = np.zeros(len(dataset.vocabulary) + 1, int)
    for target_count in range(1, _IMAGES_PER_CLASS + 1):
        while remaining and len(selected) < count:
            needed = set(np.flatnonzero(image_counts[:-1] < target_count).tolist())
            best = max(remaining, key=lambda i: len(remaining[i] & needed))
            if not remaining[best] & needed:
                break
            selected.append(best)
            image_counts[list(remaining.pop(best))] += 1
    return dataset.select(sorted([*selected, *remaining][:count]))
