"""Markdown tables. It imports no JAX, so that the PyTorch benchmarks can use it."""

import math
from collections.abc import Mapping, Sequence


def _format_cell(value: float | str, digits: int) -> str:
    if isinstance(value, str):
        return value
    return "" if math.isnan(value) else f"{value:.{digits}f}"


def format_table(
    title: str, columns: Sequence, rows: Mapping[str, Sequence[float | str]], digits: int = 1
) -> str:
    """Returns a table that is also aligned as plain text. NaN is an empty cell."""
    cells = [[title, *map(str, columns)]]
    cells += [[name, *(_format_cell(x, digits) for x in values)] for name, values in rows.items()]
    cells = [[text.replace("|", r"\|") for text in row] for row in cells]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
