"""Labelme: a JSON file for each image. Shapes are drawn as Labelme's own converters do."""

import base64
import contextlib
import functools
import io
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ovs_jax.core.errors import UserError
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.formats import discovery, outlines, rasterizing
from ovs_jax.data.formats.discovery import DatasetCandidate, translate_parse_errors
from ovs_jax.data.formats.tables import Entry, Table, read_list_entries
from ovs_jax.data.images import UnreadableImageError, check_size
from ovs_jax.data.listing import find_files, find_images, list_files, list_subdirectories
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.data.vocabulary import Vocabulary, normalize_name, translate_reserved_names
from ovs_jax.ops.segments import Size

_FORMAT = "Labelme's"
_RANK = 10
_LINE_WIDTH, _POINT_RADIUS = 10, 5
_WARNINGS = {
    "rectangle": outlines.BOX_WARNING,
    **dict.fromkeys(("point", "line", "linestrip"), "Points and lines are drawn 10 pixels wide"),
}

type Json = dict[str, Any]
type ImageSource = Path | Callable[[], Image.Image]


def find(directory: Path) -> Iterator[DatasetCandidate]:
    parts = [x for x in list_subdirectories(directory) if not discovery.get_split_kind(x.name)]
    if _has_labelme_files(directory) or (len(parts) > 1 and all(map(_has_labelme_files, parts))):
        opener = functools.partial(_open_dataset, directory)
        split = discovery.get_split_name(directory)
        yield DatasetCandidate("labelme", split, directory, opener, _RANK, directory)


def _is_labelme(path: Path) -> bool:
    return discovery.contains_strings(path, '"shapes"')


def _has_labelme_files(directory: Path) -> bool:
    return any(map(_is_labelme, list_files(directory, ".json")[:5]))


def _get_label_key(name: str) -> str | None:
    """Returns None for the names that mean ignore."""
    names = translate_reserved_names((name.strip(),))
    return normalize_name(names[0]) if names and not outlines.is_ignore_name(name) else None


def _is_in_split(path: Path, directory: Path) -> bool:
    return any(map(discovery.get_split_kind, path.relative_to(directory).parts[:-1]))


def _is_drawn(shape: Json) -> bool:
    """Excludes polygons of under 3 points, and the "points" that prompt Labelme's AI tools."""
    kind = _get_type(shape)
    return kind != "points" and len(shape["points"]) >= (3 if kind == "polygon" else 1)


def _list_names(record: Json) -> set[str]:
    return {shape["label"].strip() for shape in filter(_is_drawn, record["shapes"])}


def _list_sibling_names(directory: Path) -> set[str]:
    """Returns the label names of the other splits, so that all splits have the same classes."""
    names: set[str] = set()
    directory = Path(os.path.abspath(directory))
    splits = list(filter(discovery.get_split_name, list_subdirectories(directory.parent)))
    for split in set(splits) - {directory} if discovery.get_split_name(directory) else ():
        for path in find_files(split, [".json"]):
            # Opening that split reports a malformed file.
            with contextlib.suppress(UserError), translate_parse_errors(path, _FORMAT):
                names |= _list_names(json.loads(path.read_bytes()))
    return names


def _create_table(directory: Path, names: set[str]) -> Table:
    """Reads the class list near `directory`, or else sorts the label `names` in use."""
    if source := discovery.find_nearby_file(directory, ["labels.txt", "classes.txt"]):
        entries = read_list_entries(source, literal_names=set(map(normalize_name, names)))
    else:
        unique = {_get_label_key(name): name for name in sorted(names) if name}.values()
        entries = [Entry(i, translate_reserved_names((name,))) for i, name in enumerate(unique)]
    if all(entry.value == index for index, entry in enumerate(entries)):  # "__ignore__" has no id.
        entries = [Entry(i, x.names) for i, x in enumerate(x for x in entries if x.names)]
    return outlines.create_table_with_background(source or directory, entries)


def _open_dataset(directory: Path, given: Vocabulary | None) -> Dataset:
    images = [x for x in find_images(directory) if not _is_in_split(x, directory)]
    by_stem = {discovery.normalize_path(x.with_suffix("")): x for x in images}
    by_folded_stem = {stem.casefold(): image for stem, image in by_stem.items()}
    annotations: dict[Path, tuple[ImageSource, set[str]]] = {}
    problems, warnings, resolve = [], outlines.WarningCollector(), discovery.create_case_resolver()
    for path in find_files(directory, [".json"]):
        stem = discovery.normalize_path(path.with_suffix(""))
        sibling = by_stem.get(stem) or by_folded_stem.get(stem.casefold())
        if _is_in_split(path, directory) or (not sibling and not _is_labelme(path)):
            continue
        try:
            with translate_parse_errors(path, _FORMAT):
                record = json.loads(path.read_bytes())
                annotations[path] = _find_image(path, record, sibling, resolve), _list_names(record)
                kinds = [_get_type(shape) for shape in record["shapes"] if _is_drawn(shape)]
                for warning in filter(None, map(_WARNINGS.get, kinds)):
                    warnings.add(warning, path.name)
                if len(kinds) < len(record["shapes"]):
                    warnings.add(outlines.ZERO_AREA_WARNING, path.name)
                if not kinds:
                    warnings.add(outlines.EMPTY_IMAGE_WARNING, path.name)
        except UserError as error:
            problems.append(str(error))
    annotated = {image for image, _ in annotations.values()}
    for skipped in (x for x in by_stem.values() if x not in annotated):
        warnings.add("Images with no JSON file are skipped", skipped.name)

    used_names = _list_sibling_names(directory).union(*(x for _, x in annotations.values()))
    table = _create_table(directory, used_names)
    groups = enumerate(table.vocabulary.get_unique_synonyms())
    labels: dict[str | None, int] = {normalize_name(x): i for i, group in groups for x in group}
    labels[None] = IGNORE
    readers = []
    for path, (image, names) in annotations.items():
        if unknown := sorted(name for name in names if _get_label_key(name) not in labels):
            problems.append(f"{path} has the label {unknown[0]!r}, which {table.source} lacks.")
            continue
        annotate = functools.partial(_read_annotation, path, table.vocabulary, labels)
        key = discovery.normalize_path(path.relative_to(directory).with_suffix(""))
        readers.append(Reader(image, annotate, str(path), key))
    return table.create_dataset(readers, problems, warnings.format_notes(), has_instances=True)


