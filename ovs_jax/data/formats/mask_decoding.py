"""Decoding a mask file's values, palette or colours to labels."""

import contextlib
import io
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageChops

from ovs_jax.core.errors import UserError, format_list
from ovs_jax.core.types import Bool, Int, ndarray
from ovs_jax.data.formats.discovery import contains_strings
from ovs_jax.data.formats.tables import Table
from ovs_jax.data.images import UnreadableImageError, open_raster, open_upright
from ovs_jax.data.rasters import Raster
from ovs_jax.data.sample import IGNORE, find_unique_values

GREY, WHITE = 0x010101, 0xFFFFFF
_FAINT_ALPHA_RATIO = 16

type LabelMap = Int[ndarray, "height width"]


def open_mask(source: Path | io.BytesIO) -> Image.Image:
    """Decodes a mask's stored values, upright and at full bit depth."""
    if isinstance(source, Path) and (codec := _detect_lossy_codec(source)):
        raise UserError(f"{source} is {codec}, whose compression changes ids. Save labels as PNG.")
    try:
        converted = open_raster(source, lambda raster: _convert_raster(raster, source))
        image = converted or open_upright(source, allow_frames=False)
    except UnreadableImageError as error:  # A job may skip an image, but never invalid labels.
        raise UserError(str(error)) from error
    # ImageJ and tifffile save binary masks as WhiteIsZero, which Pillow inverts.
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    is_fax = image.info.get("compression") in ("group3", "group4")
    return ImageChops.invert(image) if is_inverted and not is_fax else image


def _detect_lossy_codec(path: Path) -> str | None:
    with contextlib.suppress(OSError), path.open("rb") as file:  # The decoder reports an OSError.
        header = file.read(16)
        if header[8:12] == b"WEBP" and not contains_strings(path, "VP8L"):
            return "a lossy WebP"
        return "a JPEG" if header.startswith(b"\xff\xd8\xff") else None
    return None


def _convert_raster(raster: Raster, source: object) -> Image.Image:
    values = raster.bands
    if values.shape[2] not in (1, 3):
        raise UserError(f"{source} has {values.shape[2]} bands. Save 1 band of ids, or RGB.")
    if not np.all(values == np.round(values)) or np.abs(values).max() >= 2**31:
        raise UserError(f"{source} holds fractions, NaN or nodata. Labels must be integer ids.")
    is_deep = values.min() < 0 or values.max() > 255
    is_colour = bool(np.ptp(values, axis=2).any())
    if is_deep and values.shape[2] == 3 and values.dtype == np.uint16:
        # 8-bit values that were widened, by repeating their byte or by a shift.
        is_deep = bool((values % 257).any() and (not is_colour or (values % 256).any()))
        values = values if is_deep else values >> 8
    if not is_deep:
        image = Image.fromarray((values if values.shape[2] == 3 else values[..., 0]).astype("u1"))
        if raster.alpha is not None:
            image.putalpha(Image.fromarray(raster.alpha))
        return image
    if is_colour:
        raise UserError(f"{source} holds colours of over 8 bits. Save class ids, or 8-bit colours.")
    ids = values[..., 0] if raster.alpha is None else values[..., 0] * (raster.alpha > 127)
    return Image.fromarray(ids.astype(np.int32))


def read_colours(image: Image.Image) -> LabelMap:
    """Returns each pixel's colour as 0xRRGGBB. Transparent pixels are black.

    A pixel is transparent below half of its colour's highest alpha, which removes soft edges and
    keeps semi-transparent layers.
    """
    packed = np.asarray(image.convert("RGBA")).view(">u4")[..., 0]
    if not image.has_transparency_data:
        return (packed >> 8).astype(np.int32)
    values, indices = find_unique_values(packed)  # Sorted by colour, then by alpha.
    colours, alphas = (values >> 8).astype(np.int32), (values & 0xFF).astype(np.int32)
    max_alphas = alphas[np.searchsorted(colours, colours, side="right") - 1]
    is_visible = (2 * alphas > max_alphas) & (_FAINT_ALPHA_RATIO * max_alphas > alphas.max())
    return (colours * is_visible)[indices]


def read_opacity(image: Image.Image) -> Bool[ndarray, "height width"]:
    """Returns whether each pixel's alpha is over half of the highest."""
    alpha = np.asarray(image.convert("RGBA").getchannel("A"))
    return alpha > alpha.max() // 2


def read_values(image: Image.Image) -> LabelMap:
    """Returns each pixel's value, its palette index or, with several channels, its colour."""
    return read_colours(image) if len(image.getbands()) > 1 else np.asarray(image)


