"""Parsing a text file of one class per line, with optional ids, comments and headings."""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ovs_jax.core.errors import UserError

FCCLIP_GAP = "invalid_class_id"  # The name of an id that has no class in FC-CLIP's lists.

_MAX_LINE_LENGTH = 10_000
_PUNCTUATION = str.maketrans("\xa0\u3000\uff1a\uff0c\u3001\u201c\u201d", '  :,,""', "\ufeff\u200b")
"""Maps non-breaking, full-width and typographic forms to ASCII, and deletes invisible ones."""

# A trailing comment of only a number is an id.
_COMMENT = re.compile(r"^(#(?!\d+\s)|//|/\*|<!--|--|==|[;%]\s).*|\s(#|//)\s(?!\d+$).*")
_SECTION_HEADING = re.compile(r"\D.*[:\[{(]|\[[^,\]]*\]|[\W_]*")
_UNDERLINE = re.compile(r"[-=]{3,}")
_BULLET = re.compile(r"^[-*•]\s+")
_COLUMN_HEADING = re.compile(
    r"((class|label|category)[ _]?)?(names?|list|ids?|index)|class|label|category"
    r"|(.*[ _])?(classes|labels|categories)( (of|for|in) .*)?",
    re.IGNORECASE,
)
_COLOUR = re.compile(r"(^|[\s,;(])(\d{1,3}([\s,;]+\d{1,3}){2}|#[0-9a-fA-F]{6})\b")
_MALFORMED_NAME = re.compile(r"^[\[{*]|[;\t|\0]")
# A digit on both sides of a bare colon is a ratio, as in "16:9 screen".
_SEPARATOR = r"\s*(?:[-=]>|[=\t;,\u2192])\s*|\s*:(?!(?<=\d:)\d)\s*|\s+[-\u2013]\s+"
_ID = r"[(\[]?(?i:(?:class|label|id)[ :=]*)?#?[\"']?(?P<id>-?\d{1,9})(?:\.0)?[\"']?"
_ID_PATTERNS = (
    re.compile(
        rf"{_ID}(?:(?P<explicit>[)\]]?(?:{_SEPARATOR})|[.)\]]\s+)| +|(?P<joined>[-._)\]](?!\d)))"
        r"(?P<name>\S.*)"
    ),
    re.compile(rf"(?P<name>.*?\S)(?:(?P<explicit>{_SEPARATOR}|\s(?:#|//)\s)| +){_ID}[)\]]?"),
)


class ClassRow(NamedTuple):
    """One class: the `id` that its line states, if any, and its comma-separated synonyms."""

    id: int | None
    text: str


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_class_list(
    path: Path, is_literal: Callable[[str], bool] = lambda line: False
) -> list[ClassRow]:
    """Returns the classes of `path`: sorted by id if it states ids, otherwise in line order.

    `is_literal` accepts lines that are known to be class names, even if they resemble a heading or
    an id, such as the labels that a dataset's annotations use.
    """
    lines = _read_content_lines(path)
    if len(lines) > 1 and _is_table_header(next(iter(lines.values()))):
        del lines[min(lines)]
    rows = {number: ClassRow(None, line) for number, line in lines.items()}
    if not any(is_literal(line) and re.search(r"\d", line) for line in lines.values()):
        rows = _parse_ids(path, lines) or rows
    number_count = sum(map(str.isdigit, lines.values()))
    for index, (number, (class_id, text)) in enumerate(rows.items()):
        location = f"{path}, line {number},"
        has_second_id = class_id is not None and re.match(r"\d+\s*,", text)
        if (_MALFORMED_NAME.search(text) or has_second_id) and not is_literal(text):
            raise UserError(
                f"{location} is {lines[number][:60]!r}. Write one class per line, with at most "
                "one id, and only commas between its synonyms."
            )
        is_count = text.isdigit() and number_count == 1 < len(lines)
        is_heading = is_count or _COLUMN_HEADING.fullmatch(_unquote(text))
        if index == 0 and class_id is None and is_heading and not is_literal(text):
            raise UserError(
                f"{location} is {text!r}, which could be a heading or a class. Start a "
                'heading with "#". If it is a class, give each class its id, as in "0: label".'
            )
    classes = [row._replace(text=text) for row in rows.values() if (text := _unquote(row.text))]
    return classes if all(row.id is None for row in classes) else _sort_by_id(path, classes)


