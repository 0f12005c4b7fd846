"""Class tables: which value or colour of a mask means which class."""

import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ovs_jax.core.errors import UserError
from ovs_jax.data.class_lists import read_class_list, read_text
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.formats.discovery import find_nearby_file, translate_parse_errors
from ovs_jax.data.reader import Reader
from ovs_jax.data.sample import IGNORE
from ovs_jax.data.vocabulary import (
    BACKGROUND,
    Vocabulary,
    is_background,
    is_void,
    normalize_name,
    split_names,
    translate_reserved_names,
)

TABLE_FILE_NAMES = (
    *("classes.txt", "classes.csv", "_classes.csv", "class_dict.csv", "labelmap.txt"),
    *("label_colors.txt", "class_names.txt"),
)
"""The files that may hold a table, in order of precedence."""

_LABELME_LIST = "class_names.txt"  # It has one label per line, so a comma is part of a name.
_SHIPPED_DIRECTORY = Path(__file__).parents[2] / "assets" / "classes"
_NAME_OR_ID = ("class", "label", "category")
_COLUMNS = {
    "name": ("name", "class name", "class names", "label name", "category name", *_NAME_OR_ID),
    "id": (
        *("pixel value", "grey value", "gray value", "value", "id", "class id", "label id"),
        *("category id", "classid", "class index", "index", "idx", "code", "number", *_NAME_OR_ID),
    ),
    "colour": ("colour", "color", "hex", "rgb"),
    **{name[0]: (name[0], name) for name in ("red", "green", "blue")},
    "thing": ("thing",),
}
"""The headings of each column, in order of precedence."""

_MAX_TITLE_LINES = 20
_COLOURED_LINE = re.compile(r"\s*(\d+\s+\d+\s+\d+)\s+(.+)")
_DEFAULT_IGNORED = {255: IGNORE, 65535: IGNORE}
ADDED_BACKGROUND_ID = -(2**31)  # For a background that a reader adds. No annotation uses it.


class Entry(NamedTuple):
    """A row of a table. An entry without `names` means ignored pixels."""

    value: int
    names: tuple[str, ...]
    colour: int | None = None
    thing: bool | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    """The mapping from a dataset's mask values or colours to labels.

    Attributes:
        source: The table's name in messages.
        ids: Each class's value.
        values: The label of each value that a mask may hold.
        colours: The label of each colour, as 0xRRGGBB, if the table gives colours.
        default_label: The label of all other values. None makes them errors.
        has_ids: False for a table of colours whose `ids` are only its row indices.
        declared: The keys of `values` that the table states, without the default ignore values.
        reads_alpha: Whether the masks' alpha band holds the one class. See `resolve_encoding`.
    """

    source: str
    vocabulary: Vocabulary
    ids: tuple[int, ...]
    values: Mapping[int, int]
    colours: Mapping[int, int]
    default_label: int | None = None
    has_ids: bool = True
    declared: frozenset[int] = frozenset()
    reads_alpha: bool = False
    notes: tuple[str, ...] = ()

    @classmethod
    def from_entries(
        cls, source: object, entries: Iterable[Entry], *, is_published: bool = False
    ) -> "Table":
        """Builds a table in which 255 and 65535 mean ignore, unless they are classes.

        Entries whose names differ at most in case are one class. With `is_published`, those with
        identical names stay separate, as in the benchmarks' lists.
        """
        classes: list[Entry] = []
        values: dict[int, int] = {}
        colours: dict[int, int] = {}
        notes = []
        labels_by_key: dict[tuple[str, ...], int] = {}
        for entry in dict.fromkeys(entries):
            label = IGNORE
            if entry.names:
                key = tuple(map(normalize_name, entry.names))
                label = labels_by_key.setdefault(key, len(classes))
                if label == len(classes) or (is_published and classes[label].names == entry.names):
                    label = len(classes)
                    classes.append(entry)
                else:
                    notes.append(
                        f"{entry.names[0]!r} (id {entry.value}) and {classes[label].names[0]!r} "
                        f"(id {classes[label].value}) are read as one class."
                    )
            has_conflict = entry.colour is not None and colours.get(entry.colour, label) != label
            if entry.value in values or has_conflict:
                subject = f"value {entry.value}" if entry.value in values else "same colour"
                raise UserError(f"{source} gives the {subject} to two classes. Give each its own.")
            values[entry.value] = label
            if entry.colour is not None:
                colours[entry.colour] = label
        is_thing = (not is_background(x.names) if x.thing is None else x.thing for x in classes)
        things = list(itertools.compress(itertools.count(), is_thing))
        try:
            build = Vocabulary.from_published if is_published else Vocabulary.of
            vocabulary = build([entry.names for entry in classes], things)
        except UserError as error:
            raise UserError(f"{source}: {error}") from error
        return cls(
            str(source),
            vocabulary,
            tuple(entry.value for entry in classes),
            _DEFAULT_IGNORED | values,
            colours,
            declared=frozenset(values),
            notes=tuple(notes),
        )

    @classmethod
    def load_shipped(cls, name: str) -> "Table":
        """Returns the standard classes of the benchmark `name`."""
        entries = _read_csv(_SHIPPED_DIRECTORY / f"{name}.csv")
        return cls.from_entries(name, entries, is_published=True)

    def reindex_by_position(self) -> "Table":
        """Returns the table for prepared masks, whose values are class indices."""
        indices = {i: i for i in range(len(self.ids))}
        return dataclasses.replace(self, values=_DEFAULT_IGNORED | indices, default_label=None)

    def ignore_values(self, values: Iterable[int]) -> "Table":
        return dataclasses.replace(self, values=dict.fromkeys(values, IGNORE) | dict(self.values))

    def create_dataset(
        self, readers: list[Reader], problems: list[str], notes: list[str], **fields: Any
    ) -> Dataset:
        """Returns a dataset with this table's classes and notes, and further `Dataset` fields."""
        ids = tuple(None if value == ADDED_BACKGROUND_ID else value for value in self.ids)
        fields |= {"notes": (*self.notes, *notes), "problems": tuple(problems)}
        return Dataset("", self.vocabulary, tuple(readers), category_ids=ids, **fields)


