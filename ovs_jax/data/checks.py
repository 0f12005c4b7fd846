"""Validating a dataset before a long job reads it."""

import dataclasses
import logging
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovs_jax.core.distributed import processes
from ovs_jax.core.errors import UserError, format_list
from ovs_jax.core.files import hash_values
from ovs_jax.core.progress import track_progress
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.images import UnreadableImageError, read_header
from ovs_jax.data.orientation import detect_label_frame
from ovs_jax.data.pipeline import read_in_threads
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import IGNORE, count_pixels_by_label
from ovs_jax.data.vocabulary import BACKGROUND, is_background

OnError = Callable[[UserError], None]
"""Is called for each unreadable image, which is then skipped."""

_log = logging.getLogger(__name__)
_MAX_LISTED_PROBLEMS = 5


class SampleReport(NamedTuple):
    """A sample's `error`, or else its reader with `checksum` set, size and pixel count by label."""

    reader: Reader
    error: UserError | None = None
    size: tuple[int, int] = (0, 0)
    pixels: Mapping[int, int] = {}


def _examine_sample(reader: Reader) -> dict[str, Any]:
    """Returns plain values, which processes can exchange."""
    try:
        header = read_header(source := reader.open(), verify=True)
        sample = reader.annotate(header.size)
        frame = detect_label_frame(sample, header, source)
        pixels = count_pixels_by_label(reader.align(sample, header, frame).labels)
    except UserError as error:
        return {"error": str(error), "unreadable": isinstance(error, UnreadableImageError)}
    checksum = zlib.crc32(source.read_bytes() if isinstance(source, Path) else source.tobytes())
    outlines = [(x.shape.label, x.shape.area, *x.shape.box, x.crowd) for x in sample.outlines or ()]
    lists = (np.array(x, np.int64) for x in (outlines, sample.unlabelled, sample.incomplete))
    for ids in (sample.labels, sample.crowd, sample.segments, *lists):
        checksum = zlib.crc32(b"" if ids is None else np.ascontiguousarray(ids).data, checksum)
    counts = np.array([*pixels.items()], np.int64)
    return {"size": list(header.size), "pixels": counts, "checksum": checksum, "frame": frame}


def examine_dataset(dataset: Dataset) -> Iterator[SampleReport]:
    """Reads all labels, and enough of each image to detect corruption."""
    local_readers, stored, undecided = processes.get_local_shard(dataset.readers), [], []
    results = processes.all_gather_shards(
        track_progress(
            read_in_threads(_examine_sample, local_readers, ahead=32),
            "Checking",
            len(local_readers),
        )
    )
    for reader, result in zip(dataset.readers, results, strict=True):
        if "error" in result:
            error_type = UnreadableImageError if result["unreadable"] else UserError
            yield SampleReport(reader, error_type(result["error"]))
            continue
        if result["frame"] == "stored":
            stored.append(reader)
        elif result["frame"] == "unknown":
            undecided.append(reader)
        pixels = dict(result["pixels"].tolist())
        checked = dataclasses.replace(
            reader, present_labels=frozenset(pixels) - {IGNORE}, checksum=result["checksum"]
        )
        yield SampleReport(checked, None, tuple(result["size"]), pixels)
    if undecided and not stored:
        _log.warning(
            "The labels of %s are assumed to fit the image as displayed, with its EXIF rotation.",
            format_list(reader.name for reader in undecided),
        )
    for reader in undecided if stored else ():
        message = (
            f"{reader.image} has an EXIF rotation, and its content does not show whether "
            f"{reader.origin} is rotated too; {stored[0].origin} is not. Save the image and its "
            "labels in the same orientation, without the EXIF tag."
        )
        yield SampleReport(reader, UserError(message))


def check_dataset(dataset: Dataset, on_error: OnError | None = None) -> Dataset:
    """Raises a `UserError` for invalid samples, except unreadable images if `on_error` is given."""
    if all(reader.checksum is not None for reader in dataset.readers):
        return dataset
    readers, errors = [], []
    labels: set[int] = set()
    for reader, error, _, pixels in examine_dataset(dataset):
        labels.update(pixels)
        if error is None:
            readers.append(reader)
        elif on_error and isinstance(error, UnreadableImageError):
            on_error(error)
        else:
            errors.append(str(error))
    raise_problems(dataset, errors)
    if not readers:
        raise UserError(f"No image of {dataset.name} can be read.")
    if warning := describe_vanished_class(dataset, labels):
        _log.warning("%s", warning)
    return dataclasses.replace(dataset, readers=tuple(readers))


def describe_unscorable(dataset: Dataset) -> str | None:
    """Returns why mIoU would be meaningless on a checked dataset, or None if it would not be."""
    labels = frozenset().union(*(reader.present_labels or () for reader in dataset.readers))
    if len(labels) > 1:
        return None
    names = (*dataset.vocabulary.names, BACKGROUND)
    subject = f"only {names[min(labels)]!r} has" if labels else "no class has"
    return (
        f"{dataset.name} cannot be scored by mIoU: {subject} labelled pixels, and at least 2 "
        "classes must. Pixels are ignored if their value is 255, if their class is named void, "
        'unlabelled or ignore, or by --ignore. Label negative pixels as "background".'
    )


def check_scorable_labels(dataset: Dataset) -> None:
    """Raises a `UserError` if `describe_unscorable` gives a reason."""
    if message := describe_unscorable(dataset):
        raise UserError(message)


def describe_vanished_class(dataset: Dataset, labels: Collection[int]) -> str | None:
    """Returns a warning if the `labels` that occur suggest that 255 means the last class."""
    *others, last = range(len(dataset.vocabulary))
    if set(labels) != {*others, IGNORE} or is_background(dataset.vocabulary.classes[last]):
        return None
    name = dataset.vocabulary.names[last]
    return (
        f"No pixel of {dataset.name} has the class {name!r}, but some are ignored. If the value "
        f'255 means that class, give ids in the class list, with "255: {name}".'
    )


def compute_fingerprint(dataset: Dataset) -> str:
    """Hashes the content of a result of `check_dataset`, independently of its directory."""
    vocabulary, checksums = dataset.vocabulary, [reader.checksum for reader in dataset.readers]
    assert None not in checksums
    return hash_values(vocabulary.classes, sorted(vocabulary.things), checksums)


def raise_problems(dataset: Dataset, problems: Sequence[str]) -> None:
    """Raises one `UserError` that lists `problems`, unless there are none."""
    if (omitted_count := len(problems) - _MAX_LISTED_PROBLEMS) > 0:
        summary = f"{dataset.name} has {omitted_count} more. `ovs inspect` lists all problems."
        problems = [*problems[:_MAX_LISTED_PROBLEMS], summary]
    if problems:
        raise UserError("\n".join(problems))
