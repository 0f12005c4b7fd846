"""Recognizing this package's output files, which commands may replace and never read as input.

A file is recognized by its content and its siblings, so outputs can be moved or copied.
"""

import collections
import enum
import functools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image, PngImagePlugin

from ovs_jax.core.errors import UserError
from ovs_jax.core.paths import check_writable_directory

LABELS_SUFFIX, OVERLAY_SUFFIX = ".labels.png", ".overlay.png"
SHEET_PREFIX = "ovs-inspect"
COCO_MASKS, COCO_INDEX = "panoptic_predictions", "images_of_predictions.json"
DOMAIN_INDEX, DOMAIN_ARRAYS = "domain.json", re.compile(r"arrays-[0-9a-f]{8}")
SOURCE_FORMAT = "ovs_jax source 1"
WORKDIR_CONFIG, WORKDIR_VERSIONS = "config.json", "versions.jsonl"

_SOFTWARE = "ovs_jax"
_JSON_HEADER = re.compile(rb'\{\r?\n "')
"""The start of an object that `files.write_json` wrote."""

_COCO_HEADERS = {
    "instance_predictions.json": rb'\[\r?\n(\{"image_id"|\r?\n\])',
    "panoptic_predictions.json": rb'\{"annotations": \[\r?\n(\{"image_id"|\r?\n\])',
}
_RESULT_DATA_HEADERS = {LABELS_SUFFIX: b"IDAT\x78\x5e", OVERLAY_SUFFIX: b"IDAT\x78\x01"}
"""The first chunk type and zlib header of the result images of version 0.5.1."""

_PLOT_NAME = r"(?s:weights|shots|mu1|strength|solve_time|sweep_.+|.+_examples|.+_tsne)\.png"
_IMAGE_NAME = re.compile(rf"{_PLOT_NAME}|{SHEET_PREFIX}.*|.*\.(labels|overlay)\.png", re.S)
_SHEET_MARGIN = 8
_MAX_PARSED_BYTES = 2**20
"""A larger JSON file is parsed only if its first key is an output's: it may be a dataset's."""

_MAX_UNPAIRED_JSON_COUNT = 50
"""A directory with more JSON files that share no other file's stem holds annotations."""


class OutputKind(enum.Enum):
    """A type of output file. The values are for error messages."""

    RESULT = "a result of `ovs segment`"
    PREDICTIONS = "a COCO prediction file of ovs_jax"
    SCORES = "a score file of `ovs evaluate`"
    INSPECTION = "a report of `ovs inspect`"
    SHEET = "a contact sheet of `ovs inspect`"
    DOMAIN = "the index of a domain"
    SOURCE = "a file of `ovs fit-source`"
    EXPORT = "the index of an export"
    WORKDIR = "a file of an earlier run in this workdir"


_JSON_KEYS = {
    OutputKind.RESULT: {"classes", "weights", "segments"},
    OutputKind.SCORES: {"per_class", "images", "weights"},
    OutputKind.INSPECTION: {"format", "split", "has_instances", "problems"},
    OutputKind.DOMAIN: {"format_version", "fingerprint", "arrays"},
    OutputKind.EXPORT: {"ovs_jax", "canvases"},
}


def create_png_marker() -> PngImagePlugin.PngInfo:
    """Returns the `pnginfo` that identifies a PNG file as an output."""
    marker = PngImagePlugin.PngInfo()
    marker.add_text("Software", _SOFTWARE)
    return marker


def check_replaceable(paths: Iterable[Path], kind: OutputKind) -> None:
    """Raises a `UserError` unless each path is writable and absent, empty or an output of `kind`.

    Call it before the job that computes the files' content.
    """
    resolve_directory = functools.cache(check_writable_directory)
    for path in paths:
        file = resolve_directory(path.parent) / path.name
        if os.path.lexists(file) and not (
            file.is_file() and (not file.stat().st_size or identify_output(file) is kind)
        ):
            raise UserError(
                f"{path} exists and is not {kind.value}, so it would be lost. Choose another "
                "output path, or move it."
            )


def identify_output(path: Path) -> OutputKind | None:
    """Returns the kind of output that the file at `path` is, or None for any other file."""
    name, header = path.name, _read_header(path)
    if header.startswith(b"\x89PNG"):
        return _identify_png(path, header)
    if header[8:9] == b"{" and f'"format":"{SOURCE_FORMAT}"'.encode() in header:
        return OutputKind.SOURCE
    if _is_workdir_file(path, header):
        return OutputKind.WORKDIR
    if name in _COCO_HEADERS and re.match(_COCO_HEADERS[name], header):
        return identify_output(path.with_name(COCO_INDEX))
    if name == COCO_INDEX:
        index = _read_json_object(path)
        if index.get("info") == {} and index.get("annotations") == []:
            return OutputKind.PREDICTIONS
    is_small = header.startswith((b"{", b"[")) and path.stat().st_size <= _MAX_PARSED_BYTES
    has_output_key = re.match(rb'[\[{\s]+"(task|format|miou|pq|ap)"', header)
    keys = _read_json_object(path).keys() if is_small or has_output_key else set()
    kind = next((kind for kind, expected in _JSON_KEYS.items() if expected <= keys), None)
    # Only `ovs inspect` writes an array. An array of other outputs is a user's collection.
    return kind if header.startswith(b"{") or kind is OutputKind.INSPECTION else None


