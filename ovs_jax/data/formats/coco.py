"""COCO's JSON formats, and those built on them: LVIS, COCO-Stuff, CVAT's and Roboflow's exports."""

import collections
import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np

from ovs_jax.core.errors import UserError
from ovs_jax.data.dataset import Dataset, Protocol
from ovs_jax.data.formats import discovery, outlines, panoptic, rasterizing
from ovs_jax.data.formats.discovery import DatasetCandidate, resolve_case, translate_parse_errors
from ovs_jax.data.formats.panoptic import is_flag_set, normalize_id
from ovs_jax.data.formats.tables import Entry, Table, expand_category_name
from ovs_jax.data.images import check_size
from ovs_jax.data.listing import list_files, list_subdirectories
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.data.vocabulary import Vocabulary, translate_reserved_names
from ovs_jax.ops.segments import Size

_RANKS = {"coco_panoptic": 6, "coco_instances": 7, "coco_stuff": 8, "lvis": 9}
_MAX_JSON_FILE_COUNT = 50  # A directory with more has one for each image, which is not COCO.
_MASK_DIRECTORY_WORDS = {"panoptic", "mask", "masks", "labels", "stuffthingmaps"}
_STUFF_OTHER_ID = 183
_STUFF_NAMES = ('"building-other"', '"wall-brick"')  # Category names that only COCO-Stuff has.
_LVIS_MAX_INSTANCES = 300
_LVIS_GROUPS = {"ap_rare": "r", "ap_common": "c", "ap_frequent": "f"}

type Json = dict[str, Any]


def find(directory: Path) -> Iterator[DatasetCandidate]:
    paths = list_files(directory, ".json")
    paths += list_files(resolve_case(directory / "annotations"), ".json")
    for path in paths if len(paths) <= _MAX_JSON_FILE_COUNT else ():
        if format := _detect_format(path):
            words = list(filter(discovery.get_split_kind, re.split(r"[-_. ]", path.stem)))
            split = words[-1] if words else discovery.get_split_name(directory)
            open_index = _open_panoptic if format == "coco_panoptic" else _open_instances
            opener = functools.partial(open_index, format, path, split)
            yield DatasetCandidate(format, split, path, opener, _RANKS[format])


def _detect_format(path: Path) -> str | None:
    belongs_to_masks = path.name == "panoptic.json" and (path.parent / "labels").is_dir()
    if belongs_to_masks or path.name.startswith(("person_keypoints", "captions")):
        return None
    contains = functools.partial(discovery.contains_strings, path)
    if not contains('"annotations"', '"images"'):
        return None
    if path.name.startswith("stuff_") and contains(*_STUFF_NAMES):
        return "coco_stuff"
    if contains('"segments_info"'):
        return "coco_panoptic"
    return "lvis" if contains('"neg_category_ids"') else "coco_instances"


