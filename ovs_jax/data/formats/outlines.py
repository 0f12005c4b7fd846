"""Converting annotated shapes to a sample's label maps."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ovs_jax.core.errors import format_list
from ovs_jax.data.formats.rasterizing import Points, Window, fill_polygons
from ovs_jax.data.formats.tables import ADDED_BACKGROUND_ID, Entry, Table
from ovs_jax.data.sample import IGNORE, NO_IMAGE, Instance, Sample
from ovs_jax.data.vocabulary import BACKGROUND, Vocabulary, is_background, normalize_name
from ovs_jax.ops.segments import Segment, Size, intersect_boxes, to_relative_box

_MAX_DISTANCE = 4  # In image sizes. Rasterising a long outline takes much memory.
_NORMALIZED_LIMIT = 1.1
_IGNORE_NAMES = ("ignore", "ignored", "ignore region", "ignore regions", "ignored regions")


class Shape(NamedTuple):
    """One annotated shape. Those with the same `label` and `group` are parts of one object.

    Attributes:
        label: The class index, or `IGNORE`.
        polygons: The coordinates. A shape that is stored as pixels has none.
        draw: Rasterises `polygons`, given the image's size.
        group: The id that it shares with the object's other parts, if any.
        crowd: Whether it covers several objects.
    """

    label: int
    polygons: Sequence[Points]
    draw: Callable[[Sequence[Points], Size], Window] = fill_polygons
    group: Hashable = None
    crowd: bool = False


class WarningCollector:
    """Groups file names by warning, for a dataset's notes."""

    def __init__(self) -> None:
        self._files: dict[str, dict[object, None]] = collections.defaultdict(dict)

    def add(self, warning: str, file: object) -> None:
        self._files[warning][file] = None

    def format_notes(self) -> list[str]:
        return [f"{warning}: {format_list(files)}." for warning, files in self._files.items()]


BOX_WARNING = "Boxes are read as filled rectangles"
ZERO_AREA_WARNING = "Shapes with no area are skipped"
EMPTY_IMAGE_WARNING = "Images with no outline count as all background"
AREALESS_LABEL_WARNING = "Labels of only points and lines are not classes"


def is_ignore_name(name: str) -> bool:
    """Returns whether shapes with the label `name` mark pixels to ignore."""
    return normalize_name(name.replace("_", " ").replace("-", " ")) in _IGNORE_NAMES


def create_table_with_background(source: object, entries: Iterable[Entry]) -> Table:
    """Returns a table with a class for unannotated pixels, which is appended if it is missing."""
    entries = [
        x._replace(names=()) if x.names and is_ignore_name(x.names[0]) else x for x in entries
    ]
    if not any(is_background(entry.names) for entry in entries):
        entries.append(Entry(ADDED_BACKGROUND_ID, (BACKGROUND,)))
    return Table.from_entries(source, entries)


def get_background_label(vocabulary: Vocabulary) -> int:
    """Returns the label of unannotated pixels."""
    return next((i for i, x in enumerate(vocabulary.classes) if is_background(x)), IGNORE)


def list_present_labels(labels: Iterable[int], vocabulary: Vocabulary) -> frozenset[int]:
    """Returns `Reader.present_labels` for an image whose shapes have `labels`."""
    return frozenset({*labels, get_background_label(vocabulary)} - {IGNORE})


def build_sample(
    shapes: Sequence[Shape], size: Size, vocabulary: Vocabulary, *, by_area: bool
) -> Sample:
    """Draws later shapes on top or, with `by_area`, smaller ones. A stuff class is one segment.

    A shape of the background or of `IGNORE` is a hole in the objects below it.
    """
    background, things = get_background_label(vocabulary), vocabulary.things
    hole_labels = {background, IGNORE} - things
    parts = _rasterize(shapes, size)
    if by_area:
        top_labels = things | hole_labels
        parts.sort(key=lambda x: (x[0].label in top_labels, not x[0].crowd, -x[1].area))
    labels, segments = np.full(size, background, np.int32), np.ones(size, np.int32)
    groups: dict[Hashable, list[tuple[Shape, Segment]]] = {(background, None): []}
    segment_ids: dict[Hashable, int] = {(background, None): 1}
    holes = [(i, part) for i, (shape, part) in enumerate(parts) if shape.label in hole_labels]
    for index, (shape, part) in enumerate(parts):
        key: Hashable = shape.label, None
        inside = part.crop
        if shape.label in things:
            key = index if shape.group is None else (shape.label, shape.group)
        labels[part.slices][inside] = shape.label
        segments[part.slices][inside] = segment_ids.setdefault(key, len(segment_ids) + 1)
        visible = _subtract_holes(part, [hole for i, hole in holes if i > index], size)
        groups.setdefault(key, []).append((shape, visible))
    crowd = np.array([False, *(any(x.crowd for x, _ in group) for group in groups.values())])
    outlines = tuple(
        Instance(Segment.union([part for _, part in group]), bool(is_crowd))
        for group, is_crowd in zip(groups.values(), crowd[1:], strict=True)
        if group and group[0][0].label in things
    )
    segments[labels == IGNORE] = 0
    return Sample(NO_IMAGE, labels, segments, crowd, outlines=outlines)


def _rasterize(shapes: Sequence[Shape], size: Size) -> list[tuple[Shape, Segment]]:
    """Draws the shapes in order. Of identical ones, only the last is kept."""
    scale = size[::-1] if _are_normalized(shapes) else 1
    parts: dict[Hashable, tuple[Shape, Segment]] = {}
    for shape in shapes:
        polygons = [points * scale for points in shape.polygons]
        for points in polygons:
            if not np.all(np.abs(points) <= _MAX_DISTANCE * max(size) + 1000):
                raise ValueError(f"a point lies at {np.abs(points).max():g}, far outside its image")
        part = shape.draw(polygons, size).to_segment(shape.label, size)
        key = shape.label, shape.group, shape.crowd, part.box, np.packbits(part.crop).tobytes()
        parts.pop(key, None)
        parts[key] = shape, part
    return list(parts.values())


def _are_normalized(shapes: Sequence[Shape]) -> bool:
    """Returns whether the coordinates are fractions of the image's width and height."""
    coordinates = [np.concatenate(shape.polygons) for shape in shapes if shape.polygons]
    fractional = [x for x in coordinates if x.size and np.abs(x).max() <= _NORMALIZED_LIMIT]
    has_fractions = any(
        len(x) > 1 and np.ptp(x, axis=0).all() and (x % 1).any() for x in fractional
    )
    if has_fractions and len(fractional) < sum(bool(x.size) for x in coordinates):
        raise ValueError("some coordinates are fractions from 0 to 1, and others are pixels")
    return has_fractions


def _subtract_holes(part: Segment, holes: Sequence[Segment], size: Size) -> Segment:
    boxes = [(hole, box) for hole in holes if (box := intersect_boxes(part.slices, hole.slices))]
    if not boxes:
        return part
    pixels = part.crop
    for hole, box in boxes:
        pixels[to_relative_box(box, part.slices)] &= ~hole.crop_mask(*box)
    return Window(pixels, part.box[1], part.box[0]).to_segment(part.label, size)
