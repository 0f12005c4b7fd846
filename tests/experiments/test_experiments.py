"""The experiments' handling of their configs."""

import shutil

import pytest
import tiny

from ovs_jax import Domain, UserError
from ovs_jax.experiments import continual
from ovs_jax.experiments.rows import BASE, DEFAULT, PAPER
from ovs_jax.experiments.study import run as study


def test_study_rejects_unknown_table_before_locking_workdir(tmp_path):
    config = tiny.read_config("study", tables=("swep",))
    with pytest.raises(UserError, match=r"config\.tables: 'swep'\. Did you mean 'sweep'"):
        study.run(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_continual_rejects_dataset_with_one_split(fixture_directory, tmp_path):
    options = {"model": "tiny", "dtype": "float32", "data_root": str(fixture_directory)}
    config = tiny.read_config(
        "continual", source="day", domains=("night/val",), unseen=(), **options
    )
    with pytest.raises(UserError, match="only one split"):
        continual.run(config, tmp_path / "run")


def test_continual_keeps_domain_names_with_slashes(
    fixture_directory, domains, tmp_path, monkeypatch
):
    monkeypatch.setattr(continual, "finetune", lambda *_, **__: Domain.load(domains[0]))
    shutil.copytree(fixture_directory / "night", tmp_path / "a" / "b")
    options = {"model": "tiny", "dtype": "float32", "data_root": str(tmp_path), "images": 1}
    config = tiny.read_config("continual", source="a/b", domains=("a/b",), unseen=(), **options)
    for _ in range(2):  # The second run loads the domain from the workdir.
        scores = continual.run(config, tmp_path / "run")["scores"]
        assert scores["fine-tuned on a/b"]["a/b"]["weights"] == {"a/b": 1}
        assert scores[BASE]["a/b"]["weights"] == {"a/b": 0}
        assert list(scores) == [BASE, "fine-tuned on a/b", PAPER, DEFAULT]
