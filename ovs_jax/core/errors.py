"""The exception for invalid user input, and helpers for its messages."""

import difflib
import numbers
from collections.abc import Iterable


class UserError(ValueError):
    """Invalid input. The message names the file or value, and how to correct it."""


def create_unknown_name_error(kind: str, value: object, choices: Iterable[str]) -> UserError:
    """Returns the error for a `value` that is not in `choices`. It suggests the closest match."""
    choices = list(choices)
    matches = difflib.get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else ""
    listing = ", ".join(choices[:12]) + (", ..." if len(choices) > 12 else "")
    return UserError(f"Unknown {kind} {value!r}.{hint} Choose from: {listing or '(none)'}.")


def format_list(items: Iterable[object], limit: int = 3) -> str:
    """Joins the first `limit` items and counts the others, as in "a, b, c and 2 more"."""
    names = list(map(str, items))
    return ", ".join(names[:limit]) + f" and {len(names) - limit} more" * (len(names) > limit)


def format_count(count: int, noun: str) -> str:
    """Returns a phrase such as "1 image" or "2 classes"."""
    return f"{count} {noun}" + ("es" if noun.endswith("s") else "s") * (count != 1)


def summarize_error(error: Exception) -> str:
    """Returns the type of `error` and at most 120 characters of its message's first line."""
    return f"{type(error).__name__}: {str(error)[:120]}".splitlines()[0]


def check_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raises a `UserError` unless `value` is an integer in [`minimum`, `maximum`]."""
    if not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        raise UserError(f"{name} is {value!r}; it must be an integer from {minimum} to {maximum}.")
