"""Files that release 0.5.1 (commit 4babdcf) wrote for the tiny preset, and its results on them."""

import json
import shutil

import numpy as np
import pytest
import tiny
from conftest import ROOT

import ovs_jax
from ovs_jax.data.reader import Reader
from ovs_jax.models.presets import PRESETS

FIXTURE = ROOT / "tests" / "fixtures" / "release_0_5_1"
EXPECTED = json.loads((FIXTURE / "expected.json").read_bytes())
DOMAINS = [FIXTURE / "domains" / name for name in ("tuned", "adapted")]
TRAIN_SPLIT = FIXTURE / "night" / "train"


@pytest.fixture(scope="module")
def load():
    def load_model(**options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(PRESETS, "tiny_v1", None)
            tiny.register_preset(FIXTURE)
            return ovs_jax.load("tiny", dtype="float32", **options)

    return load_model


@pytest.fixture(scope="module")
def model(load):
    return load(domains=DOMAINS)


def copy_workdir(name, tmp_path):
    return shutil.copytree(FIXTURE / "workdirs" / name, tmp_path / name)


@pytest.mark.parametrize("name", ["base", "domains", "paper"])
def test_checkpoint_domains_and_source_give_the_same_labels(load, model, name):
    source = FIXTURE / "source" / "densities.safetensors"
    if name != "domains":
        options = {"domains": DOMAINS[0], "routing": "paper", "source": source}
        model = load(**options) if name == "paper" else load()
    images = TRAIN_SPLIT / "images" / "00.png", FIXTURE / "day" / "val" / "images" / "00.png"
    results = list(model.segment_many(images, [*tiny.DATASETS["night"], "wall"], exhaustive=True))
    expected = np.load(FIXTURE / "expected.npz")
    weights = [list(result.weights.values()) for result in results]
    np.testing.assert_allclose(weights, expected[f"{name}_weights"], atol=1e-3)
    assert np.mean([result.labels for result in results] != expected[f"{name}_labels"]) < 2e-4


def test_interrupted_evaluation_resumes(model, tmp_path, monkeypatch):
    names, read_annotation = [], Reader.read_annotation
    monkeypatch.setattr(
        Reader, "read_annotation", lambda x, *y: names.append(x.name) or read_annotation(x, *y)
    )
    scores = model.evaluate(TRAIN_SPLIT, workdir=copy_workdir("evaluate", tmp_path))
    assert 0 < len(names) < scores["images"] == 10
    assert scores["miou"] == pytest.approx(EXPECTED["evaluate"]["miou"], abs=0.02)


def test_finished_evaluation_keeps_every_metric(model, tmp_path):
    scores = model.evaluate(
        FIXTURE / "day" / "val",
        tasks=["semantic", "panoptic", "instance"],
        workdir=copy_workdir("evaluate_all_tasks", tmp_path),
    )
    assert scores == EXPECTED["evaluate_all_tasks"]


def test_interrupted_finetuning_resumes(model, tmp_path, caplog):
    caplog.set_level("INFO", "ovs_jax")
    domain = model.finetune(TRAIN_SPLIT, steps=40, workdir=copy_workdir("finetune", tmp_path))
    assert "Resuming from step 28" in caplog.text
    assert domain.report["best_step"] == EXPECTED["finetune"]["best_step"]
    assert domain.report["miou_after"] == pytest.approx(EXPECTED["finetune"]["miou_after"], abs=1)
    expected = ovs_jax.Domain.load(DOMAINS[0]).delta["masks"]["trunk"]["out_0"]["weight"]
    difference = domain.delta["masks"]["trunk"]["out_0"]["weight"] - expected
    assert np.linalg.norm(difference) < 0.1 * np.linalg.norm(expected)