def get_palette(image: Image.Image) -> Int[ndarray, " 256"]:
    """Returns the colour of each palette index as 0xRRGGBB. Transparent ones are black."""
    all_indices = image.resize((256, 1))
    all_indices.putdata(range(256))
    return read_colours(all_indices)[0]


def resolve_grey_palette(image: Image.Image, indices: ndarray, table: Table) -> ndarray:
    """Returns the grey levels of the used `indices` if those are the ids, and else `indices`.

    Editors and PNG optimisers store a greyscale mask with a palette, in an arbitrary order.
    """
    palette = get_palette(image)
    levels = palette // GREY
    is_grey = not (palette % GREY).any() and set(levels.tolist()) <= {0, *table.values}
    return levels[indices] if is_grey and len(set(levels[indices])) == len(indices) else indices


def decode_labels(image: Image.Image, table: Table, source: object) -> LabelMap:
    """Reads a mask as ids, or by the colours of `table`."""
    if table.reads_alpha:
        return map_values(read_opacity(image) * np.uint8(255), table, source)
    values, indices = find_unique_values(read_values(image))
    if np.any(values != np.round(values)):
        raise UserError(f"{source} holds fractions. Labels must be integer ids.")
    values = values.astype(np.int64)
    if (colours := _convert_to_colours(image, values, table)) is not None:
        return _look_up_labels(colours, table.colours, table, source, _format_colour)[indices]
    if image.mode == "P":
        values = resolve_grey_palette(image, values, table)
    elif len(image.getbands()) > 1:
        if (coloured := values[values % GREY != 0]).size:
            raise UserError(
                f"{source} holds colours, such as {_format_colour(coloured[0])}, and "
                f'{table.source} gives none. Add a classes.csv with the columns "name,r,g,b", or '
                "save class ids."
            )
        values = values // GREY
    return _look_up_labels(values, table.values, table, source, str)[indices]


def _convert_to_colours(image: Image.Image, values: ndarray, table: Table) -> ndarray | None:
    """Returns the colours of a mask's distinct `values`, or None if they are ids."""
    if not (labels := table.colours):
        return None
    if image.mode == "P":
        colours = get_palette(image)[values]
        pairs = zip(colours.tolist(), values.tolist(), strict=True)
        # Indices are valid unless they contradict the table. Any palette may begin with black.
        conflicts = any(c and c in labels and labels[c] != table.values.get(x) for c, x in pairs)
        return colours if conflicts or set(colours.tolist()) <= set(labels) else None
    if len(image.getbands()) > 1:
        are_ids = np.all(values % GREY == 0) and not set(values.tolist()) <= set(labels)
        return None if are_ids and (table.has_ids or values.max() < WHITE) else values
    greys = values * (WHITE if image.mode == "1" else GREY)
    is_binary = not table.has_ids and {*greys.tolist()} <= {0, WHITE} <= set(labels)
    is_grey = all(colour % GREY == 0 for colour in labels) and {*greys.tolist()} <= set(labels)
    return greys if is_binary or is_grey else None


def map_values(values: LabelMap, table: Table, source: object) -> LabelMap:
    """Like `decode_labels`, for ids that are already decoded."""
    distinct_values, indices = find_unique_values(values)
    return _look_up_labels(distinct_values, table.values, table, source, str)[indices]


def _format_colour(colour: int) -> str:
    return str(tuple(int(colour).to_bytes(3)))


def _look_up_labels(
    values: ndarray,
    labels_by_value: Mapping[int, int],
    table: Table,
    source: object,
    format_value: Callable[[int], str],
) -> Int[ndarray, " values"]:
    labels = [labels_by_value.get(value, table.default_label) for value in values.tolist()]
    unknown = [format_value(x) for x, label in zip(values, labels, strict=True) if label is None]
    if not unknown:
        return np.array(labels, np.int32)
    if format_value is _format_colour:
        colours = format_list(unknown)
        raise UserError(f"{source} holds the colour {colours}, which {table.source} lacks.")
    ignore = next(x for x in (255, 65535, IGNORE) if table.values.get(x, IGNORE) == IGNORE)
    advice = ' List 0 as "background" or, to ignore it, as "void".' * ("0" in unknown)
    raise UserError(
        f"{source} holds the value {format_list(unknown)}, but {table.source} has ids "
        f"{min(table.ids)} to {max(table.ids)}, and {ignore} means ignore.{advice}"
    )