def is_workdir(directory: Path) -> bool:
    """Returns whether a run has recorded its versions or its settings in `directory`."""
    if re.match(rb'\{"started": "[^"]*", "ovs_jax"', _read_header(directory / WORKDIR_VERSIONS)):
        return True
    path = directory / WORKDIR_CONFIG
    return bool(_JSON_HEADER.match(_read_header(path))) and "experiment" in _read_json_object(path)


def is_output_directory(parent: str | os.PathLike[str], name: str) -> bool:
    """Returns whether the subdirectory `name` holds predicted COCO masks or a domain's arrays."""
    if name == COCO_MASKS:
        return identify_output(Path(parent, f"{name}.json")) is OutputKind.PREDICTIONS
    return bool(DOMAIN_ARRAYS.fullmatch(name)) and Path(parent, DOMAIN_INDEX).is_file()


def remove_outputs(
    directory: str | os.PathLike[str], names: list[str], siblings: Iterable[str]
) -> list[str]:
    """Returns the file `names` that are not outputs. `siblings` are all names in `directory`.

    Only files whose name suggests an output are opened.
    """
    is_mask_directory = os.path.basename(os.path.abspath(directory)) == COCO_MASKS
    candidates = {name for name in names if is_mask_directory or _IMAGE_NAME.fullmatch(name)}
    if json_names := [name for name in names if name.endswith(".json")]:
        candidates.update(_select_json_candidates(json_names, siblings))
    outputs = {name for name in candidates if identify_output(Path(directory, name))}
    return [name for name in names if name not in outputs] if outputs else names


def _select_json_candidates(names: list[str], siblings: Iterable[str]) -> list[str]:
    """Returns the names that can be outputs. `--json` takes any name, but not an image's stem."""
    stem_counts = collections.Counter(name.rpartition(".")[0] for name in siblings)
    stems = {name: name.removesuffix(".json") for name in names}
    result_suffixes = ".labels", ".overlay"
    result_stems = {x.rpartition(".")[0] for x in stem_counts if x.endswith(result_suffixes)}
    results = {name for name in names if stems[name] in result_stems}
    unpaired = {name for name in names if stem_counts[stems[name]] == 1} - results
    reserved = stems.keys() & {*_COCO_HEADERS, COCO_INDEX, WORKDIR_CONFIG, "results.json"}
    return [*results, *reserved, *(unpaired if len(unpaired) <= _MAX_UNPAIRED_JSON_COUNT else ())]


def _is_workdir_file(path: Path, header: bytes) -> bool:
    if path.name == "results.md":  # It holds only tables.
        matches = bool(header) and all(x[:1] in b"|" for x in path.read_bytes().splitlines())
    elif path.name == "results.json":
        matches = bool(_JSON_HEADER.match(header))
    else:
        matches = path.name in (WORKDIR_CONFIG, WORKDIR_VERSIONS)
    return matches and is_workdir(path.parent)


def _identify_png(path: Path, header: bytes) -> OutputKind | None:
    """Version 0.5.1 wrote no marker, so its files are recognized by encoding or pixels."""
    name, is_marked = path.name, f"tEXtSoftware\0{_SOFTWARE}".encode() in header
    if is_marked and name.endswith(OVERLAY_SUFFIX):
        return OutputKind.RESULT
    for suffix, data_header in _RESULT_DATA_HEADERS.items():
        # A file that another program saved again, or that lacks its summary, is the user's.
        if name.endswith(suffix) and (is_marked or header.startswith(data_header, 37)):
            summary_path = path.with_name(f"{name.removesuffix(suffix)}.json")
            if identify_output(summary_path) is OutputKind.RESULT:
                return OutputKind.RESULT
    parent = Path(os.path.abspath(path)).parent
    if parent.name == COCO_MASKS and is_marked:
        return OutputKind.PREDICTIONS
    # Segment ids below 65,536 leave the blue channel 0.
    if is_output_directory(parent.parent, parent.name) and _get_rgb_extrema(path)[2:] == ((0, 0),):
        return OutputKind.PREDICTIONS
    if name.startswith(SHEET_PREFIX) and _is_contact_sheet(path):
        return OutputKind.SHEET
    is_plot = re.fullmatch(_PLOT_NAME, name) and b"Software\0Matplotlib" in header
    return OutputKind.WORKDIR if is_plot and is_workdir(path.parent) else None


def _is_contact_sheet(path: Path) -> bool:
    """Returns whether the image has a white top left margin around other content."""
    white = ((255, 255),) * 3
    boxes = (0, 0, 16 * _SHEET_MARGIN, _SHEET_MARGIN), (0, 0, _SHEET_MARGIN, 4 * _SHEET_MARGIN)
    return _get_rgb_extrema(path) != white and all(
        _get_rgb_extrema(path, box) == white for box in boxes
    )


def _get_rgb_extrema(path: Path, box: tuple[int, int, int, int] | None = None) -> tuple[Any, ...]:
    """Returns each channel's minimum and maximum in `box`, or () unless it is a valid RGB image."""
    try:
        with Image.open(path) as image:
            if box:
                box = (*box[:2], min(box[2], image.width), min(box[3], image.height))
            return image.crop(box).getextrema() if image.mode == "RGB" else ()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return ()


def _read_header(path: Path) -> bytes:
    try:
        if not path.is_file():  # Opening a named pipe would block.
            return b""
        with path.open("rb") as file:
            return file.read(1024)
    except OSError:
        return b""


def _read_json_object(path: Path) -> dict[str, Any]:
    """Returns the file's object, or the first one of its array. Otherwise the result is empty."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, dict) else {}
