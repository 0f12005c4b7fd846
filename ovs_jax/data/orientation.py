"""Whether labels were drawn on a photo as it is displayed, or on its stored pixels.

Some label tools apply the EXIF orientation and some do not. The sizes decide only if the
orientation swaps height and width. Otherwise the labels' boundaries are compared with the edges.
"""

import dataclasses
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from ovs_jax.core.types import Int, ndarray
from ovs_jax.data.images import Header, decode_image
from ovs_jax.data.sample import Instance, Sample
from ovs_jax.ops.segments import Segment

type LabelFrame = Literal["upright", "stored", "unknown"]

_MAX_SIDE = 192
_EDGE_WIDTH = 2
_MIN_CONTRAST_RATIO = 1.3
"""On 1,039 labelled training photos of 11 datasets, the wrong frame never exceeded 1.2."""

_NOISE_LEVEL = 3


def detect_label_frame(sample: Sample, header: Header, source: Path | Image.Image) -> LabelFrame:
    """Returns the frame that the labels of `sample` are in. `source` is their image."""
    if header.transposition is None:
        return "upright"
    if header.is_transposed and header.size[0] != header.size[1]:
        return "stored" if sample.size == header.size[::-1] else "upright"
    if sample.size != header.size:
        return "upright"  # The caller rejects it.
    step = -(-max(header.size) // _MAX_SIDE)
    rotated = header.apply_orientation(sample.labels)
    if np.array_equal(rotated, sample.labels):
        return "upright"
    candidates = [x[step // 2 :: step, step // 2 :: step] for x in (sample.labels, rotated)]
    height, width = (max(side, 1) for side in candidates[0].shape)
    image = Image.fromarray(np.asarray(decode_image(source, lambda *_: (height, width))[0]))
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BOX), np.int32)
    upright, stored = (_measure_boundary_contrast(pixels, x) + _NOISE_LEVEL for x in candidates)
    if max(upright, stored) < _MIN_CONTRAST_RATIO * min(upright, stored):
        return "unknown"
    return "stored" if stored > upright else "upright"


def _measure_boundary_contrast(
    pixels: Int[ndarray, "height width 3"], labels: Int[ndarray, "height width"]
) -> float:
    """Returns the mean colour difference between nearby pixels that have different labels."""
    differences = []
    for colours, ids in ((pixels, labels), (pixels.swapaxes(0, 1), labels.T)):
        difference = np.abs(colours[_EDGE_WIDTH:] - colours[:-_EDGE_WIDTH]).mean(axis=-1)
        differences.append(difference[: len(ids)][ids[_EDGE_WIDTH:] != ids[:-_EDGE_WIDTH]])
    values = np.concatenate(differences)
    return float(values.mean()) if values.size else 0


def rotate_labels(sample: Sample, header: Header) -> Sample:
    """Moves labels from the stored frame to the upright one. Each outline costs only its box."""
    rotated = dataclasses.replace(sample, outlines=None).transform_labels(header.apply_orientation)
    if sample.outlines is None:
        return rotated
    # The corner that moves to the origin determines which axes are reversed.
    first_corner = int(header.apply_orientation(np.arange(4, dtype=np.uint8).reshape(2, 2))[0, 0])
    is_reversed = divmod(first_corner, 2)

    def rotate_instance(instance: Instance) -> Instance:
        shape = instance.shape
        top, left = [
            side - span.stop if reverse else span.start
            for span, side, reverse in zip(shape.slices, sample.size, is_reversed, strict=True)
        ][:: -1 if header.is_transposed else 1]
        window = header.apply_orientation(shape.crop.view(np.uint8)).view(bool)
        rotated_shape = Segment.from_window(shape.label, "", 1, window, (top, left), header.size)
        return instance._replace(shape=rotated_shape)

    outlines = tuple(rotate_instance(x) for x in sample.outlines if x.shape.area)
    return dataclasses.replace(rotated, outlines=outlines)
