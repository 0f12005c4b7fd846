"""Images with masks of ids, palette indices or colours, such as Roboflow's PNG export."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

from ovs_jax.core.errors import UserError
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.formats import discovery, masks, panoptic
from ovs_jax.data.formats.discovery import DatasetCandidate, resolve_case
from ovs_jax.data.formats.tables import TABLE_FILE_NAMES, find_table
from ovs_jax.data.listing import IMAGE_SUFFIXES, find_images, list_files, list_subdirectories
from ovs_jax.data.vocabulary import Vocabulary

_IMAGE_DIRECTORIES = ("images", "image", "imgs", "img", "img_dir")
_MASK_DIRECTORIES = ("labels", "masks", "label", "mask", "annotations", "ann_dir", "ann", "gt")
_STEM_SUFFIXES = ("_mask", "_label", "_labels", "_gt", "_seg", "_l")
_RANK = 5  # After the benchmarks, whose directories have these names too.


def find(directory: Path) -> Iterator[DatasetCandidate]:
    def create_candidate(split: str, images: Path, labels: Path) -> DatasetCandidate:
        opener = functools.partial(_open_dataset, directory, images, labels)
        has_table = discovery.find_nearby_file(directory, TABLE_FILE_NAMES)
        rank = _RANK if has_table else discovery.UNNAMED_RANK
        return DatasetCandidate("masks", split, labels, opener, rank, images)

    by_name = {path.name.lower(): path for path in list_subdirectories(directory)}
    images = next((by_name[x] for x in _IMAGE_DIRECTORIES if x in by_name), None)
    labels = next(filter(_has_masks, (by_name[x] for x in _MASK_DIRECTORIES if x in by_name)), None)
    if images and labels:
        splits = [path.name for path in list_subdirectories(labels)]
        if any(map(discovery.get_split_kind, splits)) and not list_files(labels, *IMAGE_SUFFIXES):
            yield from (create_candidate(split, images / split, labels / split) for split in splits)
        else:
            yield create_candidate(discovery.get_split_name(directory), images, labels)
    elif list_files(directory, "_mask.png") and directory.name.lower() not in _MASK_DIRECTORIES:
        yield create_candidate(discovery.get_split_name(directory), directory, directory)
    for name, path in by_name.items():  # As in train/ with train_labels/, or train_images/.
        split = name.removesuffix("_images")
        for suffix in ("_labels", "_masks", "annot") if discovery.get_split_kind(split) else ():
            if (labels := by_name.get(split + suffix)) and _has_masks(labels):
                yield create_candidate(split, path, labels)


def _has_masks(directory: Path, depth: int = 2) -> bool:
    if list_files(directory, *IMAGE_SUFFIXES):
        return True
    return depth > 0 and any(_has_masks(x, depth - 1) for x in list_subdirectories(directory))


def _open_dataset(
    directory: Path, image_directory: Path, mask_directory: Path, given: Vocabulary | None
) -> Dataset:
    if (table := find_table(directory, given)) is None:
        raise UserError(f"No classes.txt in {directory} or its parent. Add one, a class per line.")
    roots = image_directory, mask_directory
    images, labels = (masks.index_by_stem(find_images(root), root) for root in roots)
    if image_directory == mask_directory:
        labels = masks.index_by_stem((path for _, path in labels), mask_directory, "_mask")
        images = [(k.removesuffix("_sat"), x) for k, x in images if not k.lower().endswith("_mask")]
    else:
        keys = {key.casefold() for key, _ in images}
        labels = [(k if k.casefold() in keys else _strip_stem_suffix(k), x) for k, x in labels]
    pairs, problems = masks.pair_files(images, labels, roots)
    table = masks.resolve_table(table, pairs)
    if not (path := resolve_case(directory / "panoptic.json")).exists():
        return masks.build_dataset(pairs, problems, table, {})

    index = panoptic.read_index(path)
    if sorted(index.things) != sorted(table.ids):
        raise UserError(
            f"The category ids of {path} must be the ids of {table.source}, "
            f"{table.ids[0]} to {table.ids[-1]}."
        )
    things = [i for i, value in enumerate(table.ids) if index.things[value]]
    table = dataclasses.replace(table, vocabulary=Vocabulary.of(table.vocabulary, things))
    splitters, ids = index.group_by_stem()
    problems += [f"{path} has no annotation for {x.image}." for x in pairs if x.key not in ids]
    return masks.build_dataset(pairs, problems, table, splitters, ids=ids)


def _strip_stem_suffix(key: str) -> str:
    return next((key[: -len(x)] for x in _STEM_SUFFIXES if key.lower().endswith(x)), key)
