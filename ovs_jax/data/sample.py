"""The labelled sample, and fast statistics of label maps."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ovs_jax.core.types import Bool, Int, UInt8, ndarray
from ovs_jax.ops.segments import Segment, iterate_mask_windows

IGNORE = -1

NO_IMAGE = np.zeros((0, 0, 3), np.uint8)
"""The placeholder image of a sample that has only labels."""


class Instance(NamedTuple):
    """One ground-truth object, or a crowd region of unseparated objects."""

    shape: Segment
    crowd: bool = False


@dataclasses.dataclass(frozen=True)
class Sample:
    """An image with its labels.

    Attributes:
        image: RGB pixels.
        labels: Each pixel's class, or `IGNORE`. The index after the last class marks pixels that
            have none of the classes that this image was annotated for.
        segments: Segment ids from 1, and 0 where ignored. None if there are no instances.
        crowd: By segment id, whether it is a crowd region.
        unlabelled: Classes that this image was not annotated for.
        dropped: Ignored pixels whose class the user chose to ignore.
        outlines: The objects as they were drawn, if they may overlap.
        incomplete: Classes of which only some objects were annotated.
    """

    image: UInt8[ndarray, "height width 3"]
    labels: Int[ndarray, "height width"]
    segments: Int[ndarray, "height width"] | None = None
    crowd: Bool[ndarray, " segments"] = dataclasses.field(default_factory=lambda: np.zeros(1, bool))
    unlabelled: tuple[int, ...] = ()
    dropped: Bool[ndarray, "height width"] | None = None
    outlines: tuple[Instance, ...] | None = None
    incomplete: tuple[int, ...] = ()

    @classmethod
    def from_maps(
        cls,
        labels: Int[ndarray, "height width"],
        ids: Int[ndarray, "height width"],
        is_crowd: Callable[[int, int], bool] = lambda label, index: False,
    ) -> "Sample":
        """Returns a sample without an image, with one segment per distinct (label, id) pair."""
        packed = (ids.astype(np.int64) << 16 | labels + 1) * (labels != IGNORE)
        keys, indices = find_unique_values(packed)
        crowd = [False, *(is_crowd((key & 0xFFFF) - 1, key >> 16) for key in keys.tolist() if key)]
        return cls(NO_IMAGE, labels, indices + bool(keys[0]), np.array(crowd))

    def instances(self) -> tuple[Instance, ...]:
        """Returns all segments, including their occluded parts if `outlines` is set."""
        if self.outlines is not None:
            return self.outlines
        assert self.segments is not None
        instances = []
        for index, window, (top, left) in iterate_mask_windows(self.segments - 1):
            label = self.labels[top, left + window[0].argmax()]
            shape = Segment.from_window(label, "", 1, window, (top, left), self.size)
            instances.append(Instance(shape, bool(self.crowd[index + 1])))
        return tuple(instances)

    @property
    def size(self) -> tuple[int, int]:
        return self.labels.shape[0], self.labels.shape[1]

    def transform_labels(self, transform: Callable[[ndarray], ndarray]) -> "Sample":
        """Applies a geometric `transform` to all label maps and outlines, but not to the image."""

        def transform_instance(instance: Instance) -> Instance:
            shape, crowd = instance
            return Instance(Segment.from_mask(shape.label, transform(shape.mask)), crowd)

        transformed = map(transform_instance, self.outlines or ())
        segments = None if self.segments is None else transform(self.segments)
        dropped = None if self.dropped is None else transform(self.dropped)
        outlines = self.outlines and tuple(x for x in transformed if x.shape.area)
        labels = transform(self.labels)
        return dataclasses.replace(
            self, labels=labels, segments=segments, dropped=dropped, outlines=outlines
        )

    def remap_labels(self, table: Int[ndarray, " labels+1"]) -> "Sample":
        """Maps label i to `table[i]`. The last entry of `table` must be `IGNORE`."""

        def remap_classes(labels: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(sorted(set(table[list(labels)].tolist()) - {IGNORE}))

        labels = table[self.labels]
        dropped = (labels == IGNORE) & (self.labels != IGNORE)
        outlines = self.outlines and tuple(
            x._replace(shape=dataclasses.replace(x.shape, label=label))
            for x in self.outlines
            if (label := int(table[x.shape.label])) != IGNORE
        )
        return dataclasses.replace(
            self,
            labels=labels,
            segments=None if self.segments is None else self.segments * (labels != IGNORE),
            unlabelled=remap_classes(self.unlabelled),
            dropped=dropped if self.dropped is None else dropped | self.dropped,
            outlines=outlines,
            incomplete=remap_classes(self.incomplete),
        )


def _encode_runs(values: ndarray) -> tuple[ndarray, Int[ndarray, " runs"]]:
    """Returns the value and length of each run of equal pixels. Label maps have few runs."""
    flat = values.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    return flat[starts], np.diff(starts, append=flat.size)


def find_unique_values(
    values: Int[ndarray, "height width"],
) -> tuple[ndarray, Int[ndarray, "height width"]]:
    """A faster `np.unique(values, return_inverse=True)` for label maps."""
    run_values, lengths = _encode_runs(values)
    unique_values, indices = np.unique(run_values, return_inverse=True)
    return unique_values, np.repeat(indices.astype(np.int32), lengths).reshape(values.shape)


def count_pixels_by_label(labels: Int[ndarray, "height width"]) -> dict[int, int]:
    """Returns the pixel count of each label that occurs, including `IGNORE`."""
    run_values, lengths = _encode_runs(labels)
    areas = np.bincount(run_values + 1, lengths)
    return {int(i) - 1: int(areas[i]) for i in np.flatnonzero(areas)}


def list_present_classes(labels: Int[ndarray, "height width"], class_count: int) -> tuple[int, ...]:
    return tuple(label for label in count_pixels_by_label(labels) if 0 <= label < class_count)
