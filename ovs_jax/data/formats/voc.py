"""Pascal VOC's layout, which CVAT and Labelme also export masks in."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path

from ovs_jax.core.errors import format_list
from ovs_jax.data.class_lists import read_text
from ovs_jax.data.dataset import Dataset, Protocol
from ovs_jax.data.formats import discovery, mask_decoding, masks
from ovs_jax.data.formats.discovery import DatasetCandidate, resolve_case
from ovs_jax.data.formats.tables import TABLE_FILE_NAMES, Table, find_table
from ovs_jax.data.listing import find_images, list_files
from ovs_jax.data.sample import IGNORE
from ovs_jax.data.vocabulary import BACKGROUND, Vocabulary
from ovs_jax.ops.segments import Size

_BORDER_COLOUR = 0xE0E0C0


def find(directory: Path) -> Iterator[DatasetCandidate]:
    if not (labels := resolve_case(directory / "SegmentationClass")).is_dir():
        return
    split_files = list_files(resolve_case(directory / "ImageSets" / "Segmentation"), ".txt")
    is_custom = discovery.find_nearby_file(directory, TABLE_FILE_NAMES)
    images = resolve_case(directory / "JPEGImages")
    for path in [*split_files] if split_files else [None]:
        split = path.stem if path else discovery.get_split_name(directory)
        for rank, format in enumerate(["voc"] if is_custom else ["voc", "voc20"]):
            opener = functools.partial(_open_dataset, directory, path, format)
            yield DatasetCandidate(format, split, path or labels, opener, rank, images)


def _locate_masks(directory: Path) -> Path:
    """Older versions of labelme2voc put .npy files in `directory`, and the PNGs beside it."""
    png_directory = resolve_case(directory.with_name(f"{directory.name}PNG"))
    return png_directory if png_directory.is_dir() else resolve_case(directory)


def _compute_colour(index: int) -> int:
    """VOC's palette distributes the bits of `index` over the channels, from their highest bits."""
    return sum((index >> bit & 1) << 23 - bit % 3 * 8 - bit // 3 for bit in range(8))


def _read_labels(table: Table, path: Path, size: Size) -> mask_decoding.LabelMap:
    image = mask_decoding.open_mask(path)
    if image.mode in ("RGB", "RGBA") and not table.colours:  # It was converted from the palette.
        colours = {_compute_colour(x): label for x, label in table.values.items() if 0 <= x < 256}
        table = dataclasses.replace(table, colours=colours)
    return mask_decoding.decode_labels(image, table, path)


def _open_dataset(
    directory: Path, split_file: Path | None, format: str, given: Vocabulary | None
) -> Dataset:
    standard = Table.load_shipped("voc")
    is_standard = given is None or len(given) == len(standard.ids) - (format == "voc20")
    custom = find_table(directory, None if is_standard else given, reserves_zero=True)
    table, problems, notes = custom or standard, [], []
    if custom is None and given is None:
        notes.append(
            f"No file names the classes of {directory}, so those of Pascal VOC are assumed. "
            "If they are not, add a classes.txt, or give --classes-file."
        )
    if table.colours:
        table = dataclasses.replace(table, colours={_BORDER_COLOUR: IGNORE, **table.colours})

    roots = [resolve_case(directory / "JPEGImages")]
    roots += [_locate_masks(directory / f"Segmentation{x}") for x in ("Class", "Object")]
    images, labels, instances = (masks.index_by_stem(find_images(root), root) for root in roots)
    if split_file:
        lines = filter(None, map(str.strip, read_text(split_file).splitlines()))
        names = {name.casefold(): name for name in map(discovery.normalize_path, lines)}
        images, labels = ([x for x in xs if x[0].casefold() in names] for xs in (images, labels))
        for key in sorted(names.keys() - {key.casefold() for key, _ in images + labels}):
            problems.append(f"{split_file} names {names[key]}, which has neither image nor mask.")
    pairs, unpaired = masks.pair_files(images, labels, roots, sparse=not split_file)
    if not split_file and (skipped := sorted({x for _, x in images} - {x.image for x in pairs})):
        notes.append(f"Images with no mask are skipped: {format_list(x.name for x in skipped)}.")
    table = masks.resolve_table(table, pairs) if custom else table
    splitters = {key: functools.partial(masks.split_by_instance_mask, x) for key, x in instances}
    dataset = masks.build_dataset(pairs, problems + unpaired, table, splitters, _read_labels)
    protocol = Protocol("" if custom else format)
    dataset = dataclasses.replace(dataset, protocol=protocol, notes=(*notes, *dataset.notes))
    return dataset.ignore_classes([BACKGROUND]) if format == "voc20" else dataset
