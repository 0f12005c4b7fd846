"""Draws segments on their image."""

import collections
import contextlib
import functools
import io
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from ovs_jax.data.images import ImageLike, decode_image
from ovs_jax.ops.resize import compute_nearest_indices
from ovs_jax.ops.segments import Segment

MAX_PREVIEW_SIDE = 1600
_MAX_RETAINED_BYTES = 2**24
_MAX_LEGEND_ENTRIES = 40
_SHEET_COLUMNS = 4
_PALETTE = (
    *("#1f77ff", "#ff2d55", "#22cc44", "#ffd60a", "#b040ff", "#00e0e0", "#ff8800", "#ff70d0"),
    *("#006b3c", "#8b3a00", "#b6ff3c", "#10208c", "#ffc8a0", "#7a0050", "#a8c0ff", "#808000"),
    *("#007c8c", "#b0ffd8", "#a00000", "#707070"),
)


def make_preview(image: ImageLike | io.BytesIO, size: tuple[int, int]) -> Image.Image:
    """Resizes `image` to `size`, scaled down so that no side exceeds `MAX_PREVIEW_SIDE`."""
    scale = min(1, MAX_PREVIEW_SIDE / max(size))
    height, width = (max(1, round(side * scale)) for side in size)
    pixels, _ = decode_image(image, lambda *_: (height, width))
    pixels = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    return pixels.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1)


class PreviewSource:
    """Retains an array or a file's bytes, so that the overlay can be drawn lazily.

    The file may be deleted by then. A source over `_MAX_RETAINED_BYTES` is downscaled at once.
    """

    def __init__(self, image: ImageLike, size: tuple[int, int]) -> None:
        self._size = size
        is_file = isinstance(image, str | os.PathLike)
        self._source: bytes | ImageLike
        if (os.path.getsize(image) if is_file else np.size(image)) > _MAX_RETAINED_BYTES:  # type: ignore[arg-type]
            self._source = np.asarray(make_preview(image, size))  # Drops the EXIF orientation.
        else:
            self._source = Path(image).read_bytes() if is_file else image  # type: ignore[arg-type]

    def get_preview(self) -> Image.Image:
        source = self._source
        return make_preview(io.BytesIO(source) if isinstance(source, bytes) else source, self._size)


def _assign_colours(segments: Sequence[Segment]) -> dict[int, tuple[int, ...]]:
    """Returns each label's fixed colour or, if a larger class uses it, the next free one."""
    indices: dict[int, int] = {}
    for segment in sorted(segments, key=lambda segment: -segment.area):
        if segment.label not in indices:
            choices = [(segment.label + i) % len(_PALETTE) for i in range(len(_PALETTE))]
            indices[segment.label] = min(choices, key=lambda i: i in indices.values())
    return {label: ImageColor.getrgb(_PALETTE[i]) for label, i in indices.items()}


def draw_overlay(
    preview: Image.Image, size: tuple[int, ...], segments: Sequence[Segment]
) -> Image.Image:
    """Tints and outlines the segments of a result of `size`, and adds a legend below."""
    rows, cols = map(compute_nearest_indices, size, preview.size[::-1])
    ordered = sorted(segments, key=lambda segment: segment.score)
    ids = np.zeros((len(rows), len(cols)), np.int32)
    for index, segment in enumerate(ordered, start=1):
        row_slice, col_slice = segment.slices
        ys = slice(*np.searchsorted(rows, (row_slice.start, row_slice.stop)))
        xs = slice(*np.searchsorted(cols, (col_slice.start, col_slice.stop)))
        ids[ys, xs][segment.crop[rows[ys] - row_slice.start][:, cols[xs] - col_slice.start]] = index

    colours = _assign_colours(segments)
    palette = np.array([(0, 0, 0, 0), *((*colours[s.label], 125) for s in ordered)], np.uint8)
    tint = palette[ids]
    border = 1 + max(ids.shape) // 1000
    tint[border:][ids[border:] != ids[:-border]] = (255, 255, 255, 220)
    tint[:, border:][ids[:, border:] != ids[:, :-border]] = (255, 255, 255, 220)
    image = Image.alpha_composite(preview.convert("RGBA"), Image.fromarray(tint))

    legend = _draw_legend(segments, colours, max(preview.width, 200))
    sheet = Image.new("RGB", (legend.width, image.height + legend.height), "white")
    sheet.paste(image, (0, 0))
    sheet.paste(legend, (0, image.height))
    return sheet


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Loads a common Linux, macOS or Windows font. Pillow's default has no accented letters."""
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _draw_legend(
    segments: Sequence[Segment], colours: dict[int, tuple[int, ...]], width: int
) -> Image.Image:
    """Lists the classes, largest first, with the object count if it is above 1."""
    by_size = sorted(segments, key=lambda segment: -segment.area)
    counts = collections.Counter((segment.label, segment.name) for segment in by_size)
    entries: list[tuple[tuple[int, ...] | None, str]] = [
        (colours[label], name if count == 1 else f"{name} ({count})")
        for (label, name), count in counts.items()
    ]
    if len(entries) > _MAX_LEGEND_ENTRIES:
        entries[_MAX_LEGEND_ENTRIES:] = [(None, f"and {len(entries) - _MAX_LEGEND_ENTRIES} more")]
    em = max(14, width // 45)
    font, line_height = _load_font(em), round(1.6 * em)
    legend = Image.new("RGB", (width, line_height * (len(entries) + 2)), "white")
    draw = ImageDraw.Draw(legend)
    x = y = margin = em // 2
    for colour, text in entries or [(None, "nothing found")]:
        text = " ".join(text.split())
        length = round(draw.textlength(text, font)) + (line_height if colour else 0)
        if x > margin and x + length > width - margin:
            x, y = margin, y + line_height
        if colour:
            draw.rounded_rectangle((x, y, x + em, y + em), em // 5, colour)
        draw.text((x + (round(1.3 * em) if colour else 0), y + em // 2), text, "black", font, "lm")
        x += length + em // 2
    return legend.crop((0, 0, width, y + em + margin))


def draw_contact_sheet(images: Sequence[tuple[str, Image.Image]]) -> Image.Image:
    """Arranges `(title, image)` pairs in a grid."""
    font, gap, title_height = _load_font(14), 12, 22
    width = max(image.width for _, image in images) + gap
    rows = [images[i : i + _SHEET_COLUMNS] for i in range(0, len(images), _SHEET_COLUMNS)]
    heights = [title_height + max(x.height for _, x in row) + gap for row in rows]
    tops = np.cumsum([gap, *heights]).tolist()
    sheet = Image.new("RGB", (gap + width * len(rows[0]), tops[-1]), "white")
    for row, top in zip(rows, tops, strict=False):
        for column, (name, image) in enumerate(row):
            cell = Image.new("RGB", (width - gap, title_height + image.height), "white")
            ImageDraw.Draw(cell).text((0, 2), " ".join(name.split()), "black", font)
            cell.paste(image, (0, title_height))
            sheet.paste(cell, (gap + column * width, top))
    return sheet
