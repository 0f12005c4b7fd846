"""The entry point of the `ovs` command, and its exit statuses."""

import argparse
import io
import sys
import warnings
from collections.abc import Callable, Sequence

from ovs_jax.cli.parser import create_parser
from ovs_jax.core.errors import UserError
from ovs_jax.core.paths import reject_urls

_TEXT_OPTIONS = "classes", "things", "ignore"
"""Options whose free text may resemble a URL. A URL in any other option is rejected."""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = create_parser().parse_args(argv)
    return run_guarded(lambda: _run_command(arguments))


def _run_command(arguments: argparse.Namespace) -> None:
    for name, value in vars(arguments).items():
        if name not in _TEXT_OPTIONS:
            is_positional = name in ("data", "images")
            reject_urls(value, name.upper() if is_positional else f"--{name.replace('_', '-')}")
    arguments.run(arguments)


def run_guarded(job: Callable[[], object]) -> int:
    """Runs `job` and returns the exit status. User and OS errors print without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Some consoles cannot encode class names.
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # A UserError follows.
    try:
        job()
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except SystemExit:  # Includes `processes.Terminated`, whose module imports JAX.
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        raise
    return 0
