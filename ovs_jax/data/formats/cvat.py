"""CVAT's own XML, "CVAT for images 1.1"."""

import functools
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from ovs_jax.core.errors import UserError
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.formats import discovery, outlines, rasterizing
from ovs_jax.data.formats.discovery import DatasetCandidate, resolve_case, translate_parse_errors
from ovs_jax.data.formats.tables import Entry, Table
from ovs_jax.data.images import check_size
from ovs_jax.data.listing import list_files
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import Sample
from ovs_jax.data.vocabulary import Vocabulary, normalize_name, translate_reserved_names
from ovs_jax.ops.segments import Size

_FORMAT = "CVAT's"
_RANK = 7
_AREA_TYPES = ("polygon", "mask", "box", "ellipse")
_OTHER_TYPES = ("tag", "points", "polyline", "skeleton", "cuboid")
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(180) / 180).view(float).reshape(-1, 2)


def find(directory: Path) -> Iterator[DatasetCandidate]:
    for path in list_files(directory, ".xml")[:10]:
        if discovery.contains_strings(path, "<annotations>", "<meta>"):
            subsets = [""]
            if discovery.contains_strings(path, ' subset="'):  # A project's export.
                subsets = sorted({x.get("subset", "") for x in _parse_xml(path).iter("image")})
            for subset in subsets:
                opener = functools.partial(_open_dataset, path, subset)
                split = subset or discovery.get_split_name(directory)
                yield DatasetCandidate("cvat", split, path, opener, _RANK)


def _parse_xml(path: Path) -> Element:
    with translate_parse_errors(path, _FORMAT):
        return ElementTree.parse(path).getroot()


def _get_label_key(shape: Element) -> str:
    return normalize_name(shape.get("label", ""))


def _create_table(
    path: Path, root: Element, warnings: outlines.WarningCollector
) -> tuple[Table, dict[str, int]]:
    """Returns the classes, and the label of each key. Labels that have no area are not classes."""
    shapes = [shape for image in root.iter("image") for shape in image.iter()]
    used = set(map(_get_label_key, shapes))
    with_area = {_get_label_key(x) for x in shapes if x.tag in _AREA_TYPES}
    names: dict[str, str] = {}
    for label in root.iterfind("meta//labels/label"):
        name, kind = (label.findtext("name") or "").strip(), label.findtext("type")
        if (key := normalize_name(name)) in with_area or not (key in used or kind in _OTHER_TYPES):
            names[name] = key
        elif kind != "tag":
            warnings.add(outlines.AREALESS_LABEL_WARNING, name)
    entries = (Entry(i, translate_reserved_names((name,))) for i, name in enumerate(names))
    table = outlines.create_table_with_background(path, entries)
    return table, {key: table.values[i] for i, key in enumerate(names.values())}


def _open_dataset(path: Path, subset: str, given: Vocabulary | None) -> Dataset:
    root = _parse_xml(path)
    if root.find("track") is not None:
        raise UserError(f'{path} holds tracks. Export the task as "CVAT for images".')
    table, labels = _create_table(path, root, warnings := outlines.WarningCollector())

    images = [x for x in root.iter("image") if x.get("subset", "") == subset]
    directories = path.parent / "images" / subset, path.parent / "images", path.parent
    directory = next(filter(Path.is_dir, map(resolve_case, directories)))
    image_paths = discovery.resolve_image_names(directory, [x.get("name", "") for x in images])
    readers, problems = [], []
    for image, image_path in zip(images, image_paths, strict=True):
        name, areas = image.get("name"), [x for x in image if x.tag in _AREA_TYPES]
        if unknown := [x.get("label") for x in areas if _get_label_key(x) not in labels]:
            problems.append(f"{path} gives {name} the unlisted label {unknown[0]!r}.")
        elif image_path is None:
            problems.append(f'{path} names {name}, which is missing. Export with "Save images".')
        else:
            for kind in {x.tag for x in image} - {"polygon", "mask", "ellipse", "tag"}:
                warning = outlines.BOX_WARNING if kind == "box" else outlines.ZERO_AREA_WARNING
                warnings.add(warning, name)
            if not areas:
                warnings.add(outlines.EMPTY_IMAGE_WARNING, name)
            origin = f"{path}: {name}"
            annotate = functools.partial(_read_annotation, image, table.vocabulary, labels, origin)
            readers.append(Reader(image_path, annotate, origin, image.get("id", "")))
    return table.create_dataset(readers, problems, warnings.format_notes(), has_instances=True)


def _read_annotation(
    image: Element, vocabulary: Vocabulary, labels: dict[str, int], origin: str, _: Size
) -> Sample:
    with translate_parse_errors(origin, _FORMAT):
        size = int(image.attrib["height"]), int(image.attrib["width"])
        check_size(*size, origin)
        areas = [x for x in image if x.tag in _AREA_TYPES]
        areas.sort(key=lambda x: int(x.get("z_order", 0)))
        shapes = [_create_shape(x, labels[_get_label_key(x)]) for x in areas]
        return outlines.build_sample(shapes, size, vocabulary, by_area=False)


def _create_shape(element: Element, label: int) -> outlines.Shape:
    def get_numbers(*names: str) -> list[float]:
        return [float(element.attrib[name]) for name in names]

    group = int(element.get("group_id", 0)) or None
    if element.tag == "mask":
        top, left, height, width = map(int, get_numbers("top", "left", "height", "width"))
        runs = [int(x) for x in element.attrib["rle"].split(",")]
        pixels, row, column = rasterizing.decode_runs(runs, (height, width))
        window = rasterizing.Window(pixels, top + row, left + column)
        return outlines.Shape(label, (), lambda *_: window, group)
    if element.tag == "polygon":
        coordinates = element.attrib["points"].replace(";", ",").split(",")
        points = np.array(coordinates, float).reshape(-1, 2)
    elif element.tag == "box":
        points = rasterizing.create_box(*get_numbers("xtl", "ytl", "xbr", "ybr"))
    else:
        points = get_numbers("cx", "cy") + _UNIT_CIRCLE * get_numbers("rx", "ry")
    draw = functools.partial(rasterizing.fill_polygons, degrees=float(element.get("rotation", 0)))
    return outlines.Shape(label, [points], draw, group)
