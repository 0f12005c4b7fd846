"""Decoding images to RGB, with their EXIF orientation applied."""

import contextlib
import io
import numbers
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from ovs_jax.core.errors import UserError
from ovs_jax.core.types import UInt8, ndarray
from ovs_jax.data import rasters
from ovs_jax.data.listing import find_images
from ovs_jax.data.rasters import Raster

pillow_heif.register_heif_opener()

type _Source = str | os.PathLike[str] | Image.Image | io.BytesIO
type ImageLike = str | os.PathLike[str] | Image.Image | ndarray

MAX_PIXELS = 80_000_000

# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the tags, and fails on invalid ones.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPS = {_TRANSPOSITIONS[orientation] for orientation in range(5, 9)}
_DECODER_ERRORS = (
    *(OSError, EOFError, RuntimeError, SyntaxError, ValueError),
    *(ArithmeticError, LookupError, TypeError, struct.error),  # From tifffile, on damaged tags.
)


class UnreadableImageError(UserError):
    """An image cannot be decoded. A job on many images may skip it."""


def check_size(
    height: int, width: int, subject: object, error_type: type[UserError] = UserError
) -> None:
    """Raises `error_type` unless the pixel count is in [1, `MAX_PIXELS`]."""
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise error_type(
            f"{subject} is {height} x {width} pixels; it must have 1 to {MAX_PIXELS:,}. Resize it."
        )


def validate_size(size: Sequence[int], subject: str) -> tuple[int, int]:
    """Returns a user's `size` as (height, width), or raises a `UserError` that names `subject`."""
    if np.shape(size) != (2,) or not all(isinstance(side, numbers.Integral) for side in size):
        raise UserError(f"{subject} must be (height, width) in integer pixels, not {size!r}.")
    height, width = map(int, size)
    check_size(height, width, subject)
    return height, width


class Header(NamedTuple):
    """An image's upright height and width, and the transposition of its EXIF orientation."""

    size: tuple[int, int]
    transposition: Image.Transpose | None

    @property
    def is_transposed(self) -> bool:
        return self.transposition in _AXIS_SWAPS

    def apply_orientation(self, stored: ndarray) -> ndarray:
        assert self.transposition is not None
        return np.asarray(Image.fromarray(stored).transpose(self.transposition))


@contextlib.contextmanager
def _translate_errors(source: _Source) -> Iterator[None]:
    name = _get_name(source)
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"{name} has over {MAX_PIXELS:,} pixels. Resize it.") from error
    except _DECODER_ERRORS as error:
        reason = f": {str(getattr(error, 'strerror', None) or error).strip()}."
        if isinstance(error, UnidentifiedImageError):
            reason = ". Save it as a JPEG or a PNG."
        raise UnreadableImageError(f"Cannot read the image {name}{reason}") from error


@contextlib.contextmanager
def _open_image(source: _Source) -> Iterator[Image.Image]:
    with _translate_errors(source), contextlib.ExitStack() as stack:
        name = _get_name(source)
        if not isinstance(source, Image.Image):
            source = stack.enter_context(Image.open(source))
        check_size(source.height, source.width, name, UnreadableImageError)
        yield source


def _get_transposition(image: Image.Image) -> Image.Transpose | None:
    # The PNG plugin's `getexif` decodes the pixels, to find tags that follow them.
    return _TRANSPOSITIONS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))


def read_header(source: _Source, *, verify: bool = False) -> Header:
    """With `verify`, also reads the whole file, in the fastest way that detects corruption."""
    with _translate_errors(source):
        if not isinstance(source, Image.Image) and rasters.detect_raster_format(source) == "TIFF":
            height, width, orientation = rasters.read_tiff_header(source)
            check_size(height, width, _get_name(source), UnreadableImageError)
            if verify and rasters.decode_tiff(source) is None:
                open_upright(source)
            transposition = _TRANSPOSITIONS.get(orientation)
            size = (width, height) if transposition in _AXIS_SWAPS else (height, width)
            return Header(size, transposition)
    with _open_image(source) as image:
        size, transposition = (image.height, image.width), _get_transposition(image)
        if verify and image is not source and image.format == "PNG":
            image.verify()
        elif verify and image is not source:
            image.draft(None, (1, 1))
            image.load()
        # Pillow reports a TIFF's size after rotation.
        swaps_axes = transposition in _AXIS_SWAPS and image.format != "TIFF"
        return Header(size[::-1] if swaps_axes else size, transposition)


