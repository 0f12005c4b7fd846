"""The `ovs` command, on the tiny preset."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tiny
from command_line import ovs
from conftest import ROOT
from PIL import Image

from ovs_jax import UserError
from ovs_jax.cli import main
from ovs_jax.cli.output_paths import plan_outputs


def test_segment_mirrors_directories_and_reports_unused_domain(
    model_with_domains, domains, tmp_path, capsys
):
    photos, rng = tmp_path / "photos", np.random.default_rng(0)
    (photos / "late").mkdir(parents=True)
    for name, dataset_name in (("a.png", "day"), ("late/b é.png", "night")):
        Image.fromarray(tiny.draw_sample(dataset_name, rng)[0]).save(photos / name)
    command = ["segment", photos, "--classes", "apple,lamp|leaf", "--out", photos / "out"]
    command += ["--domain", domains[0], "--domain", domains[1]]
    assert ovs(*command) == ovs(*command) == 0

    written = {
        path.relative_to(photos / "out").as_posix() for path in (photos / "out").rglob("*.*")
    }
    suffixes = ("labels.png", "overlay.png", "json")
    assert written == {f"{stem}.{suffix}" for stem in ("a", "late/b é") for suffix in suffixes}
    expected = model_with_domains.segment(photos / "late/b é.png", ["apple", ("lamp", "leaf")])
    labels = np.asarray(Image.open(photos / "out/late/b é.labels.png"))
    np.testing.assert_array_equal(labels, expected.labels % 256)
    summary = json.loads((photos / "out/late/b é.json").read_bytes())
    assert (summary["classes"], summary["weights"]) == (["apple", "lamp"], {"night": 1, "snow": 0})
    printed = capsys.readouterr().out
    assert "'snow' was not used" in printed
    assert "'night'" not in printed


def test_plan_outputs_gives_unique_stems(tmp_path):
    names = ["a/x.jpg", "a/x.png", "a/x.jpg.png", "a/y.jpg", "b/y.jpg", "b/Y.JPG"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    stems = plan_outputs([tmp_path / "a", tmp_path / "b", tmp_path / "a/y.jpg"], tmp_path / "out")
    assert len(set(stems.values())) == len(stems) == len(list(tmp_path.rglob("*.*")))
    assert stems[tmp_path / "a/y.jpg"] == tmp_path / "out/a/y"


def test_segment_skips_and_reports_unreadable_image(fixture_directory, tmp_path, capsys):
    for name, size in (("a.png", (30, 40)), ("c.png", (33, 44))):
        Image.new("RGB", size[::-1]).save(tmp_path / name)
    (tmp_path / "b.HEIC").write_text("unreadable")
    assert ovs("segment", tmp_path, "--classes", "apple", "--out", tmp_path / "out") == 1
    assert "b.HEIC" in capsys.readouterr().err
    sizes = {
        path.stem: json.loads(path.read_text())["size"] for path in tmp_path.glob("out/*.json")
    }
    assert sizes == {"a": [30, 40], "c": [33, 44]}


@pytest.mark.parametrize("name", ["x.json", "x.labels.png"])
def test_plan_outputs_rejects_overwriting_unrelated_file(tmp_path, name):
    (tmp_path / "x.jpg").touch()
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="would be lost"):
        plan_outputs([tmp_path], tmp_path)


def test_finetune_prints_scores_and_preserves_existing_domain(fixture_directory, tmp_path, capsys):
    data = fixture_directory / "snow" / "train"
    command = ["finetune", data, "--out", tmp_path / "snow", "--steps", 30]
    assert ovs(*command) == 0
    pattern = r"Validation mIoU on \d+ images: ([\d.]+) before, ([\d.]+) after"
    before, after = re.search(pattern, capsys.readouterr().out).groups()
    assert float(after) > float(before)
    index = (tmp_path / "snow" / "domain.json").read_text()
    assert ovs(*command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "snow" / "domain.json").read_text() == index


def test_evaluate_output_equals_python_scores(base, fixture_directory, tmp_path, capsys):
    data, path = fixture_directory / "day" / "val", tmp_path / "new" / "scores.json"
    tasks = ["--task", "semantic", "--task", "panoptic"]
    assert ovs("evaluate", data, *tasks, "--ignore", "wall", "--json", path) == 0
    expected = base.evaluate(data, tasks=["semantic", "panoptic"], ignore=["wall"])
    assert json.loads(path.read_text()) == expected
    assert "wall" not in expected["per_class"]
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.split()[-2:] == [f"{expected['miou']:.1f}", f"{expected['pq']:.1f}"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("segment absent.jpg --classes cat --out out", "absent.jpg does not exist"),
        ("segment day/val --classes cat --things dog --out out", "Unknown class 'dog'"),
        ("segment day/val --classes-file absent.txt --out out", "absent.txt"),
        ("segment day/val --classes cat --out out --routing a=b", "Write weights as"),
        ("segment day/val --classes cat --out out --domain day", "has no domain.json"),
        ("evaluate night/val --task panoptic", "does not tell objects apart"),
        ("finetune day --out out --split test", "Choose from: train, val"),
        ("finetune day/train --out out --steps 0", "steps is 0"),
    ],
)
def test_user_error_prints_one_line(fixture_directory, monkeypatch, capsys, command, message):
    monkeypatch.chdir(fixture_directory)
    assert ovs(*command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (fixture_directory / "out").exists()


def test_help_does_not_import_jax():
    code = "import sys; sys.modules['jax'] = None; import ovs_jax.cli; ovs_jax.cli.main()"
    output = subprocess.check_output([sys.executable, "-c", code, "segment", "--help"], text=True)
    assert "every pixel gets one of the classes" in " ".join(output.split())


@pytest.mark.parametrize(
    ("setting", "message"), [("data_root=absent", "absent/camvid"), ("sead=1", "seed")]
)
def test_config_runner_forwards_overrides_and_reports_errors(tmp_path, setting, message):
    command = ["bash", "launch/local.sh", "configs/continual.py", tmp_path, f"--config.{setting}"]
    environment = os.environ | {"PYTHON": sys.executable}
    completed = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (tmp_path / "log.txt").read_text() == completed.stdout
    assert completed.returncode == 1
    assert message in completed.stdout
    assert "Traceback" not in completed.stdout


def test_inspect_reports_all_problems_and_summarises_valid_samples(tmp_path, capsys):
    directory = tiny.write_split(tmp_path / "train", "night", 6)
    (directory / "labels" / "01.png").unlink()
    (directory / "images" / "02.png").write_text("?")
    Image.new("L", (96, 72), 9).save(directory / "labels" / "03.png")
    Image.new("L", (5, 5)).save(directory / "labels" / "04.png")
    command = ["inspect", str(directory), "--out", str(tmp_path), "--json", f"{tmp_path}/r.json"]
    assert main(command) == 1
    (report,) = json.loads((tmp_path / "r.json").read_text())
    names = [re.search(r"0\d\.png", x)[0] for x in report["problems"]]
    assert names == ["01.png", "02.png", "03.png", "04.png"]
    labels = np.array([Image.open(directory / "labels" / name) for name in ("00.png", "05.png")])
    expected_counts = np.bincount(labels.ravel(), minlength=3).tolist()
    assert [x["pixels"] for x in report["classes"].values()] == expected_counts
    assert capsys.readouterr().out.count("problem: ") == 4
    assert Image.open(tmp_path / "ovs-inspect-train.png").width > 800


@pytest.mark.parametrize("job", ["evaluate --json", "adapt --out", "finetune --steps 1 --out"])
def test_dataset_commands_skip_unreadable_images_but_reject_invalid_labels(
    fixture_directory, tmp_path, capsys, job
):
    directory = tiny.write_split(tmp_path / "train", "night", 3)
    (directory / "images" / "01.png").write_text("?")
    command, *options = job.split()
    assert ovs(command, directory, *options, tmp_path / "out") == 1
    assert "01.png" in capsys.readouterr().err
    path = tmp_path / ("out" if command == "evaluate" else "out/domain.json")
    written = json.loads(path.read_text())
    assert written.get("report", written)["images"] == 2
    (directory / "labels" / "02.png").write_text("?")
    assert ovs(command, directory, *options, tmp_path / "other") == 1
    assert not (tmp_path / "other").exists()


def test_no_overlay_writes_other_files_and_removes_stale_overlay(fixture_directory, tmp_path):
    image = tiny.draw_sample("day", np.random.default_rng(0))[0]
    Image.fromarray(image).save(path := tmp_path / "a.png")
    command = ["segment", path, "--classes=apple", "--out", tmp_path / "out"]
    assert ovs(*command) == 0
    expected = {x.name: x.read_bytes() for x in (tmp_path / "out").iterdir()}
    assert ovs(*command, "--no-overlay") == 0
    del expected["a.overlay.png"]
    assert {x.name: x.read_bytes() for x in (tmp_path / "out").iterdir()} == expected
