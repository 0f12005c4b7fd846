"""The labelled dataset, and its evaluation protocol."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from ovs_jax.core.errors import UserError, format_count
from ovs_jax.core.types import Int, ndarray
from ovs_jax.data.reader import Reader
from ovs_jax.data.renaming import match_classes
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.data.vocabulary import BACKGROUND, Classes, Vocabulary, is_background, normalize_name

Divisor = Literal["labelled", "labelled_or_predicted", "all"]
"""The classes that mIoU averages over."""


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How a dataset is scored.

    Attributes:
        benchmark: The benchmark's name, if any. A family may have its own image size for it.
        tasks: The tasks that are scored by default.
        divisor: The classes that mIoU averages over.
        instances: The maximum instance count per image, or None for the family's default.
        groups: Additional AP means, each over the classes with these `category_ids`.
    """

    benchmark: str = ""
    tasks: tuple[str, ...] = ("semantic",)
    divisor: Divisor = "labelled"
    max_instances: int | None = None
    groups: Mapping[str, frozenset[int]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labelled samples, which are read lazily.

    Attributes:
        name: The name in messages.
        has_instances: Whether the samples have `segments`.
        category_ids: Each class's id for the dataset's official evaluator; by default, its index.
        format: The format that it was read as.
        split: The split's name, if any.
        notes: Warnings about how it was read.
        problems: Validation errors. `open_dataset` raises them.
    """

    name: str
    vocabulary: Vocabulary
    readers: tuple[Reader, ...]
    has_instances: bool = False
    category_ids: tuple[int | None, ...] = ()
    protocol: Protocol = dataclasses.field(default_factory=Protocol)
    format: str = ""
    split: str = ""
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()

    def __repr__(self) -> str:
        images = format_count(len(self), "image")
        classes = format_count(len(self.vocabulary), "class")
        return f"Dataset({self.name!r}, {images}, {classes})"

    def __len__(self) -> int:
        return len(self.readers)

    def __getitem__(self, index: int) -> Sample:
        return self.readers[index].sample()

    def select(self, indices: Iterable[int]) -> "Dataset":
        """Returns the subset at `indices`."""
        return dataclasses.replace(self, readers=tuple(self.readers[i] for i in indices))

    def draw(self, count: int, seed: int) -> "Dataset":
        """Returns a random subset of `count` samples."""
        return self.select(sorted(np.random.default_rng(seed).permutation(len(self))[:count]))

    def rename_classes(self, classes: Classes | Vocabulary) -> "Dataset":
        """Gives the classes other names and synonyms. See `match_classes`."""
        given = Vocabulary.of(classes)
        groups = match_classes(self.name, self.vocabulary, self.category_ids, given)
        return dataclasses.replace(self, vocabulary=Vocabulary.of(groups, self.vocabulary.things))

    def ignore_classes(self, names: Iterable[str]) -> "Dataset":
        """Drops classes from the vocabulary, and ignores their pixels."""
        dropped = {self.vocabulary.index(name) for name in names}
        if len(dropped) == len(self.vocabulary):
            raise UserError(f"Every class of {self.name} is ignored. Keep at least one.")
        return self._drop_classes(dropped, ignore_pixels=True)

    def drop_background(self) -> "Dataset":
        """Drops the background classes. Their pixels get the label `len(vocabulary)`."""
        dropped = {i for i, group in enumerate(self.vocabulary.classes) if is_background(group)}
        if len(dropped) == len(self.vocabulary):
            raise UserError(f"{self.name} has no class but {BACKGROUND}. Extend its class list.")
        return self._drop_classes(dropped, ignore_pixels=False)

    def _drop_classes(self, dropped: set[int], *, ignore_pixels: bool) -> "Dataset":
        if not dropped:
            return self
        old = self.vocabulary
        retained = [i for i in range(len(old)) if i not in dropped]
        things = [new for new, i in enumerate(retained) if i in old.things]
        ids = np.full(len(old) + 1, IGNORE if ignore_pixels else len(retained))
        ids[[*retained, len(old)]] = range(len(retained) + 1)
        return self.remap_labels(Vocabulary.of([old.classes[i] for i in retained], things), ids)

    def remap_labels(
        self, vocabulary: Vocabulary, ids: Int[ndarray, " classes"], unlabelled: Sequence[int] = ()
    ) -> "Dataset":
        """Maps label i to `ids[i]`. The last entry is for pixels of none of the classes."""
        table = np.array([*ids, IGNORE], np.int32)  # IGNORE indexes the last entry.
        readers = tuple(reader.remap_labels(table, tuple(unlabelled)) for reader in self.readers)
        category_ids = dict(zip(table.tolist(), self.category_ids, strict=False))
        new_ids = tuple(map(category_ids.get, range(len(vocabulary)))) if category_ids else ()
        return dataclasses.replace(
            self, vocabulary=vocabulary, readers=readers, category_ids=new_ids
        )


def merge_vocabularies(datasets: Sequence[Dataset]) -> list[Dataset]:
    """Relabels `datasets` to the union of their classes, matched by main name.

    A dataset's background may contain the others' classes, so those are marked `unlabelled`.
    """
    classes: dict[str, tuple[str, ...]] = {}
    things = set()
    for dataset in datasets:
        for i, group in enumerate(dataset.vocabulary.classes):
            classes.setdefault(normalize_name(group[0]), group)
            if i in dataset.vocabulary.things:
                things.add(normalize_name(group[0]))
    classes.pop(BACKGROUND, None)
    index = {key: i for i, key in enumerate(classes)}
    union = Vocabulary.of(classes.values(), [i for key, i in index.items() if key in things])

    def remap_to_union(dataset: Dataset) -> Dataset:
        names = (*dataset.vocabulary.names, BACKGROUND)
        ids = np.array([index.get(normalize_name(name), len(union)) for name in names])
        return dataset.remap_labels(union, ids, np.setdiff1d(range(len(union)), ids).tolist())

    return [remap_to_union(dataset) for dataset in datasets]
