"""The reader of the benchmarks that `layouts` describes."""

import dataclasses
import fnmatch
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ovs_jax.data.dataset import Dataset, Protocol
from ovs_jax.data.formats import discovery, mask_decoding, masks, panoptic, tables
from ovs_jax.data.formats.discovery import DatasetCandidate
from ovs_jax.data.formats.layouts import LAYOUTS, Layout
from ovs_jax.data.formats.mask_decoding import LabelMap
from ovs_jax.data.formats.tables import Table
from ovs_jax.data.listing import find_images, list_files, list_subdirectories
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.data.vocabulary import BACKGROUND, Vocabulary
from ovs_jax.ops.resize import compute_nearest_indices
from ovs_jax.ops.segments import Size

_MAX_RELATIVE_SIZE_ERROR = 0.02


def find(directory: Path) -> Iterator[DatasetCandidate]:
    for layout in LAYOUTS:
        parent, has_splits, _ = layout.masks.partition("{split}")
        splits = [x.name for x in list_subdirectories(directory / parent)] if has_splits else [""]
        for split in splits:
            images = directory / layout.images.format(split=split)
            labels = directory / layout.masks.format(split=split)
            if images.is_dir() and labels.is_dir():
                is_marked = _has_marker(directory, layout, labels)
                rank = layout.rank + (0 if is_marked else discovery.EXPLICIT_ONLY_RANK)
                opener = functools.partial(_open_dataset, directory, layout, split)
                yield DatasetCandidate(layout.format, split, labels, opener, rank, images)


def _has_marker(directory: Path, layout: Layout, mask_directory: Path) -> bool:
    """Returns whether more than common directory names identifies the benchmark."""
    if not layout.marker:
        return True
    if layout.marker == layout.config:
        path = directory / layout.config
        return path.is_file() and discovery.contains_strings(path, '"readable"')
    name = os.path.basename(os.path.abspath(directory)).lower()
    is_named = any(
        fnmatch.fnmatchcase(name, glob.lower()) or ("." in glob and any(directory.glob(glob)))
        for glob in layout.marker.split("|")
    )
    if not is_named or discovery.find_nearby_file(directory, tables.TABLE_FILE_NAMES):
        return False
    first_masks = list_files(mask_directory, ".png")[:1]
    return all(re.fullmatch(layout.stem_pattern, path.stem) for path in first_masks)


def _load_table(directory: Path, layout: Layout) -> Table:
    if layout.config and (config := directory / layout.config).is_file():
        return tables.read_mapillary(config)
    if layout.format == "voc20":
        groups = (x for x in Table.load_shipped("voc").vocabulary.classes if BACKGROUND not in x)
        return Table.from_entries(layout.format, tables.create_entries(Vocabulary.of(groups)))
    table = Table.load_shipped(layout.classes or layout.format)
    if layout.prepared:
        return table.reindex_by_position()
    if layout.ignored == "rest":
        return dataclasses.replace(table, default_label=IGNORE)
    return table.ignore_values(layout.ignored)


def _read_labels(layout: Layout, table: Table, path: Path, size: Size) -> LabelMap:
    image = mask_decoding.open_mask(path)
    if layout.decode:
        return mask_decoding.map_values(layout.decode(image), table, path)
    labels = mask_decoding.decode_labels(image, table, path)
    is_resized = layout.resizes_masks and labels.shape != size
    if is_resized and np.allclose(labels.shape, size, _MAX_RELATIVE_SIZE_ERROR):
        return labels[np.ix_(*map(compute_nearest_indices, labels.shape, size))]
    return labels


def _split_instances(layout: Layout, table: Table, path: Path, labels: LabelMap) -> Sample:
    image, things = mask_decoding.open_mask(path), table.vocabulary.things
    is_bitmask = image.mode == "RGBA"
    ids = np.asarray(image).view(">u4")[..., 0] if is_bitmask else mask_decoding.read_values(image)
    is_thing = np.isin(np.arange(len(table.ids) + 1), list(things))
    ids = masks.check_same_size(path, ids, labels) * is_thing[labels]
    return Sample.from_maps(labels, ids, lambda label, x: label in things and layout.is_crowd(x))


def _open_dataset(directory: Path, layout: Layout, split: str, given: Vocabulary | None) -> Dataset:
    def index_files(pattern: str, stem_suffix: str) -> list[tuple[str, Path]]:
        root = directory / pattern.format(split=split)
        return masks.index_by_stem(list_images(root), root, stem_suffix)

    list_images, table = functools.cache(find_images), _load_table(directory, layout)
    patterns = layout.images, layout.masks
    images, labels = map(index_files, patterns, layout.stem_suffixes)
    roots = [directory / pattern.format(split=split) for pattern in patterns]
    pairs, problems = masks.pair_files(images, labels, roots, sparse=layout.sparse)
    notes = []
    if not (layout.config and (directory / layout.config).is_file()) and given is None:
        notes.append(f"The classes are assumed to be those of {layout.format}, from the layout.")
    if layout.max_unpaired:
        paired = {path for pair in pairs for path in (pair.image, pair.mask)}
        unpaired = [[x.name for _, x in side if x not in paired] for side in (images, labels)]
        counts = list(map(len, unpaired))
        if max(counts) <= layout.max_unpaired and len(problems) == sum(counts):
            problems = []
            groups = zip(("Images with no mask", "Masks with no image"), unpaired, strict=True)
            notes += [f"{kind} are skipped: {', '.join(names)}." for kind, names in groups if names]

    splitters: dict[str, masks.InstanceSplitter] = {}
    ids: dict[str, int | str] = {pair.key: pair.key.rpartition("/")[2] for pair in pairs}
    pattern = layout.panoptic.format(split=split, kind=discovery.get_split_kind(split))
    if index_paths := sorted(directory.glob(pattern)) if pattern else []:
        index = panoptic.read_index(index_paths[-1])
        splitters, ids = index.group_by_stem()
        if len(index.things) == len(table.ids):  # The official evaluator uses the index's ids.
            table = dataclasses.replace(table, ids=tuple(index.things))
    elif layout.instance_masks:
        for key, path in index_files(*layout.instance_masks):
            splitters[key] = functools.partial(_split_instances, layout, table, path)
    read = functools.partial(_read_labels, layout)
    dataset = masks.build_dataset(pairs, problems, table, splitters, read, ids)
    tasks = layout.tasks if dataset.has_instances else ("semantic",)
    protocol = Protocol(layout.format, tasks, layout.divisor)
    return dataclasses.replace(dataset, protocol=protocol, notes=(*notes, *dataset.notes))
