"""Runs the model that `ovs export` wrote to this directory.

It needs only: pip install jax flatbuffers pillow safetensors
"""

import collections
import functools
import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
from jax import export
from PIL import Image


class Segment(NamedTuple):
    """The pixels of one class or one object.

    Attributes:
        label: Index into `Model.classes`.
        score: Confidence, from 0 to 1.
        get_mask: Returns its bool [height, width] mask.
    """

    label: int
    score: float
    get_mask: Callable[[], np.ndarray]


class Result(collections.namedtuple("Result", ["labels", "weights"])):
    """One image's result. It unpacks as `labels, weights`.

    Attributes:
        labels: int32 [height, width]: each pixel's index into `Model.classes`, or -1.
        weights: The image's interpolation weight λ for each domain, by name.
        segments: One per class found (semantic task), or one per object (other tasks).
    """

    segments: list[Segment]


class Model:
    """Loads the weights immediately, and compiles each canvas size and task on first use."""

    def __init__(self, folder: str | os.PathLike[str] = Path(__file__).parent) -> None:
        self._directory = Path(folder)
        self._metadata = metadata = json.loads((self._directory / "export.json").read_bytes())
        self.classes: list[str] = metadata["classes"]
        device = jax.local_devices(backend=metadata["platform"])[0]
        with safetensors.safe_open(self._directory / "weights.safetensors", "numpy") as file:
            names = sorted(file.keys(), key=int)
            self._weights = [jax.device_put(file.get_tensor(name), device) for name in names]
        self._get_program = functools.cache(self._read_program)

    def _read_program(self, height: int, width: int, name: str) -> Callable[..., Any]:
        content = (self._directory / f"{height}x{width}.{name}.jaxexport").read_bytes()
        program = export.deserialize(bytearray(content))
        return jax.jit(program.call, compiler_options=self._metadata["compiler_options"])

    def segment(self, image: np.ndarray, task: str = "semantic") -> Result:
        """Segments a uint8 RGB array of shape [height, width, 3]."""
        return self.segment_many([image], task)[0]

    def segment_many(self, images: Iterable[np.ndarray], task: str = "semantic") -> list[Result]:
        """Runs `segment` on images of any size, batching those with the same canvas size."""
        metadata, arrays = self._metadata, list(map(_check_image, images))
        if task not in metadata["tasks"]:
            raise ValueError(f"task is {task!r}. Choose from: {', '.join(metadata['tasks'])}.")
        groups: dict[int, list[int]] = collections.defaultdict(list)
        canvases = metadata["canvases"]
        aspects = np.log([canvas["aspect"] for canvas in canvases])
        for index, array in enumerate(arrays):
            groups[int(abs(aspects - math.log(len(array) / array.shape[1])).argmin())].append(index)
        results: dict[int, Result] = {}
        for canvas, indices in groups.items():
            for start in range(0, len(indices), metadata["batch_size"]):
                batch = indices[start : start + metadata["batch_size"]]
                outputs = self._run_batch([arrays[i] for i in batch], canvases[canvas], task)
                results.update(zip(batch, outputs, strict=True))
        return [results[index] for index in range(len(arrays))]

    def _run_batch(self, images: list[np.ndarray], canvas: dict, task: str) -> list[Result]:
        metadata, size = self._metadata, canvas["size"]
        pixels = np.zeros((metadata["batch_size"], *size, 3), np.uint8)
        sizes = np.ones((metadata["batch_size"], 2), np.int32)
        for index, image in enumerate(images):
            resized = Image.fromarray(image).resize(size[::-1], **metadata["resampling"])
            pixels[index] = np.asarray(resized)
            sizes[index] = image.shape[:2]
        proposals = self._get_program(*size, "network")(self._weights, pixels)

        grids, window_chunks = -(-sizes // canvas["window_shape"]), []
        output = {"statistics": np.zeros(canvas["statistics_shapes"][task], np.float32)}
        for first_window in range(0, grids.prod(axis=1).max(), canvas["window_count"]):
            inputs = self._weights, proposals, sizes, np.int32(first_window), output["statistics"]
            output = jax.device_get(self._get_program(*size, task)(*inputs))
            window_chunks.append(output["windows"])

        results = []
        for index, image in enumerate(images):
            table = {name: x[index] for name, x in output.items()}
            windows = np.concatenate([x[index] for x in window_chunks])[: grids[index].prod()]
            rows = np.concatenate(windows.reshape(*grids[index], *windows.shape[1:]), axis=-2)
            build = _build_instances if task == "instance" else _build_partition
            labels, segments = build(np.concatenate(rows, axis=-1), table, *image.shape[:2])
            weights = dict(zip(metadata["domains"], table["weights"].tolist(), strict=True))
            results.append(Result(labels, weights))
            results[-1].segments = segments
        return results


def _check_image(image: np.ndarray) -> np.ndarray:
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise ValueError(
            "image must be a uint8 RGB array of shape [height, width, 3], "
            f"not {pixels.dtype} with shape {list(pixels.shape)}."
        )
    return pixels


def _build_partition(
    rendered: np.ndarray, table: dict[str, np.ndarray], height: int, width: int
) -> tuple[np.ndarray, list[Segment]]:
    ids = table["indices"][rendered[:height, :width]]
    labels, scores = table["labels"], table["scores"]
    return labels[ids], [
        Segment(int(labels[i]), float(scores[i]), functools.partial(np.equal, ids, i))
        for i in np.flatnonzero(np.bincount(ids.ravel()))
        if labels[i] >= 0
    ]


def _build_instances(
    bits: np.ndarray, table: dict[str, np.ndarray], height: int, width: int
) -> tuple[np.ndarray, list[Segment]]:
    segments = []
    for label, score, i in zip(table["labels"], table["scores"], table["indices"], strict=True):
        if label >= 0:
            get_mask = functools.partial(_unpack_mask, bits[i, :height].copy(), width)
            segments.append(Segment(int(label), float(score), get_mask))
    labels = np.full((height, width), -1, np.int32)
    for segment in reversed(segments):
        labels[segment.get_mask()] = segment.label
    return labels, segments


def _unpack_mask(bits: np.ndarray, width: int) -> np.ndarray:
    return np.unpackbits(bits, axis=1, count=width).view(bool)
