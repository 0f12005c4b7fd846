"""Mask encodings that only a whole dataset reveals: binary, alpha-only and adaptive palettes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from PIL import Image

from ovs_jax.core.errors import UserError
from ovs_jax.data.formats import mask_decoding
from ovs_jax.data.formats.mask_decoding import GREY, WHITE
from ovs_jax.data.formats.tables import Entry, Table
from ovs_jax.data.sample import IGNORE, find_unique_values
from ovs_jax.data.vocabulary import BACKGROUND, is_background

_PALETTE_SAMPLE_COUNT = 32

type MaskOpeners = Mapping[str, Callable[[], Image.Image]]
"""By each mask's name in messages, the function that decodes it."""


def resolve_encoding(table: Table, masks: MaskOpeners) -> Table:
    """Returns `table`, adapted if the masks are binary. Rejects an ambiguous encoding.

    It stops at the first mask that is not binary, so most datasets cost one decoded mask.
    """
    if not table.colours:
        _check_palettes_agree(table, masks)
    return _resolve_binary(table, masks)


def _open_masks(masks: MaskOpeners) -> Iterator[tuple[str, Image.Image]]:
    for name, open_mask in masks.items():
        with contextlib.suppress(UserError):  # The dataset check reports it.
            yield name, open_mask()


def _check_palettes_agree(table: Table, masks: MaskOpeners) -> None:
    """Rejects palettes that were computed for each file, whose indices are not class ids."""
    first_uses: dict[int, tuple[str, list[int]]] = {}
    for name, image in itertools.islice(_open_masks(masks), _PALETTE_SAMPLE_COUNT):
        if image.mode != "P":
            return
        indices, palette = np.flatnonzero(image.histogram()), mask_decoding.get_palette(image)
        values = mask_decoding.resolve_grey_palette(image, indices, table).tolist()
        colours = palette[indices].tolist()
        if values != indices.tolist() or not (palette % GREY).any():
            continue
        for index, colour in zip(values, colours, strict=True):
            first_name, first_palette = first_uses.setdefault(colour, (name, palette.tolist()))
            # Published palettes repeat a few colours, at the same indices in every file.
            if first_palette[index] != colour:
                raise UserError(
                    f"{first_name} and {name} give the colour {tuple(colour.to_bytes(3))} "
                    "different palette indices, so those are not class ids. Add a classes.csv "
                    'with the columns "name,r,g,b".'
                )


def _resolve_binary(table: Table, masks: MaskOpeners) -> Table:
    """Reads masks of 0 and 255 as two classes, and not as one class and ignore."""
    *leading, last = classes = table.vocabulary.classes
    is_two_class = len(classes) <= 2
    declared = {value: table.values[value] for value in table.declared & {0, 255, 65535}}
    if WHITE in table.colours or IGNORE in declared.values() or (leading and {*declared} != {0}):
        return table
    # The first mask with each foreground value: on a background of 0, and over the whole mask.
    partial: dict[int, str] = {}
    full: dict[int, str] = {}
    alpha_mask, is_bilevel = None, True
    for name, image in _open_masks(masks):
        values = find_unique_values(mask_decoding.read_values(image))[0]
        if image.mode == "P":
            if table.colours and (mask_decoding.get_palette(image)[values] % WHITE).any():
                return table
            values = mask_decoding.resolve_grey_palette(image, values, table)
        elif len(image.getbands()) > 1:
            values = np.where(values % GREY, -1, values // GREY)
        foreground = set(values.tolist()) - {0}
        if len(foreground) > 1 or not foreground <= {255, 65535, *[1] * is_two_class}:
            return table
        if not foreground and image.has_transparency_data and not alpha_mask:
            alpha_mask = None if mask_decoding.read_opacity(image).all() else name
        is_bilevel &= image.mode in ("1", "P")
        for value in foreground if image.mode != "1" else ():  # 1 bit agrees with any white.
            (partial if 0 in values else full).setdefault(int(value), name)
    foregrounds = partial or full  # Beside masks of 0 and 1, a mask of only 255 is all ignored.
    reads_alpha = bool(alpha_mask and not foregrounds)
    if alpha_mask and reads_alpha:
        foregrounds = {255: alpha_mask}
    if len(foregrounds) > 1 and is_two_class:
        if not partial:
            return table
        (a, first), (b, second), *_ = foregrounds.items()
        raise UserError(f"{first} holds 0 and {a}, but {second} holds 0 and {b}. Use one value.")
    foreground_id = max(foregrounds, default=1)
    if foreground_id == 1 and (leading or is_background(last)):
        return table
    observation = f"The labels hold only 0 and {foreground_id}"
    if reads_alpha:
        observation = "Only the masks' alpha varies"
    if not is_two_class:
        if reads_alpha:
            raise UserError(f"{observation}, as in {alpha_mask}, so they have no class ids.")
        note = f"{observation}, which means ignore."
        return dataclasses.replace(table, notes=(*table.notes, note))
    is_ambiguous = is_background(last) or not all(map(is_background, leading))
    if is_ambiguous and not (is_bilevel and leading):
        raise UserError(
            f"{observation}, as {foregrounds[foreground_id]} does, and {foreground_id} means "
            f'ignore. If it is a class, make {table.source} "background" and then that class, or '
            "save the classes as 0 and 1."
        )
    entries = Entry(0, leading[0] if leading else (BACKGROUND,)), Entry(1, last)
    binary = Table.from_entries(table.source, entries)
    note = f"{observation}, so {'opaque' if reads_alpha else foreground_id} is read as {last[0]!r}."
    labels, notes = {**binary.values, foreground_id: 1}, (*table.notes, note)
    return dataclasses.replace(binary, values=labels, reads_alpha=reads_alpha, notes=notes)
