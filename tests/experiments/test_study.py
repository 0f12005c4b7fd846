"""The study and the papers' configs, on the tiny preset."""

import json
import runpy
import tomllib
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import small
import tiny
from conftest import ROOT
from drawn import put

import ovs_jax
from ovs_jax.data.fcclip_vocabularies import CHECKSUMS
from ovs_jax.data.formats import FORMATS
from ovs_jax.experiments import mada, rows
from ovs_jax.experiments.published import format_published_comparison
from ovs_jax.experiments.study import run as study
from ovs_jax.experiments.study import trainer
from ovs_jax.experiments.study.table_builder import TableBuilder

VARIANTS = ["fcclip", "cityscapes", "ade20k", "xdecoder", "ade20k_source"]


def use_tiny_model(config, fixture_directory):
    config.update(model="tiny", dtype="float32", data_root=str(fixture_directory), seen_classes="")
    return config


@pytest.mark.slow
def test_study_matches_public_api_and_resumes(base, fixture_directory, tmp_path, monkeypatch):
    config = use_tiny_model(tiny.read_config("study"), fixture_directory)
    config.update(source="day", domains=("night", "snow"), unseen=("day",), further=())
    config.update(seeds=(0,), steps=60, trials=1, fisher_samples=8)
    results = study.run(config, tmp_path)
    miou = {
        x["row"]: {name: scores["miou"] for name, scores in x["scores"].items()}
        for x in results["runs"]
    }
    directories = [tmp_path / "domains" / f"plain_{name}_0_1" for name in config.domains]
    model_with_domains = ovs_jax.load(domains=directories, dtype="float32")
    for name in tiny.DATASETS:
        for row, model in ((rows.BASE, base), (rows.DEFAULT, model_with_domains)):
            expected = model.evaluate(fixture_directory / name / "val")["miou"]
            assert miou[row][name] == pytest.approx(expected, abs=0.1)
    sequential = miou["fine-tuned on night, then snow"]
    assert sequential["day"] < miou[rows.BASE]["day"] - 10
    for row in ("joint training", "replay"):
        assert miou[row]["day"] > sequential["day"] + 10
    assert miou["night, λ = 0"] == miou[rows.BASE]
    assert miou["night, λ = 1"] == miou["fine-tuned on night"]
    assert {"weights.png", "sweep_snow.png", "day_examples.png"} <= {
        x.name for x in tmp_path.iterdir()
    }

    monkeypatch.setattr(trainer, "train", None)
    monkeypatch.setattr("ovs_jax.metrics.scorer.Scorer.add", None)  # Only the plots are recomputed.
    assert study.run(config, tmp_path)["runs"] == results["runs"]


def test_quick_study_with_retrained_base(base, fixture_directory, tmp_path, monkeypatch, capsys):
    config = use_tiny_model(
        tiny.read_config("paper_interpolation", "ade20k_source"), fixture_directory
    )
    for name, directory in {"ade20k": "day", "coco": "night", "cityscapes": "snow"}.items():
        tasks = ("panoptic", "semantic") if directory == "day" else ("semantic",)
        config.options[name] = {"folder": directory, "tasks": tasks}
    config.update(quick=True, domains=("coco",), tables=("ablations",))
    config.layout.update(micro_batch=0, remat=False)
    config.when_quick.update(long_edge=0, steps=1)
    runs = {x["row"]: x["scores"]["coco"]["miou"] for x in study.run(config, tmp_path)["runs"]}
    scores = json.loads((tmp_path / "results.json").read_text())["runs"][0]["scores"]["ade20k"]
    assert scores["miou"] < base.evaluate(fixture_directory / "day" / "val")["miou"] - 30
    text = (tmp_path / "results.md").read_text()
    assert f"{scores['pq']:.1f} / 48.1 |" in text
    assert all(
        f"| {row} " in text for row in ("LwF", "EWC", "ECLIPSE", "k-means", "swapped prompts")
    )

    monkeypatch.setattr("sys.argv", ["noise.py", str(tmp_path), "coco", "--rows", "ECLIPSE"])
    runpy.run_path(ROOT / "benchmarks" / "noise.py", run_name="__main__")
    gain, low, _, high = capsys.readouterr().out.split("ECLIPSE: ")[1].split()
    assert float(gain) == pytest.approx(runs["ECLIPSE"] - runs[rows.DEFAULT], abs=0.01)
    assert float(low[1:]) <= float(gain) <= float(high[:-1])


