"""Detecting a dataset's format and splits from its directory, as exported or downloaded."""

import collections
import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovs_jax.core.errors import UserError, create_unknown_name_error, format_count, format_list
from ovs_jax.core.paths import reject_urls
from ovs_jax.data.checks import raise_problems
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.formats import (
    FORMATS,
    benchmarks,
    coco,
    cvat,
    discovery,
    labelme,
    mask_directories,
    tfds,
    voc,
    yolo,
)
from ovs_jax.data.formats.discovery import DatasetCandidate, get_split_kind
from ovs_jax.data.listing import find_images, list_subdirectories
from ovs_jax.data.split_overlap import find_shared_images
from ovs_jax.data.vocabulary import Classes, Vocabulary

type Data = str | os.PathLike[str] | Dataset
"""A directory, an annotation file, "tfds:NAME", or an open dataset."""

_log = logging.getLogger(__name__)

_FORMAT_MODULES = (benchmarks, voc, mask_directories, coco, cvat, yolo, labelme, tfds)
_MAX_DEPTH, _MAX_HEIGHT = 3, 4  # The levels searched below and above the given directory.
_MAX_COMPARED_INDEX_BYTES = 100_000_000
_ALIASES = {
    "roboflow": ("coco_instances", "masks", "yolo"),
    "coco": ("coco_panoptic", "coco_instances"),
}


def open_dataset(
    data: Data,
    *,
    format: str | None = None,
    split: str | None = None,
    classes: Classes | Vocabulary | None = None,
    purpose: str = "val",
) -> Dataset:
    """Opens one split of a labelled dataset. Files are paired now, and read lazily.

    Args:
        data: The directory of the dataset or of one split, an annotation file, or "tfds:NAME".
        format: The format, if the directory matches several.
        split: The split's name, if there are several.
        classes: New names for the classes, or the names that the dataset lacks. They are matched
            by name if they include the dataset's own, and otherwise by index.
        purpose: "train" or "val": the kind of split to open if `split` is None.

    Example:
        >>> model.evaluate(ovs_jax.open_dataset("VOCdevkit", format="voc20"))
    """
    names = None if classes is None else Vocabulary.of(classes)
    if not isinstance(data, Dataset):
        splits = find_splits(data, format, split)
        name = _choose_split(data, list(splits), purpose) if split is None else next(iter(splits))
        path, data = data, open_candidate(splits[name], data, names)
        raise_problems(data, data.problems)
        data = note_split_overlap(data, path) if purpose == "val" else data
        if split is None and {get_split_kind(name), purpose} == {"train", "val"}:
            note = f"There is no other split here, so {name} is used."
            data = dataclasses.replace(data, notes=(*data.notes, note))
    elif format or split:
        raise UserError(f"{data.name} is already open. Give format and split to open_dataset.")
    return data if names is None else data.rename_classes(names)


def open_and_log(data: Data, **options: Any) -> Dataset:
    """Calls `open_dataset`, and logs its notes unless `data` was already open."""
    dataset = open_dataset(data, **options)
    for note in () if isinstance(data, Dataset) else dataset.notes:
        _log.warning("%s: %s", dataset.name, note)
    return dataset


def find_splits(
    data: str | os.PathLike[str], format: str | None, split: str | None
) -> dict[str, list[DatasetCandidate]]:
    """Returns the candidates for `data` by split name, sorted by rank."""
    if format not in (None, *FORMATS):
        raise create_unknown_name_error("format", format, FORMATS)
    reject_urls(data, "data")
    is_tfds = str(data).startswith(tfds.PREFIX)
    candidates = _search_path(tfds.locate_dataset(str(data)) if is_tfds else Path(data))
    formats = _ALIASES.get(format or "", (format,))
    matches = [x for x in candidates if (x.format in formats if format else x.is_detected)]
    if not matches:
        if detected := format_list(sorted({x.format for x in candidates if x.is_detected})):
            raise UserError(f"{data} is not in the format {format}. It reads as {detected}.")
        raise UserError(
            f"{data} holds no labelled dataset{f' in the format {format}' * bool(format)}. It "
            "needs images/ and labels/, a label tool's export, or a benchmark's layout."
        )
    splits: dict[str, list[DatasetCandidate]] = {}
    for candidate in sorted(matches, key=lambda x: x.rank):
        splits.setdefault(candidate.split, []).append(candidate)
    if split is None:
        return dict(sorted(splits.items()))
    kind = get_split_kind(split)
    same_kind = [name for name in splits if kind and get_split_kind(name) == kind]
    if split not in splits and len(same_kind) != 1:
        raise create_unknown_name_error(f"split of {data}:", split, filter(None, splits))
    name = split if split in splits else same_kind[0]
    return {name: splits[name]}


