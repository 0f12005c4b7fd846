"""Splitting an image into overlapping tiles."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ovs_jax.core.errors import UserError
from ovs_jax.ops.segments import Box, Size

MAX_TILE_COUNT = 5000


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Evenly spaced tiles of one size that cover an image."""

    rows: tuple[slice, ...]
    cols: tuple[slice, ...]

    @classmethod
    def create(cls, size: Size, side: int, overlap: float = 0.25) -> "Tiling":
        """Covers an image of `size`. Adjacent tiles share at least `overlap * side` pixels."""

        def split_axis(length: int) -> tuple[slice, ...]:
            last_start = max(length - side, 0)
            count = 1 + math.ceil(last_start / (side * (1 - overlap)))
            starts = np.linspace(0, last_start, count).round().astype(int).tolist()
            return tuple(slice(start, min(start + side, length)) for start in starts)

        tiling = cls(split_axis(size[0]), split_axis(size[1]))
        if len(tiling) > MAX_TILE_COUNT:
            raise UserError(
                f"tile={side} splits an image of {size[0]} x {size[1]} pixels into {len(tiling)} "
                f"tiles; the limit is {MAX_TILE_COUNT}. Use a larger tile size."
            )
        return tiling

    @property
    def size(self) -> Size:
        return self.rows[-1].stop, self.cols[-1].stop

    @property
    def tile_size(self) -> Size:
        return self.rows[0].stop, self.cols[0].stop

    def __len__(self) -> int:
        return len(self.rows) * len(self.cols)

    def __iter__(self) -> Iterator[Box]:
        return itertools.product(self.rows, self.cols)
