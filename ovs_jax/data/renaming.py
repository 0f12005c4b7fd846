"""Matching a user's class list to a dataset's own classes."""

import re
from collections.abc import Sequence

from ovs_jax.core.errors import UserError, format_count
from ovs_jax.data.vocabulary import (
    Vocabulary,
    is_background,
    is_void,
    normalize_name,
    translate_reserved_names,
)

type Synonyms = tuple[str, ...]


def match_classes(
    dataset_name: str, original: Vocabulary, category_ids: Sequence[int | None], given: Vocabulary
) -> list[Synonyms]:
    """Returns the synonyms from `given` for each of the dataset's `original` classes.

    Classes are matched by id if `given` states ids, by name if it has the dataset's names in
    another order, and otherwise by index. `background` may be at any index, or be omitted. None
    in `category_ids` marks a background that a reader added.
    """
    original_ids = list(category_ids or range(len(original)))
    groups = list(map(translate_reserved_names, given.classes))
    for index, class_id in enumerate(given.ids):
        if is_void(groups[index]) and class_id not in original_ids:
            groups[index] = ()
    ids = [class_id for class_id, group in zip(given.ids, groups, strict=False) if group]
    groups = list(filter(None, groups))
    matched, indices = dict(enumerate(original.classes)), list(range(len(original)))

    original_backgrounds = [i for i, group in enumerate(original.classes) if is_background(group)]
    backgrounds = [i for i, group in enumerate(groups) if is_background(group)]
    if len(original_backgrounds) == len(backgrounds) == 1:
        indices.remove(original_backgrounds[0])
        matched[original_backgrounds[0]] = groups.pop(backgrounds[0])
        del ids[backgrounds[0] : backgrounds[0] + 1]
    elif len(original_backgrounds) == 1 and (len(groups) < len(original) or None in original_ids):
        indices.remove(original_backgrounds[0])
    if len(groups) != len(indices):
        expected, actual = format_count(len(indices), "class"), format_count(len(groups), "name")
        qualifier = ", besides the background" * (len(indices) < len(original))
        raise UserError(f"{dataset_name} has {expected}, but was given {actual}{qualifier}.")

    if ids:
        by_id = dict(zip(ids, groups, strict=True))
        if unlisted := [i for i in indices if original_ids[i] not in by_id]:
            raise UserError(
                f"The class {original.names[unlisted[0]]!r} of {dataset_name} has the id "
                f"{original_ids[unlisted[0]]}, which the list of classes lacks. Use the dataset's "
                "ids, or none."
            )
        groups = [by_id[original_ids[i] or 0] for i in indices]
    classes = [original.classes[i] for i in indices]
    ordered = _reorder_by_name(dataset_name, classes, groups, allows_reordering=not ids)
    matched |= zip(indices, ordered, strict=True)
    return list(matched.values())


def _reorder_by_name(
    dataset_name: str, original: list[Synonyms], given: list[Synonyms], allows_reordering: bool
) -> list[Synonyms]:
    """Keeps the order of `given`, unless that would move one of the dataset's own names."""
    original_keys, given_keys = (list(map(_list_keys, groups)) for groups in (original, given))
    # A main name takes precedence over another class's synonym.
    index_by_key = {key: index for index, keys in enumerate(original_keys) for key in keys}
    index_by_key |= {keys[0]: index for index, keys in enumerate(original_keys)}
    targets = [next((index_by_key[k] for k in x if k in index_by_key), None) for x in given_keys]
    if allows_reordering and set(targets) == set(range(len(original))):
        return [given[targets.index(index)] for index in range(len(original))]
    is_aligned = [
        target == index or any(key in original_keys[index] for key in keys if key[:1] != "~")
        for index, (target, keys) in enumerate(zip(targets, given_keys, strict=True))
    ]
    for index, target in enumerate(targets):
        if target is not None and not (is_aligned[index] or is_aligned[target]):
            raise UserError(
                f"The list of classes has {given[index][0]!r} where {dataset_name} has "
                f"{original[index][0]!r}, but {original[target][0]!r} is another class of that "
                "dataset. Keep the order that `ovs inspect` shows, or include each class's own "
                "name as a synonym."
            )
    return given


def _list_keys(group: Synonyms) -> list[str]:
    """Returns the names, and then, after "~", their forms without punctuation or a plural "s"."""
    names = [normalize_name(name.replace("_", " ")) for name in group]
    # A class list splits a name such as "bottle, glass" into synonyms.
    return names + ["~" + re.sub(r"\W|s$", "", name) for name in ("".join(names), *names)]
