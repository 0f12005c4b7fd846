"""One batched pass over a dataset's images, divided among the processes."""

from collections.abc import Callable, Sequence

from ovs_jax.core.distributed import processes
from ovs_jax.core.distributed.processes import Serializable
from ovs_jax.core.progress import track_progress
from ovs_jax.data.batching import map_batches
from ovs_jax.data.pipeline import read_in_threads
from ovs_jax.models.interface import PaddedImage


def map_images[K, M](
    read_image: Callable[[K], tuple[PaddedImage, M]],
    process_batch: Callable[[Sequence[PaddedImage], Sequence[M]], Sequence[Serializable]],
    keys: Sequence[K],
    batch_size: int,
    description: str = "Encoding images",
) -> list[Serializable]:
    """Returns one record for each of `keys`, in their order, on every process.

    Each process calls `read_image(key)` in threads on its shard of `keys`. `process_batch` maps up
    to `batch_size` images of one shape, and their metadata, to records that msgpack can serialize.
    """
    shard = processes.get_local_shard(keys)
    records = map_batches(
        lambda batch: process_batch([image for image, _ in batch], [x for _, x in batch]),
        read_in_threads(read_image, shard, ahead=2 * batch_size),
        key=lambda item: item[0].shape,
        batch_size=batch_size,
    )
    return processes.all_gather_shards(track_progress(records, description, len(shard)))
