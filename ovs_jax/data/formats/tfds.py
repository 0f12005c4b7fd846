"""Datasets that tensorflow-datasets has prepared. They are opened by path, with no download."""

import functools
import io
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from ovs_jax.core.errors import UserError
from ovs_jax.core.paths import to_local_path
from ovs_jax.data.dataset import Dataset, Protocol
from ovs_jax.data.formats import mask_decoding
from ovs_jax.data.formats.discovery import DatasetCandidate, translate_parse_errors
from ovs_jax.data.formats.mask_encoding import resolve_encoding
from ovs_jax.data.formats.tables import Entry, Table, find_table
from ovs_jax.data.listing import list_subdirectories
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import NO_IMAGE, Sample
from ovs_jax.data.vocabulary import BACKGROUND, Vocabulary, translate_reserved_names
from ovs_jax.ops.segments import Size

PREFIX = "tfds:"

_INFO_FILE = "dataset_info.json"
_IMAGE_FEATURES = ("image", "image_left")
_MASK_FEATURES = (
    "segmentation_mask",
    "segmentation_label",
    "segmentation",
    "mask",
    "annotation",
    "label",
)
_BUILD_ADVICE = "Prepare it with `tfds build {} --file_format=array_record`"


def locate_dataset(name: str) -> Path:
    """Returns the directory of "tfds:NAME[/CONFIG][:VERSION]", by default the newest version."""
    requested, _, version = name.removeprefix(PREFIX).partition(":")
    data_directory = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    root = to_local_path(data_directory, "TFDS_DATA_DIR").expanduser()
    configs = [root / requested, *list_subdirectories(root / requested)]
    prepared = [x for c in configs for x in list_subdirectories(c) if (x / _INFO_FILE).is_file()]
    versions = [
        x for x in prepared if version in ("", x.name) and x.name.replace(".", "").isdigit()
    ]
    if not versions:
        advice = _BUILD_ADVICE.format(requested)
        raise UserError(f"{name} is not in {root}. {advice}, or set TFDS_DATA_DIR.")
    if len(names := sorted({x.parent.name for x in versions})) > 1:
        raise UserError(f"{name} has the configs {', '.join(names)}. Add /CONFIG to the name.")
    return max(versions, key=lambda x: [int(part) for part in x.name.split(".")])


def find(directory: Path) -> Iterator[DatasetCandidate]:
    if (directory / _INFO_FILE).is_file() and (directory / "features.json").is_file():
        with translate_parse_errors(directory / _INFO_FILE, "tensorflow-datasets'"):
            info = json.loads((directory / _INFO_FILE).read_bytes())
            splits = [split["name"] for split in info["splits"]]
        for split in splits:
            opener = functools.partial(_open_dataset, directory, info, split)
            yield DatasetCandidate("tfds", split, directory, opener)


def _get_builtin_classes(name: str) -> tuple[Table, Protocol] | None:
    """Returns the classes of a catalogue dataset whose features do not name them."""
    if name == "cityscapes":
        protocol = Protocol(name, divisor="labelled_or_predicted")
        return Table.load_shipped(name).ignore_values(range(35)), protocol
    if name == "oxford_iiit_pet":
        entries = Entry(1, ("pet", "cat", "dog")), Entry(2, (BACKGROUND,)), Entry(3, ())
        return Table.from_entries(name, entries), Protocol()
    return None


def _open_dataset(
    directory: Path, info: dict[str, Any], split: str, given: Vocabulary | None
) -> Dataset:
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise UserError('Reading tensorflow-datasets needs `pip install ".[tfds]"`.') from error
    name = info.get("name", directory.name)
    if name == "scene_parse150":
        raise UserError(
            f"{PREFIX}{name} holds ADE20K's instance masks, not its 150-class labels. Download "
            "ADEChallengeData2016, and give its directory."
        )
    if info.get("fileFormat") != "array_record":
        raise UserError(f"{directory} has no random access. {_BUILD_ADVICE.format(name)}.")
    builder = tfds.builder_from_directory(directory)
    images = {k: x for k, x in builder.info.features.items() if isinstance(x, tfds.features.Image)}
    labelled_keys = [key for key, x in images.items() if isinstance(x, tfds.features.LabeledImage)]
    image_key = next((key for key in _IMAGE_FEATURES if key in images), None)
    mask_key = next((key for key in (*labelled_keys, *_MASK_FEATURES) if key in images), None)
    if not image_key or not mask_key:
        raise UserError(
            f"{name} has the features {', '.join(builder.info.features)}. It needs an image named "
            f"{' or '.join(_IMAGE_FEATURES)}, and a LabeledImage or one named "
            f"{', '.join(_MASK_FEATURES)}."
        )
    builtin = _get_builtin_classes(name)
    table, protocol = builtin or (find_table(directory, given, height=2), Protocol())
    if mask_key in labelled_keys and images[mask_key].names and not protocol.benchmark:
        groups = (translate_reserved_names((x,)) for x in images[mask_key].names)
        table = Table.from_entries(name, itertools.starmap(Entry, enumerate(groups)))
    if table is None:
        raise UserError(f"{name} does not name its classes. Give them with --classes-file.")
    undecoded = {key: tfds.decode.SkipDecoding() for key in images}
    source = builder.as_data_source(split, decoders=undecoded)

    def open_image(index: int) -> Image.Image:
        return Image.open(io.BytesIO(source[index][image_key]))

    def open_mask(index: int) -> Image.Image:
        return mask_decoding.open_mask(io.BytesIO(source[index][mask_key]))

    origins = [f"The mask of {name}, {split}, example {i}," for i in range(len(source))]
    if not builtin:
        openers = {origin: functools.partial(open_mask, i) for i, origin in enumerate(origins)}
        table = resolve_encoding(table, openers)

    def annotate(index: int, size: Size) -> Sample:
        labels = mask_decoding.decode_labels(open_mask(index), table, origins[index])
        return Sample(NO_IMAGE, labels)

    readers = [
        Reader(functools.partial(open_image, i), functools.partial(annotate, i), origin, i)
        for i, origin in enumerate(origins)
    ]
    return table.create_dataset(readers, [], [], protocol=protocol)