def _read_content_lines(path: Path) -> dict[int, str]:
    """Returns the lines by line number, without comments, section headings and empty cells."""
    text = read_text(path).translate(_PUNCTUATION)
    lines = [line.strip().rstrip(",;\t ") for line in text.splitlines()]
    content: dict[int, str] = {}
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""], strict=False), 1):
        if len(line) > _MAX_LINE_LENGTH:
            raise UserError(f"{path}, line {number}, has over {_MAX_LINE_LENGTH:,} characters.")
        if _COMMENT.match(line.lstrip('"')):  # A spreadsheet quotes a comment that has a comma.
            continue
        line = _BULLET.sub("", _COMMENT.sub("", line)).strip()
        is_title = not content and _UNDERLINE.fullmatch(following) and line.lower() != "background"
        if _SECTION_HEADING.fullmatch(line) or is_title:
            continue
        if _COLOUR.search(line):
            raise UserError(
                f"{path}, line {number}, is {line[:60]!r}, which has a colour. Save a table of "
                'colours as classes.csv, with the header "name,r,g,b".'
            )
        content[number] = line
    return content


def _is_table_header(line: str) -> bool:
    cells = re.findall(r"(?:(?:class|label|category|pixel)[ _]?)?\w+", line.lower())
    is_id = [bool(re.search(r"(^|class|label|pixel|[ _])(id|index|value)$", x)) for x in cells]
    return sorted(is_id) == [False, True] and bool(_COLUMN_HEADING.fullmatch(cells[is_id[0]]))


def _parse_ids(path: Path, lines: dict[int, str]) -> dict[int, ClassRow] | None:
    """Splits an id from the start or the end of every line. Returns None if there are no ids."""
    for pattern in _ID_PATTERNS:
        matches = {n: match for n, line in lines.items() if (match := pattern.fullmatch(line))}
        if not _are_ids(list(matches.values()), len(lines)):
            continue
        if missing := [number for number in lines if number not in matches]:
            raise UserError(
                f"{path}, line {missing[0]}, is {lines[missing[0]][:60]!r}, which has no id, but "
                f'line {min(matches)} has one. Give an id to every class, as in "1: cat", or to '
                'none. Start a heading with "#".'
            )
        return {n: ClassRow(int(match["id"]), match["name"]) for n, match in matches.items()}
    return None


def _are_ids(matches: list[re.Match[str]], line_count: int) -> bool:
    """Distinguishes ids from numbers in names, such as "zone 1" and "zone 2", or "seven,7"."""
    separators = [match["explicit"].strip(" ") for match in matches if match["explicit"]]
    if separators and (len(separators) == line_count or set(separators) != {","}):
        return True
    # "1_cat" is also a common name, so that form must be on every line.
    is_joined = any(match.groupdict().get("joined") for match in matches)
    if len(matches) < max(2, line_count - (not is_joined)):
        return False
    ids, names = {int(match["id"]) for match in matches}, {match["name"] for match in matches}
    are_distinct = len(names) == len({match[0] for match in matches})
    are_merged = min(ids) == 0 and len(ids) == line_count < 2 * len(names)
    return len(ids) > 1 and min(ids) <= 1 and (are_distinct or are_merged)


def _unquote(text: str) -> str:
    """Removes the quotes of a spreadsheet's cells, or of a Python string."""
    if len(text) > 2 and text[0] == text[-1] == "'":
        text = text[1:-1]
    if '"' in text:
        text = ",".join(next(csv.reader([text], skipinitialspace=True)))
    return text.strip(", ")


def _sort_by_id(path: Path, rows: list[ClassRow]) -> list[ClassRow]:
    by_id: dict[int, ClassRow] = {}
    for row in rows:
        if (first := by_id.setdefault(row.id or 0, row)) != row:
            raise UserError(f"{path} gives the id {row.id} to {first.text!r} and to {row.text!r}.")
    return [by_id[class_id] for class_id in sorted(by_id)]
