"""Runs the `ovs` command on the tiny preset."""

from ovs_jax.cli import main

TINY = ["--model", "tiny", "--dtype", "float32"]


def ovs(*arguments):
    return main([*map(str, arguments), *TINY])