def open_raster(source: _Source, convert: Callable[[Raster], Image.Image]) -> Image.Image | None:
    """Returns `convert` of a TIFF or 16-bit colour PNG, upright, or None if Pillow can read it."""
    with _translate_errors(source):
        raster_format = rasters.detect_raster_format(source)
        if isinstance(source, Image.Image) or not raster_format:
            return None
        transposition = read_header(source).transposition
        decode = rasters.decode_tiff if raster_format == "TIFF" else rasters.decode_deep_png
        raster = decode(source)
    if raster is None:
        return None
    return convert(raster) if transposition is None else convert(raster).transpose(transposition)


def open_upright(source: _Source, *, allow_frames: bool = True) -> Image.Image:
    """Decodes an image with Pillow, rotated as its EXIF orientation says."""
    with _open_image(source) as image:
        if not allow_frames and image.format != "TIFF" and getattr(image, "is_animated", False):
            raise ValueError("it has several frames. Save each frame as its own file")
        return _load_upright(image)


def _load_upright(image: Image.Image) -> Image.Image:
    image.load()
    transposition = _get_transposition(image)
    return image if transposition is None else image.transpose(transposition)


def read_image(image: ImageLike) -> UInt8[ndarray, "height width 3"]:
    """Returns RGB pixels. Transparent parts become white."""
    return np.asarray(decode_image(image)[0])


def decode_image(
    image: ImageLike | io.BytesIO, get_min_size: Callable[[int, int], tuple[int, int]] | None = None
) -> tuple[Image.Image | UInt8[ndarray, "_ _ 3"], tuple[int, int]]:
    """Returns upright RGB pixels, in whichever form needs no copy, and the image's full size.

    `get_min_size` maps the full height and width to the minimum required. A JPEG file is then
    decoded at the smallest of 1/2, 1/4 and 1/8 scale that is at least that large.
    """
    if not isinstance(image, str | os.PathLike | Image.Image | io.BytesIO):
        pixels = _convert_array(image)
        return pixels, (np.shape(image)[0], np.shape(image)[1])
    if converted := open_raster(image, _convert_raster):
        return _to_rgb(converted), (converted.height, converted.width)
    with _open_image(image) as opened:
        size = None
        if get_min_size and opened is not image and opened.format in ("JPEG", "MPO"):
            order = -1 if _get_transposition(opened) in _AXIS_SWAPS else 1
            size = (opened.height, opened.width)[::order]
            height, width = get_min_size(*size)[::order]
            opened.draft(None, (width, height))
        upright = _load_upright(opened)
    height, width = size or (upright.height, upright.width)
    return _to_rgb(upright), (height, width)


def _convert_array(image: ndarray) -> Image.Image | UInt8[ndarray, "height width 3"]:
    array = np.asarray(image)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            "An image must be a path, a PIL image or a uint8 array of shape [height, width, 3], "
            f"not {type(image).__name__} of {array.dtype} with shape {list(array.shape)}."
        )
    check_size(array.shape[0], array.shape[1], "The array")
    if array.shape[2:] == (3,):
        return array
    return _to_rgb(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def copy_image(image: ImageLike) -> ImageLike:
    """Copies pixels for a thread to read later, when a video reader may have reused its buffer."""
    if isinstance(image, Image.Image):
        with contextlib.suppress(UserError):  # The later read raises it again.
            return read_image(image)
    return np.array(image, order="C") if hasattr(image, "__array__") else image


def _get_name(source: _Source) -> str:
    return str(getattr(source, "filename", "") or source)


def _convert_raster(raster: Raster) -> Image.Image:
    pixels = rasters.scale_to_uint8(raster)
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    if raster.alpha is not None:
        image.putalpha(Image.fromarray(raster.alpha))
    return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion clips at 255.
        image = _convert_raster(Raster(np.asarray(image)[..., None]))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def expand_images(images: ImageLike | Iterable[ImageLike]) -> Iterable[ImageLike]:
    """Expands directories to their images, and one image to a list. Streams stay lazy."""
    if isinstance(images, str | os.PathLike) and Path(images).is_dir():
        if paths := find_images(Path(images)):
            return paths
        raise UserError(f"{images} holds no images, such as JPEG or PNG files.")
    if isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) in (2, 3):
        return [images]  # type: ignore[list-item]
    if isinstance(images, list | tuple):
        groups = (expand_images(x) if isinstance(x, str | os.PathLike) else [x] for x in images)
        return [image for group in groups for image in group]
    return images