def open_candidate(
    candidates: Sequence[DatasetCandidate], data: str | os.PathLike[str], names: Vocabulary | None
) -> Dataset:
    """Opens the best candidate, or raises on a tie. Problems are recorded, not raised."""
    best, tied = candidates[0], [x for x in candidates if x.rank == candidates[0].rank]
    if len(formats := sorted({x.format for x in tied})) > 1:
        raise UserError(f"{data} could be {' or '.join(formats)}. Choose one with --format.")
    if len(tied) > 1:
        paths = format_list(x.path for x in tied)
        raise UserError(f"{data} holds several datasets: {paths}. Give one.")
    dataset = best.open(names)
    if directory := best.subdirectory:
        images = enumerate(x.image for x in dataset.readers)
        indices = (i for i, x in images if isinstance(x, Path) and x.is_relative_to(directory))
        dataset = dataset.select(indices)
    problems = dataset.problems + tuple(
        f"{data} labels {image} in {count} separate entries. Keep one."
        for image, count in collections.Counter(x.image for x in dataset.readers).items()
        if count > 1
    )
    if not dataset and not problems:
        problems = (f"{data} holds no labelled images.",)
    others = sorted({x.format for x in candidates if x.is_detected} - {best.format, "masks"})
    notes = (f"With --format, it can also be read as {', '.join(others)}.",) * bool(others)
    return dataclasses.replace(
        dataset,
        name=os.fspath(data),
        format=best.format,
        split=best.split,
        notes=notes + dataset.notes,
        problems=problems,
    )


def note_split_overlap(dataset: Dataset, data: str | os.PathLike[str]) -> Dataset:
    """Adds a note to a validation or test split of `data` that holds training images."""
    if get_split_kind(dataset.split) not in ("val", "test") or dataset.protocol.benchmark:
        return dataset
    images = [x.image for x in dataset.readers if isinstance(x.image, Path)]
    path = Path(os.path.abspath(data))
    # A path that names one split has the others up to two levels above.
    names_split = any(map(get_split_kind, discovery.split_words("/".join(path.parts[-2:]))))
    for root in (path, *path.parents[: 2 * names_split]) if images else ():
        with contextlib.suppress(UserError, OSError):  # Opening the training split reports those.
            (candidates,) = find_splits(root, dataset.format, "train").values()
            if shared := find_shared_images(images, _list_images(candidates[0])):
                note = (
                    f"{len(shared)} of the {format_count(len(dataset), 'image')} of "
                    f"{dataset.split} are also in {candidates[0].split}, which inflates the "
                    f"scores of a domain trained on that: {format_list(x.name for x in shared)}."
                )
                return dataclasses.replace(dataset, notes=(*dataset.notes, note))
            break
    return dataset


def _list_images(candidate: DatasetCandidate) -> list[Path]:
    if candidate.image_directory and candidate.format != "voc":  # VOC's splits share one directory.
        return find_images(candidate.image_directory)
    if candidate.path.stat().st_size > _MAX_COMPARED_INDEX_BYTES:
        return []
    return [x.image for x in candidate.open(None).readers if isinstance(x.image, Path)]


def _choose_split(data: str | os.PathLike[str], names: list[str], purpose: str) -> str:
    for kind in (purpose, "test") if purpose == "val" else (purpose,):
        if matching := [name for name in names if get_split_kind(name) == kind]:
            names = matching
            break
    else:  # Fall back to another split only if no directory is named for `purpose`.
        children = list_subdirectories(Path(data))
        for path in (y for x in children for y in (x, *list_subdirectories(x))):
            if get_split_kind(path.name) == purpose and len(names) == 1 and names[0]:
                advice = f"Add them, or use --split {names[0]}."
                raise UserError(f"No labels were recognised for {path}. {advice}")
    if len(names) > 1:
        splits = format_list(map(repr, names), 8)
        raise UserError(f"{data} holds the splits {splits}. Choose one with --split.")
    return names[0]


def _find_candidates(directory: Path) -> list[DatasetCandidate]:
    try:
        return [candidate for module in _FORMAT_MODULES for candidate in module.find(directory)]
    except PermissionError:
        return []


def _search_subtree(directory: Path, depth: int) -> Iterator[DatasetCandidate]:
    yield from (candidates := _find_candidates(directory))
    detected = [x for x in candidates if x.is_detected]
    if not depth or any(x.split for x in detected):
        return
    for child in list_subdirectories(directory):
        if not detected or get_split_kind(child.name):
            yield from _search_subtree(child, depth - 1)


def _search_path(path: Path) -> list[DatasetCandidate]:
    """Returns the candidates in or below `path` or, failing that, those that contain it."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give the directory of a labelled dataset.")
    if path.suffix.lower() == ".zip" and path.is_file():
        raise UserError(f"{path} is an archive. Unpack it, and give its directory.")
    candidates = list(_search_subtree(path, _MAX_DEPTH)) if path.is_dir() else []
    path = Path(os.path.abspath(path))
    kinds = {get_split_kind(x.name) for x in (path, *path.parents[:2])} - {None}
    for parent in path.parents[:_MAX_HEIGHT]:
        if any(x.rank < discovery.UNNAMED_RANK for x in candidates):
            break
        for x in _find_candidates(parent):
            if x.path.is_relative_to(path):
                candidates.append(x)
            elif path.is_dir() and x.may_have_images_in(path, kinds):
                candidates.append(x._replace(subdirectory=path))
    return candidates
