"""Runs the `ovs` command as `python -m ovs_jax.cli`."""

import sys

from ovs_jax.cli import main

if __name__ == "__main__":
    sys.exit(main())
