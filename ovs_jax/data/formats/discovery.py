"""Split names, path resolution and error handling that the formats share."""

import collections
import contextlib
import csv
import functools
import mmap
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ovs_jax.core.errors import UserError
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.listing import find_images
from ovs_jax.data.vocabulary import Vocabulary

UNNAMED_RANK = 50
"""The rank of a candidate without class names. A parent directory may have a better one."""

EXPLICIT_ONLY_RANK = 100
"""The rank of a candidate that no file or name identifies. Only `--format` selects it."""

_PARSE_ERRORS = LookupError, ValueError, TypeError, AttributeError, SyntaxError, OverflowError
_SPLIT = re.compile(r"(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)\d*", re.IGNORECASE)


class DatasetCandidate(NamedTuple):
    """One split, in one format.

    Attributes:
        format: One of `FORMATS`.
        split: The split's name, or "".
        path: The annotation file or label directory.
        open: Reads the index, given the user's classes, if any.
        rank: Of several candidates for a split, the lowest is opened.
        image_directory: The directory of the images, if it is known before `open`.
        subdirectory: The directory to which the user has restricted the images.
    """

    format: str
    split: str
    path: Path
    open: Callable[[Vocabulary | None], Dataset]
    rank: int = 0
    image_directory: Path | None = None
    subdirectory: Path | None = None

    @property
    def is_detected(self) -> bool:
        return self.rank < EXPLICIT_ONLY_RANK

    def may_have_images_in(self, directory: Path, kinds: Collection[str | None]) -> bool:
        """`kinds` are the split kinds that occur in the path of `directory`."""
        if images := self.image_directory:
            return directory.is_relative_to(images) or images.is_relative_to(directory)
        return get_split_kind(self.split) in kinds or (not kinds and directory.name == "images")


def get_split_kind(name: str) -> str | None:
    """Returns "train", "val" or "test" for a name such as "valid" or "train2017", else None."""
    match = _SPLIT.fullmatch(name)
    return next(filter(None, match.groups())).lower() if match else None


def get_split_name(directory: Path) -> str:
    """Returns the name of `directory` if it is a split name, else ""."""
    name = os.path.basename(os.path.abspath(directory))
    return name if get_split_kind(name) else ""


def create_case_resolver() -> Callable[[Path], Path]:
    """Returns a function from a path to its spelling on disk, which lists each directory once.

    Files from Windows and macOS often differ in case from the names that refer to them. A path
    that does not exist in any case is returned as it is.
    """

    @functools.cache
    def list_names(directory: Path) -> dict[str, str]:
        try:
            return {normalize_path(x).casefold(): x for x in sorted(os.listdir(directory))}
        except (OSError, ValueError):
            return {}

    def resolve(path: Path) -> Path:
        if os.path.exists(path) or path.parent == path:
            return path
        parent = resolve(path.parent)
        return parent / list_names(parent).get(normalize_path(path.name).casefold(), path.name)

    return resolve


def resolve_case(path: Path) -> Path:
    """Applies `create_case_resolver` to one path."""
    return create_case_resolver()(path)


def find_nearby_file(directory: Path, names: Sequence[str], height: int = 1) -> Path | None:
    """Returns the first of `names` that exists in `directory`, or up to `height` levels above."""
    directories = directory, *Path(os.path.abspath(directory)).parents[:height]
    paths = map(create_case_resolver(), (x / name for x in directories for name in names))
    return next(filter(Path.is_file, paths), None)


def contains_strings(path: Path, *strings: str) -> bool:
    """Returns whether a file contains all `strings`, without parsing a possibly large file."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.find(string.encode()) >= 0 for string in strings)


@contextlib.contextmanager
def translate_parse_errors(source: object, format: str) -> Iterator[None]:
    """Converts the exceptions of parsing a malformed file to a `UserError` that names `source`."""
    try:
        yield
    except UserError:
        raise
    except (*_PARSE_ERRORS, csv.Error) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise UserError(f"{source} is not in {format} format: {reason}.") from error


def normalize_path(path: object) -> str:
    """Returns the form in which paths from different operating systems compare equal."""
    return unicodedata.normalize("NFC", PurePosixPath(str(path).replace("\\", "/")).as_posix())


def split_words(path: object) -> list[str]:
    return re.findall(r"[^\W_]+", str(path).casefold())


def resolve_image_names(
    directory: Path, names: Sequence[str], is_allowed: Callable[[Path], bool] = lambda _: True
) -> list[Path | None]:
    """Returns the file of each of `names`, in `directory` or its `is_allowed` subdirectories.

    Tools often store another machine's paths. A name that does not match exactly is matched by its
    longest unambiguous suffix, in any letter case, or else gives None.
    """
    paths_by_key = {normalize_path(x.relative_to(directory)): x for x in find_images(directory)}
    keys, is_allowed = list(map(normalize_path, names)), functools.cache(is_allowed)
    matches = list(map(paths_by_key.get, keys))
    if all(matches):
        return matches
    # Where other paths match, a file in another subdirectory is another image.
    matches_whole_paths = any(matches)

    def list_suffixes(key: str) -> list[str]:
        parts = key.casefold().split("/")
        return ["/".join(parts[i:]) for i in range(len(parts))]

    candidates = collections.defaultdict(list)
    unmatched = (key for key, path in zip(keys, matches, strict=True) if not path)
    request_counts = collections.Counter(x for key in unmatched for x in list_suffixes(key))
    claimed = set(matches)
    for key, path in paths_by_key.items():
        if path not in claimed and is_allowed(path.parent):
            for suffix in list_suffixes(key)[: 1 if matches_whole_paths else None]:
                candidates[suffix].append(path)
                candidates[os.path.splitext(suffix)[0]].append(path)  # For names with no extension.
    for i, key in enumerate(keys):
        suffixes = (x for x in list_suffixes(key) if len(candidates[x]) == request_counts[x] == 1)
        matches[i] = matches[i] or next((candidates[suffix][0] for suffix in suffixes), None)
    return matches
