"""Decoding the files that Pillow truncates or cannot open: TIFF, and 16-bit colour PNG."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ovs_jax.core.types import Bool, Float, UInt8, ndarray

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

type RasterSource = str | os.PathLike[str] | io.BytesIO

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_SIGNATURE = b"\x89PNG"
_DEEP_PNG_TYPES = (b"\x10\x02", b"\x10\x04", b"\x10\x06")
"""IHDR's bit depth and colour type, for 16-bit RGB, grey with alpha, and RGBA."""

_ORIENTATION_TAG, _NODATA_TAG = 274, 42113
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_ALPHA_SAMPLES = (1, 2)
_CONVENTIONAL_NODATA = (-9999, -32767, -32768, -99999)
_MAX_BAND_COUNT = 512
_MAX_DECODED_BYTES = 2**32


class Raster(NamedTuple):
    """Stored pixel values, before any rotation.

    Attributes:
        bands: [height, width, bands] of any numeric dtype, without alpha.
        alpha: [height, width] opacity from 0 to 255, if the file has an alpha band.
        nodata: The value that marks missing pixels, if the file declares one.
        bit_count: Significant bits, if the file declares fewer than the dtype has.
        is_inverted: Whether 0 is displayed as white.
    """

    bands: ndarray
    alpha: UInt8[ndarray, "height width"] | None = None
    nodata: float | None = None
    bit_count: int | None = None
    is_inverted: bool = False


def detect_raster_format(source: object) -> str | None:
    """Returns "TIFF", "PNG" for 16-bit colour, or None for any source that Pillow decodes whole."""
    if isinstance(source, io.BytesIO):
        signature = bytes(source.getbuffer()[:26])
    elif isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            signature = file.read(26)
    else:
        return None
    if signature.startswith(_PNG_SIGNATURE) and signature[24:] in _DEEP_PNG_TYPES:
        return "PNG"
    return "TIFF" if signature.startswith(_TIFF_SIGNATURES) else None


@contextlib.contextmanager
def _open_tiff(source: RasterSource) -> Iterator[tuple["TiffFile", "TiffPage"]]:
    import tifffile

    if isinstance(source, io.BytesIO):
        source = io.BytesIO(source.getvalue())  # tifffile starts at the current position.
    with tifffile.TiffFile(source) as file:
        if not len(file.pages):
            raise ValueError("it has no page")
        yield file, file.pages.first


def read_tiff_header(source: RasterSource) -> tuple[int, int, int]:
    """Returns the stored height, the stored width and the EXIF orientation."""
    with _open_tiff(source) as (_, page):
        return page.imagelength, page.imagewidth, int(page.tags.valueof(_ORIENTATION_TAG, 1))


