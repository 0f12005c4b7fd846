"""The benchmarks' directory layouts, and the meaning of their mask values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from PIL import Image

from ovs_jax.data.dataset import Divisor
from ovs_jax.data.formats.mask_decoding import LabelMap


@dataclass(frozen=True)
class Layout:
    """One on-disk layout of a benchmark. In directories, "{split}" is the split's name.

    Attributes:
        classes: The shipped table's name, if it is not `format`.
        stem_suffixes: What follows the shared part of the images' and of the masks' stems.
        prepared: Whether the masks hold class indices, and not the table's ids.
        ignored: Values that mean ignore, or "rest" for all that are not classes.
        decode: Extracts the ids from a mask that spreads them over its channels.
        marker: Globs for a file or the root's name, if the directory names are not distinctive.
        stem_pattern: A regular expression for the masks' stems, if `marker` is only a name.
        config: The dataset's own table, which precedes the shipped one.
        instance_masks: The directory and stem suffix of the instance masks.
        is_crowd: Whether a value of an instance mask is a crowd, if its class is a thing.
        panoptic: A glob for an index in COCO's panoptic format, which precedes `instance_masks`.
        sparse: Whether `images` also holds images that have no mask.
        max_unpaired: How many images without a mask, and masks without an image, it ships with.
        resizes_masks: Whether some masks are known to differ slightly from their images in size.
        tasks: The tasks that it is scored on, if its files allow.
        divisor: The classes that its official mIoU averages over.
        rank: Of two benchmarks in one directory, the lower is the default.
    """

    format: str
    images: str
    masks: str
    classes: str = ""
    stem_suffixes: tuple[str, str] = ("", "")
    prepared: bool = False
    ignored: range | Literal["rest"] = range(0)
    decode: Callable[[Image.Image], LabelMap] | None = None
    marker: str = ""
    stem_pattern: str = ".*"
    config: str = ""
    instance_masks: tuple[str, str] | None = None
    is_crowd: Callable[[int], bool] = lambda value: False
    panoptic: str = ""
    sparse: bool = False
    max_unpaired: int = 0
    resizes_masks: bool = False
    tasks: tuple[str, ...] = ("semantic",)
    divisor: Divisor = "labelled"
    rank: int = 0


def _decode_ade_classes(image: Image.Image) -> LabelMap:
    pixels = np.asarray(image.convert("RGB")).astype(np.int32)
    return pixels[..., 0] // 10 * 256 + pixels[..., 1]


_SEMANTIC_AND_PANOPTIC = ("semantic", "panoptic")
_CITYSCAPES = Layout(
    "cityscapes", "", "", "cityscapes", ignored=range(35), divisor="labelled_or_predicted"
)


def _create_cityscapes_layout(images: str, masks: str) -> Layout:
    return replace(
        _CITYSCAPES,
        images=f"{images}/{{split}}",
        masks=f"{masks}/{{split}}",
        stem_suffixes=("_leftImg8bit", "_gtFine_labelIds"),
        instance_masks=(f"{masks}/{{split}}", "_gtFine_instanceIds"),
        is_crowd=lambda value: value < 1000,
        tasks=_SEMANTIC_AND_PANOPTIC,
    )


def _create_mapillary_layouts(format: str, version: str, rank: int) -> list[Layout]:
    directory = f"{{split}}/{version}"
    max_id = {"mapillary": 65, "mapillary_v2": 123}[format]
    base = Layout(format, "images", version, ignored=range(max_id + 1), rank=rank)
    return [
        replace(
            base,
            images="{split}/images",
            masks=f"{directory}/labels",
            config=f"config_{version}.json",
            instance_masks=(f"{directory}/instances", ""),
            panoptic=f"{directory}/panoptic/panoptic_*.json",
            tasks=_SEMANTIC_AND_PANOPTIC,
        ),
        replace(base, marker=f"{version}/*.png"),  # A sample without splits.
    ]


LAYOUTS = (
    Layout(
        "ade20k_150",
        "images/{split}",
        "annotations/{split}",
        ignored=range(1),
        marker="objectInfo150.txt|ADEChallengeData2016",
        panoptic="ade20k_panoptic_{kind}.json",
        tasks=_SEMANTIC_AND_PANOPTIC,
    ),
    Layout(
        "ade20k_847",
        "images_detectron2/{split}",
        "annotations_detectron2/{split}",
        prepared=True,
        marker="index_ade20k.pkl|ADE20K*",
    ),
    Layout(
        "ade20k_847",
        "images/ADE/{split}",
        "images/ADE/{split}",
        stem_suffixes=("", "_seg"),
        ignored="rest",
        decode=_decode_ade_classes,
        sparse=True,
        rank=1,
    ),
    Layout("pascal_context_59", "images/{split}", "annotations_ctx59/{split}"),
    Layout("pascal_context_459", "images/{split}", "annotations_ctx459/{split}"),
    Layout("voc", "images/{split}", "annotations_pascal21/{split}"),
    Layout("voc20", "images/{split}", "annotations_pascal20/{split}", prepared=True, rank=1),
    Layout("coco_stuff", "{split}", "stuffthingmaps_detectron2/{split}", prepared=True, rank=8),
    Layout("coco_stuff", "{split}", "stuffthingmaps/{split}", rank=8),
    Layout(
        "coco_stuff",
        "images/{split}",
        "annotations/{split}",
        marker="*coco*stuff*",
        stem_pattern=r"(COCO_\w+_)?\d{12}",
        rank=4,
    ),
    _create_cityscapes_layout("leftImg8bit", "gtFine"),
    _create_cityscapes_layout("leftImg8bit_trainvaltest/leftImg8bit", "gtFine_trainvaltest/gtFine"),
    replace(
        _CITYSCAPES,
        format="gta5",
        images="images",
        masks="labels",
        marker="gta|gta[5v_ -]*|*[_ -]gta*",
        stem_pattern=r"\d+",
        resizes_masks=True,
    ),
    replace(
        _CITYSCAPES,
        format="dark_zurich",
        images="rgb_anon/{split}",
        masks="gt/{split}",
        stem_suffixes=("_rgb_anon", "_gt_labelTrainIds"),
        prepared=True,
    ),
    replace(_CITYSCAPES, format="foggy_zurich", images="RGB", masks="gt_labelIds", sparse=True),
    Layout(
        "bdd100k",
        "images/10k/{split}",
        "labels/sem_seg/masks/{split}",
        "cityscapes",
        prepared=True,
        max_unpaired=6,
    ),
    Layout(
        "bdd100k_panoptic",
        "images/10k/{split}",
        "labels/pan_seg/bitmasks/{split}",
        ignored=range(1),
        decode=lambda image: np.asarray(image.getchannel(0)),
        max_unpaired=6,
        instance_masks=("labels/pan_seg/bitmasks/{split}", ""),
        is_crowd=lambda value: bool(value >> 16 & 3),  # Green's bits for "crowd" and "ignore".
        tasks=_SEMANTIC_AND_PANOPTIC,
        rank=1,
    ),
    Layout(
        "mapillary",
        "{split}/images",
        "{split}/labels",
        ignored=range(66),
        marker="config.json",
        config="config.json",
        instance_masks=("{split}/instances", ""),
        panoptic="{split}/panoptic/panoptic_*.json",
        tasks=_SEMANTIC_AND_PANOPTIC,
    ),
    *_create_mapillary_layouts("mapillary", "v1.2", 0),
    *_create_mapillary_layouts("mapillary_v2", "v2.0", 1),
)
