"""Decodes a stream of images in background threads, and yields their results in order."""

from collections.abc import Callable, Iterable, Iterator, Sized

from ovs_jax.api.overlay import PreviewSource
from ovs_jax.core import device
from ovs_jax.core.errors import UserError
from ovs_jax.core.paths import reject_urls
from ovs_jax.core.progress import track_progress
from ovs_jax.data.batching import map_ahead
from ovs_jax.data.images import ImageLike, copy_image
from ovs_jax.inference.pipeline import ImageOutput, Pipeline, PreparedImage


def stream_outputs(
    pipeline: Pipeline,
    images: Iterable[ImageLike],
    output_size: tuple[int, int] | None,
    tile_side: int | None,
    on_error: Callable[[int, UserError], None] | None,
) -> Iterator[tuple[PreviewSource, list[ImageOutput]]]:
    """Runs `pipeline` on `images`. See `Segmenter.segment_many` for the other arguments."""

    def read_image(item: tuple[int, ImageLike]) -> tuple[PreviewSource, PreparedImage] | None:
        index, source = item
        try:
            reject_urls(source, "image")
            image = PreparedImage.read(pipeline.engine.family, source, tile_side)
        except UserError as error:
            if on_error is None:
                raise
            on_error(index, error)
            return None
        image = image._replace(size=output_size or image.size)
        return PreviewSource(source, image.size), image

    ahead = 1 if tile_side else 2 * pipeline.batch_size - 1
    threads = max(device.get_host_thread_count(), 2)
    items = enumerate(map(copy_image, images))
    outputs = pipeline.run(filter(None, map_ahead(read_image, items, ahead=ahead, threads=threads)))
    total = len(images) if isinstance(images, Sized) else None
    return outputs if total == 1 else iter(track_progress(outputs, "Segmenting", total))
