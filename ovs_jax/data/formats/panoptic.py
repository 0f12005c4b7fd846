"""COCO's panoptic format: a JSON index, and a PNG of segment ids for each image."""

import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ovs_jax.core.errors import UserError
from ovs_jax.data.formats import discovery, mask_decoding, masks
from ovs_jax.data.formats.discovery import resolve_case, translate_parse_errors
from ovs_jax.data.formats.mask_decoding import LabelMap
from ovs_jax.data.formats.tables import Table
from ovs_jax.data.sample import IGNORE, Sample, find_unique_values
from ovs_jax.ops.segments import Size

_FORMAT = "COCO's panoptic"


class Annotation(NamedTuple):
    """One entry of the index's `images`, with the `path` of its PNG of segment ids."""

    image: dict[str, Any]
    path: Path
    segments: dict[int, tuple[int, bool]]  # By segment id, the category id and the crowd flag.

    def read_sample(self, table: Table, size: Size) -> Sample:
        ids = self._read_ids()
        labels_by_id = {0: IGNORE} | {i: table.values[x] for i, (x, _) in self.segments.items()}
        unique_ids, indices = find_unique_values(ids)
        labels = np.array([labels_by_id[i] for i in unique_ids.tolist()], np.int32)
        return self._create_sample(labels[indices], ids)

    def split_instances(self, labels: LabelMap) -> Sample:
        """The `InstanceSplitter` of a dataset that has separate class masks."""
        ids = masks.check_same_size(self.path, self._read_ids(), labels)
        sample = self._create_sample(np.where(ids, labels, IGNORE), ids)
        return Sample(sample.image, labels, sample.segments, sample.crowd)

    def _create_sample(self, labels: LabelMap, ids: LabelMap) -> Sample:
        return Sample.from_maps(labels, ids, lambda _, index: self.segments[index][1])

    def _read_ids(self) -> LabelMap:
        pixels = np.asarray(mask_decoding.open_mask(self.path).convert("RGBX"))
        ids = (pixels.view("<u4")[..., 0] & 0xFFFFFF).astype(np.int32)
        if unknown := sorted(set(find_unique_values(ids)[0].tolist()) - {0, *self.segments}):
            raise UserError(f"{self.path} holds segment {unknown[0]}, which its JSON file lacks.")
        return ids


class PanopticIndex(NamedTuple):
    """A panoptic JSON file, and the inconsistencies within it."""

    annotations: list[Annotation]
    categories: list[dict[str, Any]]
    things: dict[int, bool]  # By category id.
    problems: list[str]

    def group_by_stem(self) -> tuple[dict[str, masks.InstanceSplitter], dict[str, int | str]]:
        """Returns each image's splitter and id, by its path without the extension."""
        by_stem = {
            os.path.splitext(discovery.normalize_path(x.image["file_name"]))[0]: x
            for x in self.annotations
        }
        splitters = {stem: x.split_instances for stem, x in by_stem.items()}
        return dict(splitters), {stem: x.image["id"] for stem, x in by_stem.items()}


def normalize_id(value: object) -> str:
    """Returns the form in which the ids 1, 1.0 and "1" compare equal."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", str(value))


def is_flag_set(value: object) -> bool:
    """Reads a JSON flag that may be a number, a boolean or text."""
    return normalize_id(value).lower() in ("1", "true")


def find_mask_directory(path: Path) -> Path:
    """Returns the directory named like the index at `path`, or else the index's own."""
    directories = path.with_suffix(""), path.parent.parent / path.stem
    return next(filter(Path.is_dir, map(resolve_case, directories)), path.parent)


def read_index(path: Path) -> PanopticIndex:
    with translate_parse_errors(path, _FORMAT):
        index, directory = json.loads(path.read_bytes()), find_mask_directory(path)
        resolve = discovery.create_case_resolver()
        images = {normalize_id(x["id"]): x for x in index["images"] if x["file_name"]}
        things = {int(x["id"]): is_flag_set(x["isthing"]) for x in index["categories"]}
        annotations, problems = [], []
        for entry in index["annotations"]:
            segments = {
                int(x["id"]): (int(x["category_id"]), is_flag_set(x.get("iscrowd")))
                for x in entry["segments_info"]
            }
            if (image := images.pop(normalize_id(entry["image_id"]), None)) is None:
                problems.append(f"{path} annotates image {entry['image_id']} twice, or lacks it.")
            elif unknown := sorted({category for category, _ in segments.values()} - set(things)):
                problems.append(f"{path} lacks category {unknown[0]}, of {image['file_name']}.")
            else:
                name = PurePosixPath(discovery.normalize_path(entry["file_name"]))
                if not (png := resolve(directory / name)).is_file():  # Another machine's path.
                    png = resolve(directory / name.name) if re.match(r"/|\w:", str(name)) else png
                annotations.append(Annotation(image, png, segments))
        problems += [f"{path} has no annotation for {x['file_name']}." for x in images.values()]
        return PanopticIndex(annotations, index["categories"], things, problems)
