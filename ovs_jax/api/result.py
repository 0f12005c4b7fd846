"""The result of segmenting one image."""

import dataclasses
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ovs_jax.api.overlay import PreviewSource, draw_overlay
from ovs_jax.core.files import atomic_file, write_json
from ovs_jax.core.ownership import (
    LABELS_SUFFIX,
    OVERLAY_SUFFIX,
    OutputKind,
    check_replaceable,
    create_png_marker,
)
from ovs_jax.core.paths import reject_urls
from ovs_jax.core.types import Int, ndarray
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.ops.segments import Segment
from ovs_jax.postprocessing.segmentation import Segmentation


def get_result_paths(stem: str | os.PathLike[str]) -> list[Path]:
    """Returns the paths of a result's labels, overlay and summary."""
    return [Path(os.fspath(stem) + suffix) for suffix in (LABELS_SUFFIX, OVERLAY_SUFFIX, ".json")]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result:
    """One image's segmentation.

    Attributes:
        weights: The image's interpolation weight λ for each loaded domain, by name.
        task: "semantic", "panoptic" or "instance".
        vocabulary: The requested classes.
    """

    _segmentation: Segmentation
    weights: dict[str, float]
    task: str
    vocabulary: Vocabulary
    _source: PreviewSource

    @property
    def labels(self) -> Int[ndarray, "height width"]:
        """Each pixel's class index, or -1. Where instances overlap, the higher score wins."""
        return self._segmentation.labels

    @property
    def segments(self) -> list[Segment]:
        """One per class found (semantic task), or one per object (other tasks)."""
        return self._segmentation.segments

    def __repr__(self) -> str:
        return f"Result(segments={self.segments}, weights={self.weights}, task={self.task!r})"

    def overlay(self) -> Image.Image:
        """Returns the image, at most 1600 pixels long, with tinted segments and a legend below."""
        return draw_overlay(self._source.get_preview(), self.labels.shape, self.segments)

    def _repr_png_(self) -> bytes:
        """Makes notebooks display the overlay."""
        self.overlay().save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def save(self, stem: str | os.PathLike[str], *, overlay: bool = True) -> None:
        """Writes `STEM.labels.png`, `STEM.json` and, if `overlay`, `STEM.overlay.png`.

        Unlabelled pixels are 255 or, in the 16-bit file for over 255 classes, 65535. Without
        `overlay`, a stale overlay file is removed. Raises a `UserError` if one of the three files
        exists and is not an earlier result.
        """
        reject_urls(stem, "stem")
        labels_path, overlay_path, summary_path = paths = get_result_paths(stem)
        check_replaceable(paths, OutputKind.RESULT)
        overlay_path.unlink(missing_ok=True)
        write_json(summary_path, self._build_summary())  # First: it identifies the labels file.
        ids = self.labels.astype(np.uint8 if len(self.vocabulary) <= 255 else np.uint16)
        with atomic_file(labels_path) as path:
            Image.fromarray(ids).save(path, compress_level=3, pnginfo=create_png_marker())
        if overlay:
            with atomic_file(overlay_path) as path:
                self.overlay().save(path, compress_level=1, pnginfo=create_png_marker())

    def _build_summary(self) -> dict[str, Any]:
        return {
            "task": self.task,
            "size": self.labels.shape,
            "classes": self.vocabulary.names,
            "weights": self.weights,
            "segments": [self._describe_segment(segment) for segment in self.segments],
        }

    def _describe_segment(self, segment: Segment) -> dict[str, Any]:
        fields = {key: getattr(segment, key) for key in ("label", "name", "score", "area", "box")}
        if self.task != "semantic":  # The label map does not separate instances of one class.
            fields["mask"] = segment.rle()
        return fields