def write_benchmarks(root):
    """Writes synthetic datasets in the layouts of COCO, Cityscapes and Pascal Context."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 4), ("val", 2)):
        synthetic = tiny.write_split(root / "synthetic" / split, "day", count)
        index = json.loads((synthetic / "panoptic.json").read_text())
        for category, name in zip(index["categories"], tiny.CLASSES, strict=True):
            category["name"] = name
        annotation_path = put(root / f"coco/annotations/panoptic_{split}2017.json", index)
        (synthetic / "images").rename(root / f"coco/{split}2017")
        (synthetic / "panoptic").rename(annotation_path.with_suffix(""))
        for i in range(count):
            image, labels, segments = tiny.draw_sample("night", rng)
            ids, stem = np.uint16([7, 26, 24])[labels], f"{split}/ulm/{i}"
            put(root / f"cityscapes/leftImg8bit/{stem}_leftImg8bit.png", image)
            put(root / f"cityscapes/gtFine/{stem}_gtFine_labelIds.png", np.uint8(ids))
            objects = np.where(labels, 1000 * ids + segments, ids)
            put(root / f"cityscapes/gtFine/{stem}_gtFine_instanceIds.png", objects)
            put(root / f"pascal_ctx_d2/images/{split}/{i}.png", image)
            put(root / f"pascal_ctx_d2/annotations_ctx59/{split}/{i}.png", labels)


@pytest.mark.slow
def test_paper_config_runs_on_published_family_and_benchmark_layouts(tmp_path):
    write_benchmarks(tmp_path)
    options = {key: str(x) for key, x in small.options("small_fcclip", tmp_path).items()}
    config = tiny.read_config("paper_interpolation", "cityscapes", **options)
    config.update(model="small_fcclip", data_root=str(tmp_path), unseen=("pc59",), quick=True)
    config.when_quick.update(steps=2, short_edge=64)
    for dataset_options in config.options.values():
        dataset_options.classes = ""  # FC-CLIP's lists of synonyms would be downloaded.
    runs = {x["row"]: x["scores"] for x in study.run(config, tmp_path / "run")["runs"]}
    model = ovs_jax.load("small_fcclip", exact=True, short_edge=64, long_edge=128, **options)
    expected = model.evaluate(tmp_path / "cityscapes", tasks=["panoptic", "semantic"])
    for key in ("pq", "miou"):
        assert runs[rows.BASE]["cityscapes"][key] == pytest.approx(expected[key], abs=0.1)
    assert {"LwF", "EWC", "ECLIPSE", "replay", "joint training", "swapped prompts"} < set(runs)
    assert "ours / published" in (tmp_path / "run" / "results.md").read_text()


def test_study_rejects_unscorable_task_before_training(fixture_directory, tmp_path):
    config = use_tiny_model(tiny.read_config("study"), fixture_directory)
    config.update(source="day", domains=("night",), unseen=(), further=())
    config.options.night = {"tasks": ("panoptic",)}
    with pytest.raises(ovs_jax.UserError, match="night does not tell objects apart"):
        study.run(config, tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_paper_mada_config_reports_published_scores(base, fixture_directory, tmp_path):
    config = tiny.read_config(
        "paper_mada", model="tiny", dtype="float32", data_root=str(fixture_directory)
    )
    config.update(
        domains=("voc",), others=("pc59",), shots=(5,), main_shots=5, mu1=(20,), strength=(4,)
    )
    config.options.voc, config.options.pc59 = {"folder": "night"}, {"folder": "day"}
    mada.run(config, tmp_path)
    expected = base.evaluate(fixture_directory / "day" / "val")["miou"]
    assert f"{expected:.1f} / 53.8 |" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_covers_published_rows_and_datasets(variant, monkeypatch):
    config = tiny.read_config("paper_interpolation", variant)
    monkeypatch.setattr(rows.RowFactory, "create_row", lambda *_: rows.Row(None))
    monkeypatch.setattr(
        TableBuilder, "_train", lambda _, method, x: types.SimpleNamespace(name=x[-1])
    )
    builder, tables = TableBuilder(mock.Mock(config=config), {}, 0), {"main", *config.tables}
    titles = {title for name in tables - {"compression"} for title in builder.build_table(name)}
    required_tasks = {"pq": "panoptic", "ap": "instance", "miou": "semantic", "seen": "semantic"}
    for table in tomllib.loads(Path(config.published).read_text()).values():
        for names, metric in map(str.split, table.pop("columns")):
            for name in names.split("+"):
                assert name in (config.source, *config.domains, *config.unseen)
                assert (
                    metric not in required_tasks
                    or required_tasks[metric] in config.options[name].tasks
                )
        assert set(table) <= titles
    for options in config.options.values():
        assert options.format in FORMATS
        assert options.classes.removeprefix("fcclip:") in ("", *CHECKSUMS)


def test_published_comparison_formats_scores_and_gains():
    scores = {"base": {"coco": {"pq": 40.0}}, "fine-tuned on coco": {"coco": {"pq": 45.25}}}
    (table,) = format_published_comparison(
        ROOT / "configs" / "published" / "ade20k_source.toml", scores
    )
    cells = [[cell.strip() for cell in line.split("|")[1:4]] for line in table.splitlines()[2:4]]
    assert cells == [
        ["base", "- / 48.1", "40.0 / 42.3"],
        ["fine-tuned on coco", "- / 29.6 (-18.5)", "45.2 (+5.2) / 52.7 (+10.4)"],
    ]
