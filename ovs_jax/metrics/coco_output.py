"""Predictions in COCO's formats, for the standard evaluators."""

import collections
import contextlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from PIL import Image

from ovs_jax.core import ownership
from ovs_jax.core.errors import UserError
from ovs_jax.core.files import atomic_file, write_json
from ovs_jax.core.ownership import COCO_INDEX, COCO_MASKS, OutputKind
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.ops.segments import Size
from ovs_jax.postprocessing.segmentation import Segmentation


def encode_result(
    task: str, result: Segmentation, size: Size, category_ids: Sequence[int | None]
) -> dict[str, Any]:
    """Returns one image's result as plain values, for `CocoWriter.add`.

    Segments of a class with no category id, such as an added background, are omitted.
    """
    segments = [x for x in result.segments if x.area and category_ids[x.label] is not None]
    infos: list[dict[str, Any]] = [
        {"category_id": category_ids[x.label], "score": x.score, "area": x.area} for x in segments
    ]
    record = {"height": size[0], "width": size[1], "segments": infos}
    if task == "instance":  # With a "bbox", pycocotools would take its area for the mask's.
        for segment, info in zip(segments, infos, strict=True):
            info["segmentation"] = segment.rle()
        return record
    pixels = np.zeros(size, "<u4")
    for index, (segment, info) in enumerate(zip(segments, infos, strict=True), start=1):
        pixels[segment.slices][segment.crop] = index
        info |= {"bbox": list(segment.box), "id": index, "iscrowd": 0}
    image = Image.fromarray(pixels.view(np.uint8).reshape(*size, 4)[..., :3])
    image.save(png := io.BytesIO(), "PNG", pnginfo=ownership.create_png_marker())
    return record | {"png": png.getvalue()}


def _allocate_mask_name(image_name: str, stem_counts: collections.Counter[str]) -> str:
    """Returns a unique file name for an image's mask, and counts its stem in `stem_counts`."""
    stem_counts.update([key := (stem := Path(image_name).stem).casefold()])
    return f"{stem}{f' ({stem_counts[key]})' * (stem_counts[key] > 1)}.png"


def check_prediction_paths(
    directory: Path, tasks: Sequence[str], image_names: Iterable[str]
) -> None:
    """Raises a `UserError` if `write_coco` would replace a file that is not a prediction."""
    paths = [directory / f"{task}_predictions.json" for task in check_tasks(tasks)]
    if "panoptic" in tasks:
        stem_counts: collections.Counter[str] = collections.Counter()
        paths += [directory / COCO_MASKS / _allocate_mask_name(x, stem_counts) for x in image_names]
    ownership.check_replaceable([directory / COCO_INDEX, *paths], OutputKind.PREDICTIONS)


class CocoWriter:
    """Streams each image's result to a prediction file. `write_coco` creates it."""

    def __init__(self, directory: Path, task: str, file: TextIO) -> None:
        self._directory, self._task, self._file = directory, task, file
        self._stem_counts: collections.Counter[str] = collections.Counter()
        self._separator = ""
        self.images: list[dict[str, Any]] = []

    def add(self, image_id: int | str, name: str, record: dict[str, Any]) -> None:
        """Writes a record from `encode_result`."""
        size = {key: record[key] for key in ("height", "width")}
        self.images.append({"id": image_id, "file_name": name} | size)
        if self._task == "instance":
            for info in record["segments"]:
                self._write_record({"image_id": image_id} | info)
            return
        mask_name = _allocate_mask_name(name, self._stem_counts)
        with atomic_file(self._directory / COCO_MASKS / mask_name) as temporary_path:
            temporary_path.write_bytes(record["png"])
        annotation = {"file_name": mask_name, "segments_info": record["segments"]}
        self._write_record({"image_id": image_id} | annotation)

    def _write_record(self, record: dict[str, Any]) -> None:
        self._file.write(self._separator + json.dumps(record))
        self._separator = ",\n"


def check_tasks(tasks: Sequence[str]) -> list[str]:
    """Returns the `tasks` that have a COCO format. Raises a `UserError` if there is none."""
    if not (coco_tasks := [task for task in tasks if task != "semantic"]):
        raise UserError("COCO prediction files require the panoptic or the instance task.")
    return coco_tasks


@contextlib.contextmanager
def write_coco(
    directory: Path, task: str, vocabulary: Vocabulary, category_ids: Sequence[int | None]
) -> Iterator[CocoWriter]:
    """Writes `TASK_predictions.json`, and an index of its images and categories."""
    check_tasks([task])
    categories = [
        {"id": value, "name": name, "isthing": int(i in vocabulary.things)}
        for i, (value, name) in enumerate(zip(category_ids, vocabulary.names, strict=True))
        if value is not None
    ]
    with atomic_file(directory / f"{task}_predictions.json") as path, path.open("w") as file:
        file.write("[\n" if task == "instance" else '{"annotations": [\n')
        yield (writer := CocoWriter(directory, task, file))
        index = {"info": {}, "images": writer.images, "categories": categories}
        file.write("\n]\n" if task == "instance" else f"\n], {json.dumps(index)[1:]}\n")
        # Written before the predictions are renamed, since it identifies them as outputs.
        write_json(directory / COCO_INDEX, index | {"annotations": []})
