"""Rasterising polygons and run lengths, at the cost of the shape's bounding box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ovs_jax.core.types import Bool, Float, Int, ndarray
from ovs_jax.data.images import MAX_PIXELS
from ovs_jax.ops.segments import Segment, Size

type Points = Float[ndarray, "points 2"]
"""x and y, in pixels."""


class Window(NamedTuple):
    """A crop of a mask, whose first pixel is at (`top`, `left`) of the image."""

    pixels: Bool[ndarray, "rows columns"]
    top: int = 0
    left: int = 0

    def to_segment(self, label: int, size: Size) -> Segment:
        """Clips it to an image of `size`."""
        top, left = max(self.top, 0), max(self.left, 0)
        pixels = self.pixels[top - self.top :, left - self.left :]
        pixels = pixels[: max(size[0] - top, 0), : max(size[1] - left, 0)]
        return Segment.from_window(label, "", 1, pixels, (top, left), size)


EMPTY_WINDOW = Window(np.zeros((0, 0), bool))


def create_box(left: float, top: float, right: float, bottom: float) -> Points:
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)


def fill_polygons(polygons: Sequence[Points], size: Size, *, degrees: float = 0) -> Window:
    """Returns the union of `polygons` by COCO's rule, each rotated clockwise about its centre."""
    from pycocotools import mask

    coordinates = [_rotate(x, degrees).ravel().tolist() for x in polygons if len(x) >= 3]
    if not coordinates:
        return EMPTY_WINDOW
    return decode_coco_rle(mask.merge(mask.frPyObjects(coordinates, *size)), size)


def _rotate(points: Points, degrees: float) -> Points:
    if not degrees:
        return points
    cosine, sine, centre = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), points.mean(0)
    return centre + (points - centre) @ np.array([[cosine, sine], [-sine, cosine]])


def decode_coco_rle(rle: dict[str, Any], size: Size) -> Window:
    """Decodes COCO's column-major run lengths, given as numbers or as compressed text."""
    if tuple(rle["size"]) != size:
        raise ValueError(f"a mask is {rle['size']} pixels, and its image {list(size)}")
    counts = rle["counts"]
    runs = counts if isinstance(counts, list) else _decompress_runs(counts)
    pixels, left, top = decode_runs(runs, size[::-1])
    return Window(pixels.T, top, left)


def _decompress_runs(text: str | bytes) -> Int[ndarray, " runs"]:
    """Reads signed numbers of 5 bits per character. pycocotools only decodes to a whole image."""
    codes = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8) - np.int64(48)
    ends = np.flatnonzero(codes & 0x20 == 0)
    starts = np.append(0, ends[:-1] + 1)
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, ends + 1 - starts))
    runs = np.add.reduceat((codes & 0x1F) << shifts, starts)
    runs -= (codes[ends] & 0x10) << (shifts[ends] + 1)
    for first in (1, 2):  # From the fourth on, each is the difference from the run before last.
        runs[first::2] = np.cumsum(runs[first::2])
    return runs


def decode_runs(runs: Sequence[int] | Int[ndarray, " runs"], size: Size) -> Window:
    """Decodes alternating lengths of unset and set pixels, in row-major order."""
    lengths, (height, width) = np.asarray(runs, np.int64), size
    if not lengths.sum() == height * width <= MAX_PIXELS or lengths.min() < 0:
        raise ValueError("a mask's runs do not add up to its size")
    stops, set_lengths = np.cumsum(lengths)[1::2], lengths[1::2]
    stops, set_lengths = stops[set_lengths > 0], set_lengths[set_lengths > 0]
    if not len(stops):
        return EMPTY_WINDOW
    rows, columns = np.divmod(stops - set_lengths, width)
    top, bottom = int(rows[0]), int(stops[-1] - 1) // width + 1
    left, right = int(columns.min()), int((columns + set_lengths).max())
    if right > width:  # A run continues in the next row.
        left, right = 0, width
    starts = (rows - top) * (right - left) + columns - left
    edges = np.stack([starts, starts + set_lengths], axis=1).ravel()
    window_runs = np.diff(edges, prepend=0, append=(bottom - top) * (right - left))
    pixels = np.repeat(np.arange(len(window_runs)) % 2 == 1, window_runs)
    return Window(pixels.reshape(bottom - top, right - left), top, left)