def decode_tiff(source: RasterSource) -> Raster | None:
    """Returns None for the colour spaces that Pillow converts: palette, CMYK, YCbCr and 1-bit.

    Raises:
        ValueError: If the file holds several images. Overviews and channel pages are not images.
    """
    with _open_tiff(source) as (file, page):
        series, size = file.series[0], (page.imagelength, page.imagewidth)
        has_channel_pages = series.axes == "CYX"
        page_count = sum(
            x.shape == page.shape and not (x.keyframe or page).subfiletype & 0b101
            for x in file.pages
        )
        if not has_channel_pages and (page_count > 1 or series.size > page.size):
            count = max(page_count, series.size // page.size)
            raise ValueError(f"it has {count} pages. Save each page as its own file")
        colour_spaces = _MIN_IS_BLACK, _RGB, *[_MIN_IS_WHITE] * (page.bitspersample > 8)
        if page.bitspersample < 8 or page.photometric not in colour_spaces:
            return None
        if series.size > _MAX_BAND_COUNT * size[0] * size[1] or series.nbytes > _MAX_DECODED_BYTES:
            raise ValueError(f"it has over {_MAX_BAND_COUNT} bands or 4 GiB. Save only 3 bands")
        if page.dtype is None or page.dtype.kind == "c":
            raise ValueError("its samples are not real numbers. Save their magnitudes")
        values = series.asarray() if has_channel_pages else page.asarray()
        if has_channel_pages or page.axes.startswith("S"):
            values = np.moveaxis(values, 0, -1)
        values = values.reshape(*size, -1)
        nodata = page.tags.valueof(_NODATA_TAG)
        bit_count = page.bitspersample if page.bitspersample < 8 * values.itemsize else None
        is_inverted = page.photometric == _MIN_IS_WHITE and values.dtype.kind == "u"
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA_SAMPLES
    nodata = float(nodata.replace(",", ".")) if nodata else None
    raster = Raster(values, None, nodata, bit_count, is_inverted)
    # GDAL and tifffile declare any fourth band as alpha, near-infrared included.
    if has_alpha and values.shape[2] in (2, 4) and _is_mostly_binary(values[..., -1]):
        return _split_alpha(raster)
    return raster


def decode_deep_png(source: RasterSource) -> Raster:
    import imagecodecs

    content = source.getvalue() if isinstance(source, io.BytesIO) else Path(source).read_bytes()
    values = imagecodecs.png_decode(content)
    return _split_alpha(Raster(values)) if values.shape[2] in (2, 4) else Raster(values)


def _is_mostly_binary(band: ndarray) -> bool:
    return bool(np.mean((band == 0) | (band == band.max())) > 0.5)


def _split_alpha(raster: Raster) -> Raster:
    alpha = raster.bands[..., -1]
    if alpha.dtype != np.uint8:
        alpha = np.rint(alpha * np.float32(255 / (float(alpha.max()) or 1))).astype(np.uint8)
    return raster._replace(bands=raster.bands[..., :-1], alpha=alpha)


def scale_to_uint8(raster: Raster) -> UInt8[ndarray, "height width bands"]:
    """Returns the first three bands, or the first of fewer, in 8 bits. Missing pixels are black."""
    values = raster.bands[..., : 3 if raster.bands.shape[2] >= 3 else 1]
    if values.dtype == np.uint8:
        return values
    if raster.is_inverted:
        values = 2 ** (raster.bit_count or 8 * values.itemsize) - 1 - values
    is_valid: Bool[ndarray, "height width bands"] = np.isfinite(values)
    if raster.nodata is not None:
        with np.errstate(over="ignore"):  # The tag's text may exceed the range of float32.
            is_valid &= values != raster.nodata
    elif values.dtype.kind != "u":  # Array libraries drop the tag when they save a crop.
        minimum = values.min(initial=0, where=is_valid).item()
        if minimum in _CONVENTIONAL_NODATA or minimum < -1e30:
            is_valid &= values != minimum
    if raster.bit_count:
        black, value_range = 0.0, 2.0**raster.bit_count
    else:
        black, value_range = _estimate_range(values[is_valid], values.shape[2])
    scaled = np.where(is_valid, values, np.float32(black)).astype(np.float32, copy=False)
    scaled -= black
    np.clip(scaled, 0, value_range, out=scaled)
    scaled *= 256 / value_range
    return np.minimum(scaled, 255, out=scaled).astype(np.uint8)


def _estimate_range(values: ndarray, band_count: int) -> tuple[float, float]:
    """Returns the black level and the width of the range, which is usually a power of 2.

    Sensors fill 10 to 16 bits, and few files declare how many. The most extreme pixels are skipped
    as outliers. The bit count is averaged over as many further ones, so it has no discontinuity.
    """
    if not values.size:
        return 0, 1
    pixel_count = values.size // band_count
    outlier_count = max(pixel_count // 1000, min(pixel_count // 100, 64)) * band_count
    window_size = max(outlier_count, 1)

    def select_ranks(start: int) -> Float[ndarray, " window_size"]:
        values.partition([start, start + window_size - 1])
        return values[start : start + window_size].astype(np.float64)

    highest = select_ranks(values.size - outlier_count - window_size)
    black = 0.0 if values.dtype.kind == "u" else min(float(select_ranks(outlier_count).mean()), 0)
    if black > -highest.mean() / 16:  # Noise around 0, in data that is meant to be positive.
        black = 0
    if values.dtype.kind == "f":
        bit_counts = np.ceil(np.log2(np.maximum(highest - black, 1e-30)))
        # Values below 1 keep the range [0, 1], unless that would leave the image nearly black.
        bit_counts = np.maximum(bit_counts, np.minimum(bit_counts + 3, 0))
    else:
        bit_counts = np.ceil(np.log2(np.maximum(highest - black + 1, 256)))
    return black, float(2 ** bit_counts.mean())
