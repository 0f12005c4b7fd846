"""One image's result on the host, built from ids or packed masks and a `SegmentTable`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from ovs_jax.core.types import Int, UInt8, ndarray
from ovs_jax.ops.segments import Segment, Size, iterate_mask_windows
from ovs_jax.postprocessing.interface import NONE, SegmentTable


class Segmentation:
    """The label map and the segments. Either may be a function, which is called on first access."""

    def __init__(
        self,
        labels: Int[ndarray, "height width"] | Callable[[], ndarray],
        segments: list[Segment] | Callable[[], list[Segment]],
    ) -> None:
        self._labels, self._segments = labels, segments

    @property
    def labels(self) -> Int[ndarray, "height width"]:
        self._labels = labels = value() if callable(value := self._labels) else value
        return labels

    @property
    def segments(self) -> list[Segment]:
        self._segments = segments = value() if callable(value := self._segments) else value
        return segments

    @classmethod
    def from_ids(
        cls, ids: Int[ndarray, "height width"], table: SegmentTable, names: Sequence[str]
    ) -> "Segmentation":
        """Creates a semantic or panoptic result, without the segments whose label is `NONE`."""
        return cls(
            functools.partial(_look_up_labels, ids, table),
            functools.partial(_find_segments, ids, table, names),
        )

    @classmethod
    def from_masks(
        cls,
        bits: UInt8[ndarray, "masks height bytes"],
        table: SegmentTable,
        names: Sequence[str],
        size: Size,
    ) -> "Segmentation":
        """Creates an instance result from masks with bit-packed rows."""
        get_segment = functools.cache(lambda index: Segment.from_bits(0, "", 0, bits[index], size))
        segments = [
            dataclasses.replace(get_segment(index), label=label, name=names[label], score=score)
            for label, score, index in zip(*(x.tolist() for x in table), strict=True)
            if label != NONE
        ]
        return cls.from_segments(segments, size)

    @classmethod
    def from_segments(cls, segments: list[Segment], size: Size) -> "Segmentation":
        """Creates a result from `segments`. In an overlap, the earliest one sets the label."""
        return cls(functools.partial(_draw_labels, tuple(segments), size), segments)


def _look_up_labels(ids: ndarray, table: SegmentTable) -> Int[ndarray, "height width"]:
    labels = np.asarray(table.labels, np.int32)[table.indices]
    if np.array_equal(labels, np.arange(len(labels)) - 1):  # Semantic ids; 4x as fast as `take`.
        return np.subtract(ids, 1, dtype=np.int32)
    return labels.take(ids)


def _find_segments(ids: ndarray, table: SegmentTable, names: Sequence[str]) -> list[Segment]:
    size, (labels, scores, indices) = (ids.shape[0], ids.shape[1]), map(np.asarray, table)
    segment_ids = np.where(labels[indices] == NONE, -1, indices).astype(np.int16)
    return [
        Segment.from_window(labels[i], names[labels[i]], scores[i], window, corner, size)
        for i, window, corner in iterate_mask_windows(segment_ids.take(ids))
    ]


def _draw_labels(segments: Sequence[Segment], size: Size) -> Int[ndarray, "height width"]:
    labels = np.full(size, NONE, np.int32)
    for segment in reversed(segments):
        np.copyto(labels[segment.slices], segment.label, where=segment.crop)
    return labels
