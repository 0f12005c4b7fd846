"""Commands replace only their own outputs, and never read them as inputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from matplotlib.figure import Figure
from PIL import Image

import ovs_jax
from ovs_jax import Result, Segment, UserError, find_images
from ovs_jax.api.overlay import PreviewSource
from ovs_jax.cli import main
from ovs_jax.core import ownership, workdir
from ovs_jax.core.files import write_json
from ovs_jax.core.tensors import write_tree
from ovs_jax.data.listing import find_files, list_files, list_subdirectories
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.experiments import common
from ovs_jax.metrics.coco_output import check_prediction_paths, encode_result, write_coco
from ovs_jax.postprocessing.segmentation import Segmentation
from ovs_jax.training.source_densities import check_source_path

SIZE = 24, 32
VOCABULARY = Vocabulary.of(["cat"])
SEGMENTATION = Segmentation(
    np.zeros(SIZE, np.int32), [Segment.from_window(0, "cat", 1, np.ones(SIZE, bool), (0, 0), SIZE)]
)
RESULT = Result(
    SEGMENTATION, {}, "panoptic", VOCABULARY, PreviewSource(np.zeros((*SIZE, 3), np.uint8), SIZE)
)
SCORES = {"miou": 1.0, "per_class": {}, "images": 1, "weights": {}}


def create_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".png", ".jpg"):
        Image.new("RGB", (40, 40), (9, 9, 9)).save(path)
    else:
        path.write_text(json.dumps({"experiment": 1, "images": [], "annotations": [1]}))
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_predictions(directory, task="panoptic"):
    with write_coco(directory, task, VOCABULARY, [1]) as writer:
        writer.add(1, "a.jpg", encode_result(task, SEGMENTATION, SIZE, [1]))


def remove_png_markers(directory):
    """Makes the PNG files as version 0.5.1 wrote them."""
    for path in directory.rglob("*.png"):
        level = {"a.labels": 3, "a.overlay": 1}.get(path.stem, 6)
        Image.fromarray(np.asarray(Image.open(path))).save(path, compress_level=level)


def run_experiment(directory):
    config = tiny.read_config("mada")
    with common.open_run(config, directory, {}, {}, {}, ["a/b_tsne"]):
        common.write_report(directory, {"a": 1}, "| a |\n\n| b |")
        Figure((1, 1)).savefig(common.get_plot_path(directory, "a/b_tsne"))


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("inspect set --json {}", "set/annotations.json"),
        ("inspect set --json {}", "set/images/00.png"),
        ("inspect set --out out", "out/ovs-inspect.png"),
        ("inspect set --out {}", "notes.txt"),
        ("evaluate set --json {}", "set/annotations.json"),
        ("evaluate set --json absent/../{}", "set/annotations.json"),
        ("adapt set --out absent/../out --overwrite", "out/domain.json"),
        ("evaluate set --json {}/scores.json", "notes.txt"),
        ("segment set/images --classes a --out out", "out/00.overlay.png"),
        ("segment set/images --classes a --out out --no-overlay", "out/00.overlay.png"),
        *(
            ("segment set/images --classes a --out out --task panoptic --coco", f"out/{name}")
            for name in (
                "panoptic_predictions.json",
                "images_of_predictions.json",
                "panoptic_predictions/00.png",
            )
        ),
        ("adapt set --out out --overwrite", "out/domain.json"),
        ("finetune set --out out --overwrite", "out/domain.json"),
        ("compress absent --out out --overwrite", "out/domain.json"),
        ("fit-source set --out {} --overwrite", "set/annotations.json"),
        ("export --classes a --out out", "out/serve.py"),
    ],
)
def test_command_keeps_user_file_and_loads_no_model(tmp_path, monkeypatch, capsys, command, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ovs_jax, "load", lambda *_, **__: pytest.fail("loaded"), raising=False)
    tiny.write_split(tmp_path / "set", "night", 1)
    create_user_file(tmp_path / name)
    expected = read_files(tmp_path)
    assert main(command.format(name).split()) == 1
    assert ("out exists" if "export" in command else name) in capsys.readouterr().err
    assert read_files(tmp_path) == expected


def test_finetune_rejects_workdir_inside_output_directory(tmp_path, capsys):
    assert main(["finetune", "set", "--out", str(tmp_path), "--workdir", f"{tmp_path}/run"]) == 1
    assert "is inside --out" in capsys.readouterr().err


def test_second_inspect_replaces_its_outputs_and_does_not_read_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_user_file(tmp_path / "a.jpg")
    shape = {"label": "cat", "points": [[1, 1], [30, 1], [30, 30]], "shape_type": "polygon"}
    annotation = {"shapes": [shape], "imagePath": "a.jpg", "imageHeight": 40, "imageWidth": 40}
    Path("a.json").write_text(json.dumps(annotation))
    assert main(["inspect", ".", "--json", "report.json"]) == 0
    expected = Path("report.json").read_text()
    RESULT.save("b")
    write_predictions(tmp_path)
    write_json(tmp_path / "scores.json", SCORES)
    assert main(["inspect", ".", "--json", "report.json"]) == 0
    assert Path("report.json").read_text() == expected
    assert main(["inspect", ".", "--json", "scores.json"]) == 1


@pytest.mark.parametrize("has_markers", [True, False])
def test_earlier_outputs_are_replaceable_and_not_listed(tmp_path, has_markers):
    inputs = [create_user_file(tmp_path / x) for x in ("a.jpg", "b.overlay.png", "shots.png")]
    annotation = create_user_file(tmp_path / "annotations.json")
    RESULT.save(tmp_path / "a")
    for task in "panoptic", "instance":
        write_predictions(tmp_path, task)
    if not has_markers:
        remove_png_markers(tmp_path)
    run_experiment(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_3", tmp_path / "domain")

    assert find_images(tmp_path) == list_files(tmp_path, ".jpg", ".png") == inputs
    assert find_files(tmp_path, [".json"]) == list_files(tmp_path, ".json") == [annotation]
    assert find_images(tmp_path / "panoptic_predictions") == []
    assert list_subdirectories(tmp_path) == [tmp_path / "domain"]
    check_prediction_paths(tmp_path, ["panoptic", "instance"], ["a.jpg"])
    run_experiment(tmp_path)
    RESULT.save(tmp_path / "a", overlay=False)
    assert not (tmp_path / "a.overlay.png").exists()


def test_masks_of_an_interrupted_run_are_replaceable(tmp_path):
    write_predictions(tmp_path)
    for path in tmp_path.glob("*.json"):
        path.unlink()
    check_prediction_paths(tmp_path, ["panoptic"], ["a.jpg"])
    assert find_images(tmp_path) == []


@pytest.mark.parametrize("name", ["a.labels.png", "a.overlay.png", "a.json"])
def test_result_save_keeps_user_file_beside_earlier_result(tmp_path, name):
    RESULT.save(tmp_path / "a")
    create_user_file(tmp_path / name)
    expected = read_files(tmp_path)
    with pytest.raises(UserError, match="would be lost"):
        RESULT.save(tmp_path / "a", overlay=False)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("overlay", [False, True])
def test_result_save_keeps_edited_labels(tmp_path, overlay):
    RESULT.save(tmp_path / "a", overlay=overlay)
    for path in tmp_path.glob("*.png"):
        Image.fromarray(np.asarray(Image.open(path)) // 2 + 1).save(path)
    with pytest.raises(UserError, match=r"a\.labels\.png exists"):
        RESULT.save(tmp_path / "a")


def test_array_of_scores_is_not_an_output(tmp_path):
    write_json(path := tmp_path / "scores.json", [SCORES, SCORES])
    assert ownership.identify_output(path) is None


def test_copied_or_renamed_labels_are_listed(tmp_path):
    RESULT.save(tmp_path / "a")
    (labels := tmp_path / "labels").mkdir()
    expected = [labels / "a.labels.png", labels / "a.png"]
    for path in expected:
        shutil.copy(tmp_path / "a.labels.png", path)
    assert find_images(tmp_path) == expected


def test_listing_opens_no_ordinary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "identify_output", lambda path: pytest.fail(f"opened {path}"))
    for name in "a.png", "a.json", "b.jpg":
        (tmp_path / name).touch()
    assert len(find_files(tmp_path, [".png", ".json", ".jpg"])) == 3


@pytest.mark.parametrize(
    "name", ["config.json", "versions.jsonl", ".lock", "results.json", "results.md", "shots.png"]
)
def test_lock_workdir_keeps_user_file(tmp_path, name):
    create_user_file(tmp_path / name)
    expected = read_files(tmp_path)
    outputs = [tmp_path / x for x in ("results.json", "results.md", "shots.png")]
    lock = workdir.lock_workdir(tmp_path, {"experiment": "a"}, outputs)
    with pytest.raises(UserError, match="would be lost"), lock:
        pass
    assert read_files(tmp_path) == expected


def test_source_file_is_replaced_only_with_overwrite(tmp_path):
    write_tree(path := tmp_path / "a", {"x": np.ones(1)}, format=ownership.SOURCE_FORMAT)
    check_source_path(path, overwrite=True)
    with pytest.raises(UserError, match="--overwrite"):
        check_source_path(path, overwrite=False)


@pytest.mark.parametrize("name", ["/data/a", "../../a", ".."])
def test_dataset_name_does_not_escape_workdir(tmp_path, name):
    assert common.get_subdirectory(tmp_path, name).resolve().parent == tmp_path
    assert common.get_plot_path(tmp_path, name).parent == tmp_path


def test_evaluate_keeps_user_predictions_and_replaces_its_own(base, fixture_directory, tmp_path):
    dataset = ovs_jax.open_dataset(fixture_directory / "day" / "val").select([0])
    path = create_user_file(tmp_path / "panoptic_predictions.json")
    with pytest.raises(UserError, match="would be lost"):
        base.evaluate(dataset, tasks="panoptic", predictions=tmp_path)
    path.unlink()
    first, second = (base.evaluate(dataset, tasks="panoptic", predictions=tmp_path) for _ in "12")
    write_json(tmp_path / "scores.json", first)
    assert first == second
    assert ownership.identify_output(tmp_path / "scores.json") is ownership.OutputKind.SCORES
