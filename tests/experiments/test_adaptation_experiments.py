"""The experiments that train domains, compared with the public API."""

import json

import numpy as np
import pytest
import tiny

import ovs_jax
from ovs_jax import UserError
from ovs_jax.experiments import continual, mada
from ovs_jax.experiments.study.trainer import search_geometric_grid


def test_mada_experiment_matches_public_api(base, fixture_directory, tmp_path):
    overrides = {"domains": ("snow",), "others": ("day",), "shots": (1, 6), "seeds": (0,)}
    overrides |= {"main_shots": 6, "mu1": (20, 2000), "strength": (2, 16)}
    config = tiny.read_config(
        "mada", model="tiny", dtype="float32", data_root=str(fixture_directory), **overrides
    )
    results = mada.run(config, tmp_path)
    assert json.loads((tmp_path / "results.json").read_text()) == results
    for row in results["runs"][1], results["runs"][-1]:
        domain = base.adapt(fixture_directory / "snow" / "train", shots=6, method=row["method"])
        routing = {"snow": 1} if row["always_on"] else None
        model = ovs_jax.Segmenter(base.engine, base.base, [domain], routing)
        for name, miou in row["miou"].items():
            assert miou == pytest.approx(
                model.evaluate(fixture_directory / name / "val")["miou"], abs=0.1
            )
    plots = {"shots", "mu1", "strength", "solve_time", "snow_tsne", "snow_examples"}
    assert {path.stem for path in tmp_path.glob("*.png")} == plots


def test_continual_experiment_matches_public_api(
    base, model_with_domains, fixture_directory, tmp_path, capsys
):
    overrides = {"source": "day", "domains": ("night", "snow"), "unseen": ()}
    config = tiny.read_config(
        "continual",
        model="tiny",
        dtype="float32",
        data_root=str(fixture_directory),
        steps=150,
        **overrides,
    )
    scores = continual.run(config, tmp_path)["scores"]
    assert capsys.readouterr().out == (tmp_path / "results.md").read_text()
    assert json.loads((tmp_path / "results.json").read_text())["scores"] == scores
    for name in tiny.DATASETS:
        for row, model in (("base", base), ("interpolation, default rule", model_with_domains)):
            expected = model.evaluate(fixture_directory / name / "val")["miou"]
            assert scores[row][name]["miou"] == pytest.approx(expected, abs=0.1)
    assert scores["fine-tuned on night"]["day"]["miou"] < scores["base"]["day"]["miou"] - 10

    config.seed = 1
    with pytest.raises(UserError, match="other settings"):
        continual.run(config, tmp_path)


@pytest.mark.parametrize("peak", [1 / 9, 1, 27])
def test_search_geometric_grid_stops_once_peak_is_bracketed(peak):
    scores = search_geometric_grid(lambda x: -abs(np.log(x / peak)), 1, 3, trials=9)
    assert max(scores, key=scores.get) == pytest.approx(peak)
    assert (min(scores) < peak < max(scores), len(scores) <= 5) == (True, True)
