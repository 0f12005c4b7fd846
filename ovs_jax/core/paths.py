"""Validation of the paths that a user passes."""

import os
import re
from pathlib import Path

from ovs_jax.core.errors import UserError

# A scheme has two or more characters, unlike a Windows drive. `Path` collapses "//" to "/".
_URL = re.compile(r"(?!(?:tfds|fcclip):)([a-z][a-z0-9+.-]+):[/\\]{1,2}(.*)", re.I | re.S)


def reject_urls(value: object, name: str) -> None:
    """Raises a `UserError` if `value` is a URL, or a list, tuple or dict that contains one.

    `name` is the option or parameter, for the message. Values other than paths are accepted.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            reject_urls(item, f"{name}.{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            reject_urls(item, name)
    elif isinstance(value, str | os.PathLike) and (url := _URL.match(os.fsdecode(value))):
        raise UserError(
            f"{name} is the URL {url[1]}://{url[2]}, but only local paths are supported. Download "
            "the files, or mount the bucket (for example with gcsfuse) and pass a path in it."
        )


def to_local_path(value: str | os.PathLike[str], name: str) -> Path:
    """Returns `Path(value)`, or raises a `UserError` if the parameter `name` is a URL."""
    reject_urls(value, name)
    return Path(value)


def check_writable_directory(directory: Path) -> Path:
    """Returns `directory` resolved. Raises a `UserError` unless it is writable or creatable."""
    existing = next(x for x in (directory, *directory.absolute().parents) if os.path.lexists(x))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write in {directory}: {existing} is not a writable directory.")
    return directory.resolve()  # "absent/.." is an existing directory once its parents are created.
