"""YOLO segmentation, as Ultralytics and Roboflow write it: a text file of polygons per image."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ovs_jax.core.errors import UserError, format_count
from ovs_jax.data.class_lists import read_text
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.formats import discovery, masks, outlines, rasterizing, yolo_config
from ovs_jax.data.formats.discovery import DatasetCandidate, resolve_case, translate_parse_errors
from ovs_jax.data.formats.tables import Entry, Table, create_entries, read_list_entries
from ovs_jax.data.listing import find_files, find_images, list_files, list_subdirectories
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import Sample
from ovs_jax.data.vocabulary import Vocabulary, translate_reserved_names
from ovs_jax.ops.segments import Size

_FORMAT = "YOLO's"
_RANK = 7
_MAX_COORDINATE = 1.5  # Points may lie slightly outside the image. Larger numbers are pixels.
_CLASS_LISTS = ("classes.txt", "obj.names")


def find(directory: Path) -> Iterator[DatasetCandidate]:
    configured = [x for path in list_files(directory, ".yaml", ".yml") for x in _find_splits(path)]
    if configured:
        yield from configured
        return
    image_root, label_root = (resolve_case(directory / name) for name in ("images", "labels"))
    names = (x.name for x in list_subdirectories(label_root))
    for name in "", *(x for x in names if discovery.get_split_kind(x) or x.lower() == "default"):
        images, labels = resolve_case(image_root / name), label_root / name
        if images.is_dir() and not all(map(_is_class_list, list_files(labels, ".txt"))):
            opener = functools.partial(_open_dataset, [images], None, directory)
            split = name or discovery.get_split_name(directory)
            yield DatasetCandidate("yolo", split, labels, opener, _RANK, images)


def _is_class_list(path: Path) -> bool:
    return path.name.lower() == "classes.txt"


def _find_splits(path: Path) -> Iterator[DatasetCandidate]:
    for split, root, sources in yolo_config.locate_splits(path, yolo_config.read_config(path)):
        images = sources[0] if len(sources) == 1 and sources[0].is_dir() else None
        opener = functools.partial(_open_dataset, sources, path, root)
        yield DatasetCandidate("yolo", split, path, opener, _RANK, images)


def _get_label_path(image_path: Path, resolve: Callable[[Path], Path] = resolve_case) -> Path:
    """Replaces the last `images` of the path by `labels`, if that directory exists."""
    parts = list(image_path.parts)
    indices = [index for index, part in enumerate(parts) if part.lower() == "images"]
    if indices and resolve(Path(*parts[: indices[-1]], "labels")).is_dir():
        parts[indices[-1]] = "labels"
    return resolve(Path(*parts))


def _create_table(config_path: Path | None, directory: Path, given: Vocabulary | None) -> Table:
    label_directory = _get_label_path(directory)
    config_path = config_path or discovery.find_nearby_file(label_directory, ["data.yaml"], 2)
    config = yolo_config.read_config(config_path) if config_path else {}
    if "kpt_shape" in config:
        raise UserError(f"{config_path} describes poses. Export YOLO segmentation.")
    source: object
    if names := config.get("names"):
        with translate_parse_errors(source := config_path, _FORMAT):
            if isinstance(names, str):
                raise ValueError("`names` is not a list such as [cat, dog]")
            rows = names.items() if isinstance(names, dict) else enumerate(names)
            entries = sorted(Entry(int(i), translate_reserved_names((x.strip(),))) for i, x in rows)
    elif path := discovery.find_nearby_file(label_directory, _CLASS_LISTS, 2) or (
        config_path and discovery.find_nearby_file(config_path.parent, _CLASS_LISTS, 0)
    ):
        source, entries = path, read_list_entries(path)
    elif given:
        source, entries = "the list of classes", create_entries(given)
    elif config_path:
        raise UserError(f"{config_path} has no `names`. Add them, or give --classes-file.")
    else:
        raise UserError(f"No data.yaml or classes.txt names the classes of {directory}. Add one.")
    if str(config.get("nc", len(entries))) != str(len(entries)):
        count = format_count(len(entries), "name")
        raise UserError(f"{config_path} has `nc: {config['nc']}`, but {source} has {count}.")
    return outlines.create_table_with_background(source, entries)


def _pair_files(
    sources: Sequence[Path], root: Path
) -> tuple[list[tuple[str, Path, Path | None]], list[str]]:
    """Returns each image's key, path and label file, if it has one, and the problems."""
    files: list[tuple[str, Path, Path | None]] = []
    problems, resolve = [], discovery.create_case_resolver()
    for source in sources:
        if source.is_dir():
            directory = _get_label_path(source)
            images = masks.index_by_stem(find_images(source), source)
            paths = (x for x in find_files(directory, [".txt"]) if not _is_class_list(x))
            labels = masks.index_by_stem(paths, directory)
            pairs, unpaired = masks.pair_files(images, labels, (source, directory), sparse=True)
            label_paths = {pair.image: pair.mask for pair in pairs}
            files += [(key, image, label_paths.get(image)) for key, image in images]
            problems += unpaired
            continue
        for line in filter(None, map(str.strip, read_text(source).splitlines())):
            if image := yolo_config.locate_file([source.parent, root], line, resolve):
                path = _get_label_path(image.with_suffix(".txt"), resolve)
                files.append((image.stem, image, path if path.exists() else None))
            else:
                problems.append(f"{source} names the image {line}, which is missing.")
    return list(dict.fromkeys(files)), problems