def _find_image(
    path: Path, record: Json, sibling: Path | None, resolve: Callable[[Path], Path]
) -> ImageSource:
    """Prefers the `sibling` with the same stem, since renaming both makes `imagePath` stale."""
    stated = path.parent / discovery.normalize_path(record.get("imagePath") or "")
    if sibling:
        return stated if stated.stem == sibling.stem and stated.is_file() else sibling
    if record.get("imageData"):
        return functools.partial(_open_embedded_image, path)
    parents = Path(os.path.abspath(path)).parents
    mirrored = (x.parent / "images" / parents[0].relative_to(x) for x in parents[:2])
    for directory in stated.parent, parents[0], *mirrored:
        if (image := resolve(directory / stated.name)).is_file():
            return image
    raise UserError(f"{path} names the image {record.get('imagePath')}, which is missing.")


def _decode_base64_image(text: str) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(text)))


def _open_embedded_image(path: Path) -> Image.Image:
    try:
        return _decode_base64_image(json.loads(path.read_bytes())["imageData"])
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(f"Cannot read the image inside {path}.") from error


def _read_annotation(
    path: Path, vocabulary: Vocabulary, labels: dict[str | None, int], size: Size
) -> Sample:
    with translate_parse_errors(path, _FORMAT):
        record = json.loads(path.read_bytes())
        if record.get("imageHeight") and record.get("imageWidth"):
            size = int(record["imageHeight"]), int(record["imageWidth"])
            check_size(*size, path)
        drawn = filter(_is_drawn, record["shapes"])
        shapes = [_create_shape(x, labels[_get_label_key(x["label"])]) for x in drawn]
        return outlines.build_sample(shapes, size, vocabulary, by_area=False)


def _get_type(shape: Json) -> str:
    """X-AnyLabeling's "rotation" lists the rotated corners, as "oriented_rectangle" does."""
    kind = shape.get("shape_type") or "polygon"
    return "polygon" if kind in ("oriented_rectangle", "rotation") else kind


def _create_shape(shape: Json, label: int) -> outlines.Shape:
    kind, points = _get_type(shape), np.array([(x, y) for x, y in shape["points"]], float)
    if kind != "mask":
        draw = functools.partial(_draw_shape, kind)
        return outlines.Shape(label, [points.reshape(-1, 2)], draw, shape.get("group_id"))
    try:
        pixels = np.asarray(_decode_base64_image(shape["mask"]).convert("L")) > 0
    except OSError as error:
        raise ValueError("a shape's mask is not a PNG") from error
    window = rasterizing.Window(pixels, int(points[0, 1]), int(points[0, 0]))
    return outlines.Shape(label, (), lambda *_: window, shape.get("group_id"))


def _draw_shape(
    kind: str, polygons: Sequence[rasterizing.Points], size: Size
) -> rasterizing.Window:
    (points,) = polygons
    if kind == "rectangle" and len(set(points[:, 0].round())) > 2:  # Four rotated corners.
        kind = "polygon"
    radius = math.dist(*points) if kind == "circle" else _POINT_RADIUS
    margin = max(radius, _LINE_WIDTH) + 1
    bounds = [points.min(axis=0) - margin, points.max(axis=0) + margin]
    start, stop = np.clip(bounds, 0, size[::-1]).astype(int)
    image = Image.new("L", tuple((stop - start).tolist()))
    canvas, points = ImageDraw.Draw(image), points - start
    if kind == "polygon":
        canvas.polygon(points.ravel().tolist(), fill=1, outline=1)
    elif kind == "rectangle":
        canvas.rectangle([*points.min(axis=0), *points.max(axis=0)], fill=1, outline=1)
    elif kind in ("circle", "point"):
        canvas.ellipse([*points[0] - radius, *points[0] + radius], fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        canvas.line(points.ravel().tolist(), fill=1, width=_LINE_WIDTH)
    else:
        raise ValueError(f"it has a shape of the unknown type {kind!r}")
    return rasterizing.Window(np.asarray(image) > 0, int(start[1]), int(start[0]))
