"""Chooses the output paths and COCO ids of `ovs segment`."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from ovs_jax.api.result import get_result_paths
from ovs_jax.core.errors import UserError
from ovs_jax.core.ownership import OutputKind, check_replaceable
from ovs_jax.data.images import expand_images


def plan_outputs(inputs: Sequence[Path], output: Path) -> dict[Path, Path]:
    """Maps each image to an output stem, mirroring the tree below the inputs' common directory.

    Stems are unique. Raises a `UserError` if a result would replace another kind of file.
    """
    if output.exists() and not output.is_dir():
        raise UserError(f"--out {output} is a file. Pass a directory.")
    inputs = [Path(os.path.abspath(path)) for path in inputs]
    images: list[Path] = []
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist. Pass an image or a directory of images.")
        images += cast(list[Path], expand_images(path))

    root = os.path.commonpath([path if path.is_dir() else path.parent for path in inputs])
    stems = {image: output / image.relative_to(root).with_suffix("") for image in images}
    while True:
        # Some file systems ignore case. Colliding stems keep their file extensions.
        counts = collections.Counter(str(stem).casefold() for stem in stems.values())
        colliding = [image for image, stem in stems.items() if counts[str(stem).casefold()] > 1]
        extended = {image: stems[image].with_name(image.name) for image in colliding}
        if extended.items() <= stems.items():
            break
        stems |= extended
    paths = (path for stem in stems.values() for path in get_result_paths(stem))
    check_replaceable(paths, OutputKind.RESULT)
    return stems


def assign_coco_ids(images: Sequence[Path]) -> list[int]:
    """Returns the file stems if they are unique integers, as in COCO, and otherwise 1, 2, 3..."""
    numbers = [int(image.stem) for image in images if image.stem.isdecimal()]
    return numbers if len(set(numbers)) == len(images) else list(range(1, len(images) + 1))