def _find_image_paths(path: Path, split: str, names: Sequence[str]) -> list[Path | None]:
    """Resolves `names` in the directory near the index at `path` that holds the most of them."""
    path = Path(os.path.abspath(path))
    root = path.parents[path.parent.name.lower() in ("annotations", "panoptic")]
    probes = [PurePosixPath(discovery.normalize_path(x)) for x in names[:: len(names) // 20 + 1]]
    index_words, resolve = _list_words(f"{path.stem} {split}"), discovery.create_case_resolver()
    other_splits, excluded = {"train", "val", "test"} - index_words, set(_MASK_DIRECTORY_WORDS)
    for other in list_files(path.parent, ".json") if probes else ():
        # Frames of different splits often have the same names.
        kinds = _list_words(other.stem) & other_splits
        if kinds and discovery.contains_strings(other, probes[0].name):
            excluded |= kinds

    def is_allowed(directory: Path) -> bool:
        return excluded.isdisjoint(_list_words(os.path.relpath(directory, root)))

    def score_directory(directory: Path) -> tuple[int, ...]:
        """Returns the number of `probes` in `directory`, and then tie-breakers."""
        count = sum(_holds_image(directory, name, resolve) for name in probes)
        words, is_root = _list_words(os.path.relpath(directory, root)), directory == root
        hints = len(words & index_words), not words & other_splits, is_root, "images" in words
        return (count, *hints, -len(directory.parts)) if count else (0, is_root)

    directories, level = [root, root.parent / "images", root.parent / "coco"], [root]
    for _ in range(3):
        level = [x for parent in level for x in list_subdirectories(parent) if is_allowed(x)]
        directories += level
    scores = {directory: score_directory(directory) for directory in directories}
    best, second = sorted(scores, key=scores.__getitem__, reverse=True)[:2]
    if scores[best] == scores[second] and not best.samefile(second):
        raise UserError(
            f"The images of {path} could be those in {best} or in {second}. Move the file to the "
            "correct directory."
        )
    return discovery.resolve_image_names(best, names, is_allowed)


def _list_words(name: str) -> set[str]:
    """Returns the words of `name`, with each split name replaced by its kind."""
    return {discovery.get_split_kind(word) or word for word in discovery.split_words(name)}


def _holds_image(directory: Path, name: PurePosixPath, resolve: Callable[[Path], Path]) -> bool:
    suffixes = (name.parts[i:] for i in range(name.is_absolute(), len(name.parts)))
    return any(os.path.isfile(resolve(directory.joinpath(*parts))) for parts in suffixes)


def _get_category_names(category: Json) -> tuple[str, ...]:
    name = "" if category["name"] is None else str(category["name"]).strip()
    return translate_reserved_names(expand_category_name(name))


def _open_panoptic(format: str, path: Path, split: str, given: Vocabulary | None) -> Dataset:
    index = panoptic.read_index(path)
    with translate_parse_errors(path, "COCO's panoptic"):
        entries = [
            Entry(int(x["id"]), _get_category_names(x), thing=index.things[int(x["id"])])
            for x in index.categories
        ]
    table = Table.from_entries(path, entries, is_published=True)
    names = [x.image["file_name"] for x in index.annotations]
    readers, problems = [], index.problems
    for x, image in zip(index.annotations, _find_image_paths(path, split, names), strict=True):
        if image is None or image == x.path.absolute():
            problems.append(f"{path} names the image {x.image['file_name']}, which is missing.")
            continue
        present = frozenset(table.values[category] for category, _ in x.segments.values())
        annotate = functools.partial(x.read_sample, table)
        readers.append(Reader(image, annotate, str(x.path), x.image["id"], present - {IGNORE}))
    protocol = Protocol(format, ("semantic", "panoptic"))
    return table.create_dataset(readers, problems, [], has_instances=True, protocol=protocol)


def _convert_polygons(entry: Json) -> Json:
    """Stores polygons as arrays, which take a quarter of the memory."""
    if isinstance(polygons := entry.get("segmentation"), list):
        # Some converters write one polygon without the outer list, as numbers or as [x, y] pairs.
        if all(not isinstance(x, list) or _is_point(x) for x in polygons):
            polygons = [polygons]
        entry["segmentation"] = [np.ravel(x).astype(float) for x in polygons if x]
    return entry


def _is_point(values: list) -> bool:
    return len(values) == 2 and not isinstance(values[0], list)


def _load_index(path: Path) -> Json:
    return json.loads(path.read_bytes(), object_hook=_convert_polygons)


def _create_table(
    format: str, path: Path, index: Json, stuff_ids: set[int], warnings: outlines.WarningCollector
) -> Table:
    used = {int(x["category_id"]) for x in index["annotations"]}
    with_area = {int(x["category_id"]) for x in index["annotations"] if _get_geometry(x)}
    supercategories = {x.get("supercategory") for x in index["categories"]}
    entries = []
    for x in sorted(index["categories"], key=lambda x: int(x["id"])):
        value, names = int(x["id"]), _get_category_names(x)
        # Roboflow's first category only represents the project.
        if x.get("supercategory") == "none" and x["name"] in supercategories and value not in used:
            continue
        if format == "lvis":
            names = tuple(dict.fromkeys(n.replace("_", " ") for n in (x["name"], *x["synonyms"])))
        if value == _STUFF_OTHER_ID and value in stuff_ids:
            names = ()
        if value not in with_area and (value in used or x.get("keypoints")):
            warnings.add(outlines.AREALESS_LABEL_WARNING, x["name"])
            names = ()
        entries.append(Entry(value, names, thing=False if value in stuff_ids else None))
    if format == "coco_instances":
        return outlines.create_table_with_background(path, entries)
    return Table.from_entries(path, entries)


def _open_instances(format: str, path: Path, split: str, given: Vocabulary | None) -> Dataset:
    with translate_parse_errors(path, "COCO's"):
        index, stuff_ids = _load_index(path), set()
        if format == "coco_stuff":
            stuff_ids = {int(x["id"]) for x in index["categories"]}
            if (things_path := path.with_name(path.name.replace("stuff", "instances", 1))).exists():
                things = _load_index(things_path)
                index |= {key: index[key] + things[key] for key in ("annotations", "categories")}
        if not any(x.get("segmentation") for x in index["annotations"]):
            content = "only boxes" if index["annotations"] else "no annotations"
            raise UserError(f"{path} holds {content}. Export the outlines, as COCO segmentation.")
        warnings = outlines.WarningCollector()
        table = _create_table(format, path, index, stuff_ids, warnings)
        by_image = collections.defaultdict(list)
        for entry in index["annotations"]:
            # COCO-Stuff's "other" covers the things. Unannotated pixels are ignored without it.
            if not (stuff_ids and entry["category_id"] == _STUFF_OTHER_ID):
                by_image[normalize_id(entry["image_id"])].append(entry)

        images = {(normalize_id(x["id"]), _get_image_name(format, x)): x for x in index["images"]}
        counts = collections.Counter(image_id for image_id, _ in images)
        problems = [f"{path} gives the id {x} to {n} images." for x, n in counts.items() if n > 1]
        problems += [f"{path} annotates unlisted image {x}." for x in by_image if x not in counts]
        readers, image_paths = [], _find_image_paths(path, split, [name for _, name in images])
        for ((image_id, name), image), image_path in zip(images.items(), image_paths, strict=True):
            entries = by_image[image_id]
            if unknown := sorted({int(x["category_id"]) for x in entries} - table.declared):
                problems.append(f"{path} lacks the category {unknown[0]}, which {name} has.")
            elif image_path is None:
                problems.append(f"{path} names the image {name}, which is missing.")
            else:
                shapes = [s for x in entries if (s := _create_shape(x, table, warnings, name))]
                if not shapes and format == "coco_instances":
                    warnings.add(outlines.EMPTY_IMAGE_WARNING, name)
                present = outlines.list_present_labels((x.label for x in shapes), table.vocabulary)
                origin = f"{path}: {name}"
                annotate = functools.partial(_read_annotation, image, shapes, table, origin)
                readers.append(Reader(image_path, annotate, origin, image["id"], present))
        protocol, notes = _create_protocol(format, index["categories"]), warnings.format_notes()
    return table.create_dataset(readers, problems, notes, has_instances=True, protocol=protocol)


def _get_image_name(format: str, image: Json) -> str:
    if format == "lvis" and "coco_url" in image:  # Its `file_name` is absent, or COCO 2014's.
        return "/".join(image["coco_url"].split("/")[-2:])
    return image["file_name"]


def _create_protocol(format: str, categories: list[Json]) -> Protocol:
    if format != "lvis":
        return Protocol(format if format == "coco_stuff" else "")
    groups = {
        name: frozenset(x["id"] for x in categories if x.get("frequency") == letter)
        for name, letter in _LVIS_GROUPS.items()
    }
    return Protocol(format, ("instance",), max_instances=_LVIS_MAX_INSTANCES, groups=groups)


def _get_geometry(entry: Json) -> Literal["runs", "polygons", "box"] | None:
    """Returns which of an annotation's fields gives its area, or None if it has no area."""
    segmentation = entry.get("segmentation") or []
    if isinstance(segmentation, dict):
        return "runs"
    if any(len(polygon) >= 6 for polygon in segmentation):
        return "polygons"
    if entry.get("keypoints"):
        return None
    if box := entry.get("bbox"):  # A box that was dragged up or to the left has a negative side.
        return "box" if all(map(float, box[2:4])) else None
    return "box" if list(map(len, segmentation)) == [4] else None


def _create_shape(
    entry: Json, table: Table, warnings: outlines.WarningCollector, name: str
) -> outlines.Shape | None:
    segmentation, geometry = entry.get("segmentation") or [], _get_geometry(entry)
    if geometry is None:
        warnings.add(outlines.ZERO_AREA_WARNING, name)
        return None
    # CVAT marks every painted mask as a crowd, since COCO stores only crowds as runs.
    crowd = is_flag_set(entry.get("iscrowd")) and "attributes" not in entry
    is_ignored = is_flag_set(entry.get("ignore")) and not crowd
    label = IGNORE if is_ignored else table.values[int(entry["category_id"])]
    shape = outlines.Shape(label, (), crowd=crowd)
    if isinstance(segmentation, dict):
        return shape._replace(draw=lambda _, size: rasterizing.decode_coco_rle(segmentation, size))
    if geometry == "polygons":
        polygons = [x[: len(x) // 2 * 2].reshape(-1, 2) for x in segmentation if len(x) >= 6]
        return shape._replace(polygons=polygons)
    warnings.add(outlines.BOX_WARNING, name)
    if not (box := entry.get("bbox")):  # Two opposite corners.
        return shape._replace(polygons=[rasterizing.create_box(*segmentation[0])])
    if len(box) != 4:
        raise ValueError(f"{name} has the bbox {box}, which is not [x, y, width, height]")
    x, y, width, height = map(float, box)
    attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else entry
    degrees = float(attributes.get("rotation") or 0)
    draw = functools.partial(rasterizing.fill_polygons, degrees=degrees)
    return shape._replace(polygons=[rasterizing.create_box(x, y, x + width, y + height)], draw=draw)


def _read_annotation(
    image: Json, shapes: list[outlines.Shape], table: Table, origin: str, size: Size
) -> Sample:
    with translate_parse_errors(origin, "COCO's"):
        if image.get("height") and image.get("width"):
            size = int(image["height"]), int(image["width"])
            check_size(*size, origin)
        sample = outlines.build_sample(shapes, size, table.vocabulary, by_area=True)
        if "neg_category_ids" not in image:
            return sample
        absent = {table.values[x] for x in image["neg_category_ids"]}
        incomplete = sorted({table.values[x] for x in image["not_exhaustive_category_ids"]})
    unlabelled = sorted(set(range(len(table.vocabulary))) - absent - {x.label for x in shapes})
    return dataclasses.replace(sample, unlabelled=tuple(unlabelled), incomplete=tuple(incomplete))
