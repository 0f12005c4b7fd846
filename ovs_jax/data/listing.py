"""Listing a directory, without hidden files and this package's own outputs."""

import os
from collections.abc import Collection
from pathlib import Path

from ovs_jax.core.ownership import is_output_directory, remove_outputs
from ovs_jax.core.paths import reject_urls

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".heic", ".heif"),
}


def is_hidden(name: str) -> bool:
    """Returns whether `name` is a dotfile, or a directory that an archiver or a NAS adds."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_images(folder: str | os.PathLike[str]) -> list[Path]:
    """Lists the image files in the directory `folder`, recursively, sorted by path.

    Hidden files and this package's own outputs, such as overlays, are excluded.
    """
    reject_urls(folder, "folder")
    return find_files(folder, IMAGE_SUFFIXES)


def find_files(directory: str | os.PathLike[str], suffixes: Collection[str]) -> list[Path]:
    """Lists the files with one of the lowercase `suffixes`, recursively, sorted by path."""
    paths, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        visited.add(os.path.realpath(parent))
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if _is_input_directory(parent, name)
            and os.path.realpath(Path(parent, name)) not in visited
        ]
        matches = [x for x in names if x[x.rfind(".") :].lower() in suffixes and not is_hidden(x)]
        paths += [Path(parent, name) for name in remove_outputs(parent, matches, names)]
    return sorted(paths)


def list_subdirectories(directory: Path) -> list[Path]:
    names = (entry.name for entry in _scan_directory(directory) if entry.is_dir())
    return sorted(directory / name for name in names if _is_input_directory(directory, name))


def list_files(directory: Path, *suffixes: str) -> list[Path]:
    """Lists the files whose lowercase name ends in one of `suffixes`, without recursion."""
    entries = _scan_directory(directory)
    matches = [x.name for x in entries if x.name.lower().endswith(suffixes) and x.is_file()]
    names = remove_outputs(directory, matches, (entry.name for entry in entries))
    return sorted(directory / name for name in names)


def _is_input_directory(parent: str | os.PathLike[str], name: str) -> bool:
    return not is_hidden(name) and not is_output_directory(parent, name)


def _scan_directory(directory: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(directory) as entries:
            return [entry for entry in entries if not is_hidden(entry.name)]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
