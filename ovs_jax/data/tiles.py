"""Tiling a dataset, to train a domain at the scale of tiled inference."""

import dataclasses
import functools
import threading

from ovs_jax.data.dataset import Dataset
from ovs_jax.data.images import read_header
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import Sample
from ovs_jax.ops.tiling import Tiling


def tile_dataset(dataset: Dataset, side: int) -> Dataset:
    """Makes a sample of each tile. Tiles overlap only as far as the image size requires."""
    lock, read_cached = threading.Lock(), functools.lru_cache(2)(Reader.sample)

    def read_sample(reader: Reader) -> Sample:
        with lock:  # Adjacent tiles are read concurrently, and their image is decoded only once.
            return read_cached(reader)

    readers = tuple(
        reader.crop_to(box, read_sample)
        for reader in dataset.readers
        for box in Tiling.create(read_header(reader.open()).size, side, overlap=0)
    )
    return dataclasses.replace(dataset, readers=readers)