def _open_dataset(
    sources: Sequence[Path], config_path: Path | None, root: Path, given: Vocabulary | None
) -> Dataset:
    table, warnings = _create_table(config_path, sources[0], given), outlines.WarningCollector()
    if config_path and not root.samefile(config_path.parent):
        warnings.add(f"The images are read from the `path` of {config_path}", root)
    files, problems = _pair_files(sources, root)
    readers, row_lengths = [], set()
    for key, image, path in files:
        try:
            rows = _read_rows(path, table)
        except UserError as error:
            problems.append(str(error))
            continue
        row_lengths |= (lengths := {len(coordinates) for _, coordinates in rows})
        if 4 in lengths or not rows:
            warnings.add(outlines.BOX_WARNING if rows else outlines.EMPTY_IMAGE_WARNING, image.name)
        present = outlines.list_present_labels((label for label, _ in rows), table.vocabulary)
        annotate = functools.partial(_read_annotation, path, table)
        readers.append(Reader(image, annotate, str(path), key, present))
    if row_lengths == {4}:
        problems.append(f"The labels of {sources[0]} hold only boxes. Export YOLO segmentation.")
    elif readers and not row_lengths and not problems:
        problems.append(f"No image of {sources[0]} has labels in {_get_label_path(sources[0])}.")
    return table.create_dataset(readers, problems, warnings.format_notes(), has_instances=True)


def _read_rows(path: Path | None, table: Table) -> list[tuple[int, np.ndarray]]:
    """Returns each object's label and coordinates. An image with no label file has no objects."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines() if path else (), start=1):
        if not line.strip():
            continue
        with translate_parse_errors(location := f"{path}, line {number},", _FORMAT):
            class_id, *coordinates = map(float, line.split())
            if len(coordinates) % 2 or len(coordinates) < 4:
                raise ValueError(f"it has {len(coordinates)} coordinates, not 2 or more x y pairs")
            if not (maximum := np.abs(coordinates).max()) <= _MAX_COORDINATE:
                raise ValueError(f"{maximum:g} is not a normalised coordinate from 0 to 1")
        if class_id not in table.declared:
            raise UserError(f"{location} has the class {class_id:g}, which {table.source} lacks.")
        rows.append((table.values[int(class_id)], np.array(coordinates)))
    return rows


def _read_annotation(path: Path | None, table: Table, size: Size) -> Sample:
    shapes = []
    for label, coordinates in _read_rows(path, table):
        if len(coordinates) == 4:
            centre, half_size = coordinates[:2], coordinates[2:] / 2
            coordinates = rasterizing.create_box(*centre - half_size, *centre + half_size)
        shapes.append(outlines.Shape(label, [coordinates.reshape(-1, 2) * size[::-1]]))
    return outlines.build_sample(shapes, size, table.vocabulary, by_area=True)
