"""The metadata is in pyproject.toml. This puts configs/ into the package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["ovs_jax*"]), "ovs_jax.configs"],
    package_dir={"ovs_jax.configs": "configs"},
)
