"""Progress bars, and logging that does not overwrite them."""

import logging
import sys
import warnings
from collections.abc import Iterable

from tqdm import TqdmWarning

with warnings.catch_warnings(action="ignore", category=TqdmWarning):  # Jupyter without widgets.
    from tqdm.auto import tqdm


def track_progress[T](items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """Shows a bar in a terminal or a notebook, after a delay of one second."""
    return tqdm(items, title, total, leave=False, disable=None, delay=1, smoothing=0.05)


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


def log_above_bars() -> None:
    """Prints this package's log to the current `sys.stderr`, above any progress bars."""
    logger = logging.getLogger("ovs_jax")
    logger.addHandler(_TqdmHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
