"""Text and HTML tables of scores."""

import html
from typing import Any

from ovs_jax.core.errors import format_count
from ovs_jax.metrics.scorer import METRIC_TITLES


class ScoreTable(dict[str, Any]):
    """The scores of `Segmenter.evaluate`: a dictionary, which a notebook shows as a table."""

    def table(self) -> str:
        """Returns the text that `ovs evaluate` prints."""
        rows = self._build_rows()
        width = max(len(row[0]) for row in rows)
        lines = [name.ljust(width) + "".join(x.rjust(7) for x in cells) for name, *cells in rows]
        return "\n".join(lines + self._build_notes())

    def _repr_html_(self) -> str:
        def format_row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(x)}</{tag}>' for x in cells)}</tr>"

        header, *body, mean = self._build_rows()
        rows = (
            format_row("th", header),
            *(format_row("td", row) for row in body),
            format_row("th", mean),
        )
        notes = (f"<p>{html.escape(note)}</p>" for note in self._build_notes())
        # These CSS classes stop Jupyter from rendering a name with dollar signs as a formula.
        parts = '<div class="tex2jax_ignore mathjax_ignore"><table>', *rows, "</table>", *notes
        return "".join(parts) + "</div>"

    def _build_rows(self) -> list[list[str]]:
        keys = [key for key in METRIC_TITLES if key in self]
        mean_title = f"mean ({format_count(self['images'], 'image')})"
        return [["class", *(METRIC_TITLES[key] for key in keys)]] + [
            [name, *(f"{values[key]:.1f}" if key in values else "-" for key in keys)]
            for name, values in (*self["per_class"].items(), (mean_title, self))
        ]

    def _build_notes(self) -> list[str]:
        return [
            *(
                f"mIoU over {divisor.replace('_', ' ')} classes: {miou:.1f}"
                for divisor, miou in self.get("miou_by_divisor", {}).items()
                if abs(miou - self["miou"]) >= 0.05
            ),
            *(f"AP of {key[3:]} classes: {x:.1f}" for key, x in self.items() if key[:3] == "ap_"),
            *(f"mean weight of {name}: {weight:.2f}" for name, weight in self["weights"].items()),
        ]