def expand_category_name(name: str) -> tuple[str, ...]:
    """Returns `name` and, if it has one of COCO's suffixes such as "-merged", its stem."""
    return tuple(dict.fromkeys([name, re.sub(r"(-other|-merged|-stuff)+$", "", name) or name]))


def create_entries(vocabulary: Vocabulary) -> list[Entry]:
    """Numbers the classes by the ids that their list stated, or else by index."""
    groups = map(translate_reserved_names, vocabulary.classes)
    return list(map(Entry, vocabulary.ids or range(len(vocabulary)), groups))


def read_list_entries(path: Path, literal_names: Container[str] = ()) -> list[Entry]:
    """Reads a class list. A line whose `normalize_name` is in `literal_names` is one name."""
    entries: dict[object, Entry] = {}
    rows = read_class_list(path, lambda line: normalize_name(line) in literal_names)
    for index, row in enumerate(rows):
        is_literal = path.name.lower() == _LABELME_LIST or normalize_name(row.text) in literal_names
        names = (row.text,) if is_literal else split_names(row.text, ",")
        entry = Entry(index if row.id is None else row.id, translate_reserved_names(names))
        # A line that was pasted twice would shift the ids of all later classes.
        if (first := entries.setdefault((row.id, names), entry)) is not entry:
            raise UserError(
                f"{path}: The class {names[0]!r} is given twice, as ids {first.value} and {index}. "
                'Remove one, or give each line its id, as in "1: cat".'
            )
    return list(entries.values())


def find_table(
    directory: Path, given: Vocabulary | None, height: int = 1, *, reserves_zero: bool = False
) -> Table | None:
    """Returns the table in `directory` or `height` levels above, or else one of the `given` names.

    With `reserves_zero`, 0 is the background if the list has neither a background nor ids.
    """
    if path := find_nearby_file(directory, TABLE_FILE_NAMES, height):
        table = _read_table(path, reserves_zero)
        is_plain = path.name.lower() == TABLE_FILE_NAMES[0]
        return _prefer_detailed_table(path, table) if is_plain else table
    if given is None:
        return None
    if given.ids:
        return Table.from_entries("the list of classes", _clear_void_names(create_entries(given)))
    return _number_list("the list of classes", create_entries(given), reserves_zero)


def _prefer_detailed_table(path: Path, plain: Table) -> Table:
    """Returns a table beside the list at `path` if it has the same classes and more detail."""
    if not (other := find_nearby_file(path.parent, TABLE_FILE_NAMES[1:], 0)):
        return plain
    try:
        table = _read_table(other)
    except UserError:  # It is an unrelated file.
        return plain
    a, b = (
        {normalize_name(group[0]) for group in x.vocabulary.classes if not is_void(group)}
        for x in (plain, table)
    )
    if a == b and not table.colours and plain.vocabulary.names != table.vocabulary.names:
        raise UserError(f"{path} and {other} give the classes other ids. Remove the wrong one.")
    return table if a == b and (table.colours or table.ids != plain.ids) else plain


def _read_table(path: Path, reserves_zero: bool = False) -> Table:
    if path.suffix.lower() == ".csv":
        entries = _read_csv(path)
    elif path.name.lower() in ("labelmap.txt", "label_colors.txt"):
        entries = _read_colour_lines(path)
    else:
        entries = read_list_entries(path)
        if all(row.id is None for row in read_class_list(path)):
            return _number_list(path, entries, reserves_zero)
    table = Table.from_entries(path, _clear_void_names(entries))
    has_ids = not all(x.value == i and x.colour is not None for i, x in enumerate(entries))
    return dataclasses.replace(table, has_ids=has_ids)


def _clear_void_names(entries: list[Entry]) -> list[Entry]:
    return [entry._replace(names=()) if is_void(entry.names) else entry for entry in entries]


