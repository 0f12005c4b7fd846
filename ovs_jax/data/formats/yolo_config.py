"""YOLO's data.yaml: its splits, and their paths as Ultralytics resolves them."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from ovs_jax.core.errors import UserError
from ovs_jax.data.class_lists import read_text
from ovs_jax.data.formats import discovery

_CLASS_KEY = re.compile(r"(^|[{,])\s*[\"']?(names|nc)[\"']?\s*:", re.MULTILINE)
_SPLIT_SOURCE = re.compile(r"\.txt$|\bimages\b", re.IGNORECASE)
_NOT_SPLITS = ("path", "names", "download")


def read_config(path: Path) -> dict[str, Any]:
    """Returns the mapping in a dataset's YAML file, or {} for any other YAML file."""
    import yaml

    has_classes = any(discovery.contains_strings(path, key) for key in ("names", "nc:"))
    if not (has_classes and _CLASS_KEY.search(text := read_text(path))):
        return {}
    try:  # This loader makes only strings, so a class named "no" stays one.
        config, document = yaml.load(text, yaml.BaseLoader), yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML: {' '.join(str(error).split())[:200]}") from error
    if not (isinstance(config, dict) and {"names", "nc"} & config.keys()):
        return {}
    for key, node in document.value if document else ():  # `yaml.load` hides repeated keys.
        if key.value == "names" and len(node.value) > len(config["names"]):
            raise UserError(f"{path} repeats an id in `names`. Give each class its own.")
    return config


def locate_splits(path: Path, config: dict[str, Any]) -> Iterator[tuple[str, Path, list[Path]]]:
    """Yields each split's name, the dataset's root, and the split's directories or list files."""
    resolve = discovery.create_case_resolver()
    for split, value in config.items():
        names = [str(x) for x in (value if isinstance(value, list) else [value]) if x]
        is_custom = split not in _NOT_SPLITS and any(map(_SPLIT_SOURCE.search, names))
        is_split = discovery.get_split_kind(split) or is_custom
        for root in _list_roots(path, config) if is_split else ():
            located = [locate_file([root], name, resolve) for name in names]
            if any(located):
                sources = [x or root / name for x, name in zip(located, names, strict=True)]
                image_directories = [resolve(source / "images") for source in sources]
                yield split, root, [x if x.is_dir() else x.parent for x in image_directories]
                break


def _list_roots(path: Path, config: dict[str, Any]) -> list[Path]:
    """Returns the directories that `path:` may mean, in order of precedence.

    Ultralytics tries the working directory and then its `datasets_dir`. The others are for a
    dataset that was moved, or is opened from elsewhere.
    """
    root = Path(os.path.expanduser(discovery.normalize_path(config.get("path") or ".")))
    if root == Path():
        return [path.parent]
    settings = platformdirs.user_config_path("Ultralytics", False, roaming=True) / "settings.json"
    bases = [Path()]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        bases.append(Path(json.loads(settings.read_bytes())["datasets_dir"]))
    roots = [base / root for base in (*bases, path.parent, path.parent / "datasets")]
    return [Path(os.path.normpath(x)) for x in roots if x.is_dir()] + [path.parent]


def locate_file(roots: Sequence[Path], name: str, resolve: Callable[[Path], Path]) -> Path | None:
    """Finds `name` below one of `roots`, with or without its leading directories, if stale."""
    parts = Path(discovery.normalize_path(name)).parts
    suffixes = [Path(*parts[i:]) for i in range(len(parts)) if parts[i] not in ("..", "/")]
    suffixes = [x for x in suffixes if x == suffixes[0] or len(x.parts) > 1 or x.suffix]
    # Roboflow writes "../train/images" for "train/images", so that form precedes the literal one.
    candidates = (root / x for x in (*suffixes[:1], Path(*parts), *suffixes[1:]) for root in roots)
    existing = filter(os.path.exists, map(resolve, candidates))
    return next((Path(os.path.normpath(x)) for x in existing), None)
