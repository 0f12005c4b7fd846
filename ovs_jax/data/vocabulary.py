"""The vocabulary: an ordered list of classes, each with its synonyms."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.data.class_lists import FCCLIP_GAP, read_class_list

BACKGROUND = "background"
"""The name that means "none of the other classes"."""

MAX_CLASSES = 10_000
_VOID_NAMES = ("void", "unlabeled", "unlabelled", "ignore", FCCLIP_GAP)

type Classes = str | Iterable[str | Sequence[str]]
"""A name, or several classes, each a name or a tuple of synonyms."""


def normalize_name(name: str) -> str:
    """Returns the form in which spellings that differ in case, spacing or encoding are equal."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_background(synonyms: Iterable[str]) -> bool:
    return BACKGROUND in map(normalize_name, synonyms)


def is_void(names: Sequence[str]) -> bool:
    """Returns whether `names` means ignored pixels in a table that states ids or colours."""
    return bool(names) and normalize_name(names[0]) in _VOID_NAMES


def translate_reserved_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """Maps label tools' "_background_" to `BACKGROUND`, and "__ignore__" to no names."""
    if names and names[0].startswith("_") and names[0].endswith("_"):
        return {"background": (BACKGROUND,), "ignore": ()}.get(names[0].strip("_").lower(), names)
    return names


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """An ordered list of classes.

    Attributes:
        classes: Each class's synonyms, the main name first.
        things: Indices of the countable classes. The others are stuff, such as sky.
        ids: Each class's id, if it was read from a list that states ids.
    """

    classes: tuple[tuple[str, ...], ...]
    things: frozenset[int]
    ids: tuple[int, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, classes: "Classes | Vocabulary", things: Iterable[int] | None = None) -> Self:
        """Validates a user's classes. By default all except `background` are `things`."""
        if isinstance(classes, Vocabulary):
            checked = cls.of(classes.classes, classes.things if things is None else things)
            return dataclasses.replace(checked, ids=classes.ids)
        if isinstance(classes, set | frozenset) or not isinstance(classes, Iterable):
            raise UserError(f"Classes must be a list such as ['cat', 'dog'], not {classes!r}.")
        groups = tuple(map(_validate_synonyms, [classes] if isinstance(classes, str) else classes))
        if not 0 < len(groups) <= MAX_CLASSES:
            raise UserError(f"Give 1 to {MAX_CLASSES} classes, not {len(groups)}.")
        index_by_name: dict[str, int] = {}
        for index, group in enumerate(groups):
            if (first := index_by_name.setdefault(normalize_name(group[0]), index)) != index:
                raise UserError(
                    f"The class {group[0]!r} is given twice, as ids {first} and {index}. "
                    "Give each class its own name."
                )
        if things is None:
            things = (i for i, group in enumerate(groups) if not is_background(group))
        things = list(things) if isinstance(things, Iterable) else [things]
        for thing in things:
            if isinstance(thing, bool) or thing not in range(len(groups)):
                raise UserError(
                    f"things holds {thing!r}; it takes class indices from 0 to {len(groups) - 1}."
                )
        return cls(groups, frozenset(map(int, things)))

    @classmethod
    def from_published(
        cls, groups: Sequence[Sequence[str]], things: Iterable[int] | None = None
    ) -> Self:
        """Like `of`, for a published list in which classes may share a main name.

        A later class then takes a synonym that no other class has, or else "NAME (2)".
        """
        used_names, seen, renamed = {normalize_name(group[0]) for group in groups}, set(), []
        for group in groups[: MAX_CLASSES + 1]:
            if normalize_name(name := group[0]) in seen:
                options = itertools.chain(group, (f"{group[0]} ({n})" for n in itertools.count(2)))
                name = next(x for x in options if normalize_name(x) not in used_names)
                used_names.add(normalize_name(name))
            seen.add(normalize_name(name))
            renamed.append(group if name == group[0] else (name, *(x for x in group if x != name)))
        return cls.of(renamed, things)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads the command line's form, "cat,sofa|couch"."""
        return cls.of([split_names(part, "|") for part in split_names(text, ",")])

    @classmethod
    def read(cls, path: Path, *, allow_one_line: bool = True) -> Self:
        """Reads a class list. See `read_class_list`.

        Without `allow_one_line`, a single line with commas is rejected as ambiguous.
        """
        rows = read_class_list(path)
        named = [row for row in rows if row.text != FCCLIP_GAP]
        groups = [split_names(row.text, ",") for row in named]
        if not allow_one_line and len(groups) == 1 and len(groups[0]) > 1:
            raise UserError(
                f"{path} is one line with commas, which could be several classes or one class's "
                "synonyms. Put each class on its own line, or use --classes."
            )
        ids = tuple(row.id for row in named if row.id is not None)
        try:
            vocabulary = cls.from_published(groups) if ids else cls.of(groups)
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
        # FC-CLIP's own code uses only the line order of its lists.
        is_fcclip_list = len(named) < len(rows) or path.stem.endswith("_with_prompt_eng")
        return vocabulary if is_fcclip_list else dataclasses.replace(vocabulary, ids=ids)

    def check_ids_are_indices(self, source: object) -> None:
        """Rejects stated ids that differ from the labels that predictions would have."""
        if mismatches := [i for i, class_id in enumerate(self.ids) if class_id != i]:
            index = mismatches[0]
            raise UserError(
                f"{source} gives {self.names[index]!r} the id {self.ids[index]}, but results would "
                f'label it {index}. Number the classes from 0 without gaps ("0: background" can '
                "come first), or remove the ids."
            )

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def names(self) -> tuple[str, ...]:
        """Each class's main name."""
        return tuple(group[0] for group in self.classes)

    def get_unique_synonyms(self) -> list[tuple[str, ...]]:
        """Returns the classes with each shared name in only one, so no tie depends on their order.

        The name stays in the class whose main name it is, or else in the alphabetically first.
        """
        by_name = {normalize_name(n): x for x in sorted(self.classes, reverse=True) for n in x}
        by_name |= {normalize_name(x[0]): x for x in self.classes}
        return [tuple(n for n in x if by_name[normalize_name(n)] == x) for x in self.classes]

    def index(self, name: str) -> int:
        """Returns the index of the class with the main name, or else the synonym, `name`."""
        for groups in ([group[:1] for group in self.classes], self.classes):
            for index, group in enumerate(groups):
                if normalize_name(name) in map(normalize_name, group):
                    return index
        raise create_unknown_name_error("class", name, self.names)


def split_names(text: str, separator: str) -> tuple[str, ...]:
    return tuple(part for part in map(str.strip, text.split(separator)) if part)


def _validate_synonyms(entry: str | Sequence[str]) -> tuple[str, ...]:
    group = (entry,) if isinstance(entry, str) or not isinstance(entry, Iterable) else tuple(entry)
    if not group or not all(isinstance(name, str) and name.strip() for name in group):
        raise UserError(f"A class must be a name or a tuple of names, not {entry!r}.")
    return tuple(name.strip() for name in group)
