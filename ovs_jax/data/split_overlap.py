"""Finding validation images that are also training images."""

import collections
import filecmp
import functools
from collections.abc import Iterable
from pathlib import Path

_PROBE_BYTES = 4096


def find_shared_images(validation: Iterable[Path], training: Iterable[Path]) -> list[Path]:
    """Returns the files of `validation` that are in `training`, or have a copy there.

    Only files of equal size are opened.
    """
    by_size = collections.defaultdict(list)
    for path in filter(Path.is_file, training):
        by_size[path.stat().st_size].append(path)

    @functools.cache
    def group_by_probe(size: int) -> dict[int, list[Path]]:
        groups = collections.defaultdict(list)
        for path in by_size[size]:
            groups[_hash_middle(path, size)].append(path)
        return groups

    def is_shared(path: Path) -> bool:
        if (size := path.stat().st_size) not in by_size:
            return False
        candidates = group_by_probe(size).get(_hash_middle(path, size), ())
        return any(path == other or filecmp.cmp(path, other, False) for other in candidates)

    return list(filter(is_shared, filter(Path.is_file, validation)))


def _hash_middle(path: Path, size: int) -> int:
    with path.open("rb") as file:
        file.seek(size // 2)
        return hash(file.read(_PROBE_BYTES))
