"""Lazy reading of one image and its labels, in the same orientation."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from ovs_jax.core.errors import UserError
from ovs_jax.core.types import Int, ndarray
from ovs_jax.data.images import Header, read_header, read_image
from ovs_jax.data.orientation import LabelFrame, detect_label_frame, rotate_labels
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.ops.segments import Box, Size


@dataclasses.dataclass(frozen=True, eq=False)
class Reader:
    """One sample, which is read on demand.

    Attributes:
        image: The image's path, or a function that opens an image that has no file.
        annotate: Reads the labels, given the image's height and width after EXIF rotation.
        origin: The labels' location, for messages.
        id: The image's id for the dataset's official evaluator.
        present_labels: The labels that have at least one pixel, if known.
        checksum: A hash of the image and labels, which `check_dataset` sets.
    """

    image: Path | Callable[[], Image.Image]
    annotate: Callable[[Size], Sample]
    origin: str = ""
    id: int | str = ""
    present_labels: frozenset[int] | None = None
    checksum: int | None = None

    @property
    def name(self) -> str:
        """The image's file name."""
        return self.image.name if isinstance(self.image, Path) else f"{self.id}.png"

    def open(self) -> Path | Image.Image:
        return self.image if isinstance(self.image, Path) else self.image()

    def sample(self) -> Sample:
        sample, image = self.read_annotation(source := self.open()), read_image(source)
        self.check_size(sample, (image.shape[0], image.shape[1]))
        return dataclasses.replace(sample, image=image)

    def labels(self) -> Int[ndarray, "height width"]:
        """Returns the label map, which is much cheaper than `sample`."""
        return self.read_annotation(self.open()).labels

    def read_annotation(self, source: Path | Image.Image) -> Sample:
        """Returns the sample without its image. `source` is what `open` gave."""
        header = read_header(source)
        sample = self.annotate(header.size)
        return self.align(sample, header, detect_label_frame(sample, header, source))

    def check_size(self, sample: Sample, decoded_size: Size) -> None:
        if decoded_size != sample.size:
            name = f"its image {self.image}" if isinstance(self.image, Path) else "its image"
            raise UserError(
                f"{self.origin} is {sample.size[0]} x {sample.size[1]} pixels, but {name} is "
                f"{decoded_size[0]} x {decoded_size[1]}. They must be the same size."
            )

    def align(self, sample: Sample, header: Header, frame: LabelFrame) -> Sample:
        """Rotates labels that were drawn on a photo's stored pixels, and checks their size."""
        sample = rotate_labels(sample, header) if frame == "stored" else sample
        self.check_size(sample, header.size)
        return sample

    def remap_labels(
        self, table: Int[ndarray, " labels+1"], unlabelled: tuple[int, ...]
    ) -> "Reader":
        """See `Sample.remap_labels`. `unlabelled` lists new classes that were not annotated."""

        def annotate(size: Size) -> Sample:
            sample = self.annotate(size).remap_labels(table)
            merged = tuple(sorted({*unlabelled, *sample.unlabelled}))
            return dataclasses.replace(sample, unlabelled=merged)

        present = self.present_labels
        present = present and frozenset(table[list(present)].tolist()) - {IGNORE}
        return dataclasses.replace(self, annotate=annotate, present_labels=present)

    def crop_to(self, box: Box, read: Callable[["Reader"], Sample]) -> "Reader":
        """Returns the reader of a crop. `read` returns whole samples, and may cache them."""
        read_whole = functools.partial(read, self)
        return dataclasses.replace(
            self,
            image=lambda: Image.fromarray(read_whole().image[box]),
            annotate=lambda _: read_whole().transform_labels(lambda x: np.array(x[box])),
            present_labels=None,
        )
