"""Validates and summarises a labelled dataset, without loading a model."""

import collections
import dataclasses
import os
from typing import Any

import numpy as np
from PIL import Image

from ovs_jax.api.overlay import draw_contact_sheet, draw_overlay, make_preview
from ovs_jax.core.errors import UserError, format_count, format_list
from ovs_jax.data.checks import describe_unscorable, describe_vanished_class, examine_dataset
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.opening import find_splits, note_split_overlap, open_candidate
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import IGNORE
from ovs_jax.data.shots import select_shots
from ovs_jax.data.vocabulary import Classes, Vocabulary, is_background
from ovs_jax.ops.segments import Segment, iterate_mask_windows

_SHEET_IMAGE_COUNT = 12
_THUMBNAIL_SIDE = 400


@dataclasses.dataclass(frozen=True, eq=False)
class Inspection:
    """The statistics and problems of one split.

    Attributes:
        format: The name of the format that it was read as.
        split: Its name, or "".
        images: The number of valid samples.
        sizes: The (height, width) of the smallest and of the largest sample.
        has_instances: Whether it has instance annotations.
        classes: By class name, the number of `pixels` and of `images` that contain the class.
        ignored: The number of ignored pixels.
        problems: Errors that must be fixed.
        notes: Warnings about how the data was interpreted.
    """

    format: str
    split: str
    images: int = 0
    sizes: tuple[tuple[int, int], ...] = ()
    has_instances: bool = False
    classes: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict, repr=False)
    ignored: int = 0
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    _valid_samples: Dataset | None = dataclasses.field(default=None, repr=False)

    def summary(self) -> dict[str, Any]:
        """Returns the fields as a JSON-serialisable dictionary."""
        return {name: value for name, value in vars(self).items() if name != "_valid_samples"}

    def sheet(self) -> Image.Image:
        """Draws the labels on up to 12 images, selected to cover the most classes."""
        if not (dataset := self._valid_samples):
            raise UserError("There is no valid sample to draw. Fix the reported problems first.")
        dataset = select_shots(dataset, _SHEET_IMAGE_COUNT, seed=0) or dataset.select([0])
        overlays = [(x.name, _draw_ground_truth(x, dataset.vocabulary)) for x in dataset.readers]
        return draw_contact_sheet(overlays)

    def __str__(self) -> str:
        split = f", split {self.split}" * bool(self.split)
        title = f"{self.format}{split}: {format_count(self.images, 'image')}"
        if self.sizes:
            sizes = " to ".join(dict.fromkeys(f"{cols} x {rows}" for rows, cols in self.sizes))
            instances = ", with instances" * self.has_instances
            title += f" of {sizes} pixels, {format_count(len(self.classes), 'class')}{instances}"
        rows = [(name, x["images"], x["pixels"]) for name, x in self.classes.items() if x["pixels"]]
        rows += [("(ignored)", 0, self.ignored)] * bool(self.ignored)
        total = sum(pixels for *_, pixels in rows)
        width = max((len(name) for name, *_ in rows), default=0) + 5
        table = [
            f"{name:{width}}{images or '':>7}{pixels:>16,}{pixels / total:>9.2%}"
            for name, images, pixels in rows
        ]
        header = [f"{'class':{width}}{'images':>7}{'pixels':>16}{'share':>9}"] * bool(rows)
        messages = [f"note: {x}" for x in self.notes] + [f"problem: {x}" for x in self.problems]
        return "\n".join([title, *header, *table, *messages])


def inspect(
    data: str | os.PathLike[str],
    *,
    format: str | None = None,
    split: str | None = None,
    classes: Classes | Vocabulary | None = None,
) -> list[Inspection]:
    """Reads all labels of a dataset, and returns a report for each split.

    The arguments are those of `open_dataset`. No model is loaded.

    Example:
        >>> for report in ovs_jax.inspect("export"):
        ...     print(report)
    """
    names, reports = None if classes is None else Vocabulary.of(classes), []
    for name, candidates in find_splits(data, format, split).items():
        try:
            dataset = note_split_overlap(open_candidate(candidates, data, names), data)
            dataset = dataset if names is None else dataset.rename_classes(names)
            reports.append(_inspect_split(dataset))
        except UserError as error:
            reports.append(Inspection(candidates[0].format, name, problems=(str(error),)))
    return reports


def _inspect_split(dataset: Dataset) -> Inspection:
    pixels: collections.Counter[int] = collections.Counter()
    images: collections.Counter[int] = collections.Counter()
    problems, readers, sizes = list(dataset.problems), [], set()
    for report in examine_dataset(dataset):
        if report.error:
            problems.append(str(report.error))
            continue
        readers.append(report.reader)
        sizes.add(report.size)
        pixels.update(report.pixels)
        images.update(report.pixels.keys())
    names = dataset.vocabulary.names
    absent = [name for i, name in enumerate(names) if not pixels[i]] if readers else []
    notes = [*dataset.notes, *[f"No image contains {format_list(absent, 12)}."] * bool(absent)]
    valid = dataclasses.replace(dataset, readers=tuple(readers))
    if readers and (note := describe_unscorable(valid) or describe_vanished_class(valid, +pixels)):
        notes.append(note)
    return Inspection(
        dataset.format,
        dataset.split,
        len(readers),
        tuple(select(sizes, key=lambda x: x[0] * x[1]) for select in (min, max) if sizes),
        dataset.has_instances,
        {name: {"pixels": pixels[i], "images": images[i]} for i, name in enumerate(names)},
        pixels[IGNORE],
        tuple(problems),
        tuple(notes),
        valid,
    )


def _draw_ground_truth(reader: Reader, vocabulary: Vocabulary) -> Image.Image:
    sample = reader.sample()
    scale = _THUMBNAIL_SIDE / max(sample.size)
    height, width = (max(1, round(side * scale)) for side in sample.size)
    ids = sample.labels if sample.segments is None else sample.segments - 1
    segments = []
    for _, window, (top, left) in iterate_mask_windows(ids):
        label = sample.labels[top, left + np.argmax(window[0])]
        if not is_background(vocabulary.classes[label]):
            name = vocabulary.names[label]
            segments.append(Segment.from_window(label, name, 1, window, (top, left), sample.size))
    return draw_overlay(make_preview(sample.image, (height, width)), sample.size, segments)
