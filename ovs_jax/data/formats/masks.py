"""Pairing masks with their images, as a dataset."""

import collections
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ovs_jax.core.errors import UserError, format_list
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.formats.discovery import normalize_path
from ovs_jax.data.formats.mask_decoding import LabelMap, decode_labels, open_mask, read_values
from ovs_jax.data.formats.mask_encoding import resolve_encoding
from ovs_jax.data.formats.tables import Table
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import NO_IMAGE, Sample
from ovs_jax.ops.segments import Size

InstanceSplitter = Callable[[LabelMap], Sample]
"""Splits a label map into instances."""


class ImageMaskPair(NamedTuple):
    """An image and its mask. `key` is their shared relative path, without suffixes."""

    key: str
    image: Path
    mask: Path


def check_same_size(path: Path, ids: LabelMap, labels: LabelMap) -> LabelMap:
    if ids.shape != labels.shape:
        raise UserError(
            f"{path} is {ids.shape[0]} x {ids.shape[1]} pixels, but its class mask is "
            f"{labels.shape[0]} x {labels.shape[1]}. They must be the same size."
        )
    return ids


def split_by_instance_mask(path: Path, labels: LabelMap) -> Sample:
    """An `InstanceSplitter` for a mask in which each object has its own value or colour."""
    return Sample.from_maps(labels, check_same_size(path, read_values(open_mask(path)), labels))


def index_by_stem(
    paths: Iterable[Path], root: Path, stem_suffix: str = ""
) -> list[tuple[str, Path]]:
    """Returns (key, path) for the `paths` whose stem ends in `stem_suffix`, which keys omit."""
    stems = ((os.path.splitext(normalize_path(path.relative_to(root)))[0], path) for path in paths)
    suffix = stem_suffix.lower()
    return [(x[: len(x) - len(suffix)], path) for x, path in stems if x.lower().endswith(suffix)]


def pair_files(
    image_files: Sequence[tuple[str, Path]],
    mask_files: Sequence[tuple[str, Path]],
    directories: Sequence[Path],
    *,
    sparse: bool = False,
) -> tuple[list[ImageMaskPair], list[str]]:
    """Returns the pairs of equal key, and the problems. With `sparse`, an image may have no mask.

    A mask may also have its image's whole name, as in `a.jpg.png`. Letter case matters only where
    it distinguishes two files.
    """
    masks_by_key, images_by_key = collections.defaultdict(list), collections.defaultdict(list)
    exact_keys = {key + suffix for key, path in image_files for suffix in ("", path.suffix)}
    folded_keys = {key.casefold(): key for key in sorted(exact_keys)}
    for key, path in mask_files:
        image_key = key if key in exact_keys else folded_keys.get(key.casefold(), key)
        masks_by_key[image_key].append(path)
    for key, path in image_files:
        images_by_key[key + path.suffix if key + path.suffix in masks_by_key else key].append(path)
    pairs, problems = [], []
    for key in sorted(images_by_key.keys() | masks_by_key.keys()):
        image_paths, mask_paths = images_by_key[key], masks_by_key[key]
        if len(duplicates := max(image_paths, mask_paths, key=len)) > 1:
            problems.append(f"{duplicates[0]} and {duplicates[1]} have the same stem. Rename one.")
        elif image_paths and mask_paths:
            pairs.append(ImageMaskPair(key, image_paths[0], mask_paths[0]))
        elif mask_paths:
            problems.append(f"{mask_paths[0]} has no image in {directories[0]}. Add or remove it.")
        elif not sparse:
            advice = f"Add its mask to {directories[1]}, or remove it."
            problems.append(f"{image_paths[0]} has no labels. {advice}")
    return pairs, problems


def read_mask(table: Table, path: Path, size: Size) -> LabelMap:
    return decode_labels(open_mask(path), table, path)


def resolve_table(table: Table, pairs: Sequence[ImageMaskPair]) -> Table:
    """Adapts a user's table to the encoding of the masks. See `resolve_encoding`."""
    openers = {str(pair.mask): functools.partial(open_mask, pair.mask) for pair in pairs}
    return resolve_encoding(table, openers)


def build_dataset(
    pairs: Sequence[ImageMaskPair],
    problems: list[str],
    table: Table,
    splitters: Mapping[str, InstanceSplitter],
    read: Callable[[Table, Path, Size], LabelMap] = read_mask,
    ids: Mapping[str, int | str] = {},
) -> Dataset:
    """Returns the dataset of `pairs`, whose keys also index `splitters` and `ids`.

    Instances are read only if every image has a splitter. An image's id defaults to its key.
    """
    by_folded_key = {key.casefold(): splitter for key, splitter in splitters.items()}
    missing = [x.image for x in pairs if splitters and x.key.casefold() not in by_folded_key]
    has_instances = bool(splitters) and not missing

    def annotate(pair: ImageMaskPair, size: Size) -> Sample:
        labels = read(table, pair.mask, size)
        if not has_instances:
            return Sample(NO_IMAGE, labels)
        return splitters.get(pair.key, by_folded_key[pair.key.casefold()])(labels)

    readers = [
        Reader(x.image, functools.partial(annotate, x), str(x.mask), ids.get(x.key, x.key))
        for x in pairs
    ]
    note = f"Instances are not read, since {format_list(missing)} has no instance mask."
    notes = [note] if missing else []
    return table.create_dataset(readers, problems, notes, has_instances=has_instances)
