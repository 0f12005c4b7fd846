"""Binary masks, stored bit-packed within their bounding boxes."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ovs_jax.core.types import Bool, Int, UInt8, ndarray

Size = tuple[int, int]  # (height, width)
Box = tuple[slice, slice]  # (rows, cols)


def intersect_boxes(a: Box, b: Box) -> Box | None:
    rows, cols = (slice(max(a[i].start, b[i].start), min(a[i].stop, b[i].stop)) for i in range(2))
    return (rows, cols) if rows.start < rows.stop and cols.start < cols.stop else None


def to_relative_box(box: Box, outer: Box) -> Box:
    """Returns `box` relative to the top left corner of `outer`."""
    (rows, cols), top, left = box, outer[0].start, outer[1].start
    return slice(rows.start - top, rows.stop - top), slice(cols.start - left, cols.stop - left)


@dataclasses.dataclass(frozen=True, eq=False)
class Segment:
    """The pixels of one class or one object.

    Attributes:
        label: Index into the requested classes.
        name: The primary name of that class.
        score: Confidence, from 0 to 1.
        area: Number of pixels.
        box: (x, y, width, height), in pixels.
    """

    label: int
    name: str
    score: float
    area: int
    box: tuple[int, int, int, int]
    _size: Size = dataclasses.field(repr=False)
    _bits: UInt8[ndarray, "rows bytes"] = dataclasses.field(repr=False)
    _bit_offset: int = dataclasses.field(repr=False)  # The bit of each row at which the box starts.

    @classmethod
    def from_window(
        cls,
        label: int,
        name: str,
        score: float,
        window: Bool[ndarray, "_ _"],
        corner: tuple[int, int],
        size: Size,
    ) -> "Segment":
        """Creates a segment from a crop of its mask, whose (top, left) is `corner`."""
        bits = np.packbits(window, axis=1)
        return cls.from_bits(int(label), name, float(score), bits, size).translate_to(corner, size)

    @classmethod
    def from_bits(
        cls, label: int, name: str, score: float, bits: UInt8[ndarray, "rows bytes"], size: Size
    ) -> "Segment":
        """Creates a segment from a mask with bit-packed rows."""
        cols = np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(bits, axis=0)))
        if not len(cols):
            return cls(label, name, score, 0, (0, 0, 0, 0), size, bits[:0, :0].copy(), 0)
        left, right = cols[[0, -1]].tolist()
        bits = bits[:, left // 8 : right // 8 + 1]
        top, bottom = np.flatnonzero(bits.max(axis=1))[[0, -1]].tolist()
        box, bits = (left, top, right + 1 - left, bottom + 1 - top), bits[top : bottom + 1].copy()
        area = int(np.bitwise_count(bits).sum(dtype=np.uint32))
        return cls(label, name, score, area, box, size, bits, left % 8)

    @classmethod
    def from_mask(cls, label: int, mask: Bool[ndarray, "height width"]) -> "Segment":
        """Creates a ground-truth segment, with an empty name and score 1."""
        return cls.from_window(label, "", 1, mask, (0, 0), (mask.shape[0], mask.shape[1]))

    @classmethod
    def union(cls, parts: Sequence["Segment"]) -> "Segment":
        """Returns the union of `parts`, with the label, name and score of the first."""
        first, boxes = parts[0], [part.slices for part in parts if part.area]
        if len(parts) == 1 or not boxes:
            return first
        rows, cols = (
            slice(min(x.start for x in axis), max(x.stop for x in axis))
            for axis in zip(*boxes, strict=True)
        )
        window = functools.reduce(np.logical_or, (part.crop_mask(rows, cols) for part in parts))
        corner = rows.start, cols.start
        return cls.from_window(first.label, first.name, first.score, window, corner, first._size)

    def translate_to(self, corner: tuple[int, int], size: Size) -> "Segment":
        """Returns the segment in an image of `size`, shifted by `corner` as (top, left)."""
        (x, y, width, height), (top, left) = self.box, map(int, corner if self.area else (0, 0))
        return dataclasses.replace(self, box=(x + left, y + top, width, height), _size=size)

    def crop_mask(self, rows: slice, cols: slice) -> Bool[ndarray, "_ _"]:
        """Returns `mask[rows, cols]` without unpacking the whole mask."""
        mask = np.zeros((rows.stop - rows.start, cols.stop - cols.start), bool)
        if box := intersect_boxes(self.slices, (rows, cols)):
            mask[to_relative_box(box, (rows, cols))] = self.crop[to_relative_box(box, self.slices)]
        return mask

    def count_intersection(self, other: "Segment") -> int:
        box = intersect_boxes(self.slices, other.slices)
        return int(np.count_nonzero(self.crop_mask(*box) & other.crop_mask(*box))) if box else 0

    def rle(self) -> dict[str, Any]:
        """Returns the mask in COCO's run-length encoding."""
        from pycocotools import mask

        columns = np.zeros(self._size, np.uint8, order="F")
        columns[self.slices] = self.crop
        return {"size": list(self._size), "counts": mask.encode(columns)["counts"].decode()}

    @property
    def slices(self) -> Box:
        """The bounding box, as an index into the image."""
        x, y, width, height = self.box
        return slice(y, y + height), slice(x, x + width)

    @property
    def crop(self) -> Bool[ndarray, "_ _"]:
        """The mask within the bounding box."""
        rows = np.unpackbits(self._bits, axis=1, count=self._bit_offset + self.box[2])
        return rows[:, self._bit_offset :].view(bool)

    @property
    def mask(self) -> Bool[ndarray, "height width"]:
        """The mask at the result's size, allocated on each access."""
        mask = np.zeros(self._size, bool)
        mask[self.slices] = self.crop
        return mask


def iterate_mask_windows(
    ids: Int[ndarray, "height width"],
) -> Iterator[tuple[int, Bool[ndarray, "_ _"], tuple[int, int]]]:
    """Yields each non-negative id that occurs, its cropped mask, and the crop's (top, left)."""
    from scipy import ndimage

    for index, box in enumerate(ndimage.find_objects(ids + 1)):
        if box is not None:
            yield index, ids[box] == index, (box[0].start, box[1].start)