def _number_list(source: object, entries: list[Entry], reserves_zero: bool) -> Table:
    """Applies Labelme's and VOC's conventions to classes that are numbered by line order."""
    if entries and all(entry.value == index for index, entry in enumerate(entries)):
        if not entries[0].names:  # Labelme lists "__ignore__" first, with the id -1.
            entries = [entry._replace(value=entry.value - 1) for entry in entries]
        if reserves_zero and not any(is_background(entry.names) for entry in entries):
            entries = [x._replace(value=x.value + (x.value >= 0)) for x in entries]
            entries.insert(0, Entry(0, (BACKGROUND,)))
    return Table.from_entries(source, entries)


def read_mapillary(path: Path) -> Table:
    """Reads Mapillary Vistas' `config.json`."""
    with translate_parse_errors(path, "Mapillary Vistas'"):
        labels = json.loads(path.read_bytes())["labels"]
        entries = (
            Entry(i, (x["readable"],) if x["evaluate"] else (), None, x["instances"])
            for i, x in enumerate(labels)
        )
        return Table.from_entries(path, entries, is_published=True)


def _parse_colour(text: str) -> int:
    """Parses "#ff8000", "ff8000" or three numbers to 0xRRGGBB."""
    if re.fullmatch("#?[0-9a-fA-F]{6}", text.strip()):
        return int(text.strip().lstrip("#"), 16)
    channels = [int(x) for x in re.split(r"[\s,;]+", text.strip("()[] "))]
    if len(channels) != 3 or not all(0 <= x <= 255 for x in channels):
        raise ValueError(f"{text!r} is not a colour")
    return int.from_bytes(bytes(channels))


def _find_columns(header: list[str]) -> dict[str, int] | None:
    """Returns the index of each of `_COLUMNS`, or None if `header` lacks a required one."""
    unused = {normalize_name(re.sub("[_#]", " ", cell)): index for index, cell in enumerate(header)}
    columns = {}
    for column, headings in _COLUMNS.items():
        if heading := next((x for x in headings if x in unused), None):
            columns[column] = unused.pop(heading)
    has_values = {"id", "colour"} & {*columns} or {*"rgb"} <= {*columns}
    return columns if "name" in columns and has_values else None


def _read_csv_rows(path: Path) -> tuple[dict[str, int], int, list[list[str]]]:
    """Returns the result of `_find_columns`, the header's length, and the rows below it."""
    lines = [line for line in read_text(path).splitlines(True) if line.strip(",;\t \n")]
    for header_index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        delimiter = max(",;\t", key=line.count)
        rows = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
        with translate_parse_errors(path, "CSV"):
            if columns := _find_columns(header := next(rows)):
                return columns, len(header), [x for x in rows if not re.match(r"#(\s|$)", x[0])]
    raise UserError(
        f'{path} must begin with a header such as "id,name" or "name,r,g,b", '
        f"not {''.join(lines[:1]).strip()[:60]!r}."
    )


def _read_csv(path: Path) -> list[Entry]:
    """Reads a table with a header, a name column, and columns for the id, the colour or both."""
    columns, column_count, rows = _read_csv_rows(path)
    # Under any other heading, distinct integers from 0 or 1 are ids too.
    for index, values in enumerate(zip(*rows, strict=False)):
        ids = {int(x) for x in values if x.strip().isdecimal()}
        if index not in columns.values() and len(ids) == len(rows) > 1 >= min(ids):
            columns.setdefault("id", index)
    entries = []
    for index, row in enumerate(rows):
        with translate_parse_errors(f"{path}, row {','.join(row)[:60]!r},", "its header's"):
            if any(map(str.strip, row[column_count:])):
                raise ValueError("it has too many cells; put synonyms in quotes")
            cells = {key: " ".join(row[i].split()) for key, i in columns.items()}
            cells |= {k: x.removesuffix(".0") for k, x in cells.items() if k != "name"}  # pandas
            if not (names := split_names(cells["name"], ",")):
                raise ValueError("it has no name")
            text = cells.get("colour") or " ".join(cells[x] for x in "rgb" if x in cells)
            value, colour = int(cells.get("id", index)), _parse_colour(text) if text else None
            thing = bool(int(cells["thing"])) if "thing" in cells else None
            entries.append(Entry(value, translate_reserved_names(names), colour, thing))
    return entries


def _read_colour_lines(path: Path) -> list[Entry]:
    """Reads lines of CVAT's "name:r,g,b::" or CamVid's "r g b name"."""
    lines = [x for x in map(str.strip, read_text(path).splitlines()) if x and x[0] != "#"]
    entries = []
    for index, line in enumerate(lines):
        location = f"{path}, line {line[:60]!r},"
        with translate_parse_errors(location, '"name:r,g,b::" or "r g b name"'):
            if ":" not in line and (match := _COLOURED_LINE.fullmatch(line)):
                colour, name = match.groups()
            else:
                name, colour, *_ = line.split(":")
            names = translate_reserved_names((name.strip(),))
            entries.append(Entry(index, names, _parse_colour(colour)))
    return entries
