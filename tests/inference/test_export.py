"""`ovs export`, and serving its output without this package."""

import json
import pickle
import runpy
import subprocess
import sys

import numpy as np
import pytest
import small
import tiny
from conftest import ROOT
from jax import export
from postprocessing_support import predict

import ovs_jax
from ovs_jax.cli import main
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.ops import TASKS

VOCABULARY = Vocabulary.of(tiny.CLASSES)
STANDALONE_SCRIPT = """
import pickle, sys
sys.modules.update(ovs_jax=None, flax=None, optax=None, orbax=None, tokenizers=None)
from served.serve import Model
model = Model()
results = [tuple(model.segment(x)) for x in pickle.load(sys.stdin.buffer)]
pickle.dump((model.classes, results), sys.stdout.buffer)
"""


def load_export(directory):
    return runpy.run_path(str(directory / "serve.py"))["Model"]()


def test_export_gives_equal_labels_without_this_package(
    base, domains, fixture_directory, tmp_path, monkeypatch
):
    adapted = base.adapt(fixture_directory / "snow" / "train", shots=6, strength=8)
    snow = adapted.save(tmp_path / "snow")
    command = ["export", "--classes", "apple,lamp|leaf,sledge", "--out", f"{tmp_path}/served"]
    monkeypatch.setattr(type(base.engine.family), "aspects", ((384, 512),))  # Fewer programs.
    command += ["--domain", str(domains[0]), "--domain", str(snow), "--dtype", "float32"]
    assert main(command) == 0
    rng, sizes = np.random.default_rng(0), [(72, 96), (301, 410), (530, 390)]
    images = [
        tiny.draw_sample(name, rng, size)[0]
        for name, size in zip(tiny.DATASETS, sizes, strict=True)
    ]
    python = [sys.executable, "-B", "-c", STANDALONE_SCRIPT]
    output = subprocess.check_output(python, cwd=tmp_path, input=pickle.dumps(images))
    classes, results = pickle.loads(output)

    model = ovs_jax.load(domains=[domains[0], snow], dtype="float32")
    assert classes == ["apple", "lamp", "sledge"]
    for image, (labels, weights) in zip(images, results, strict=True):
        expected = model.segment(image, ["apple", ("lamp", "leaf"), "sledge"])
        np.testing.assert_array_equal(labels, expected.labels, strict=True)
        assert weights == pytest.approx(expected.weights, abs=1e-3)
    assert [list(weights.values()) for _, weights in results] == [[0, 0], [1, 0], [0, 1]]
    assert {-1, 0} < {int(x) for labels, _ in results for x in np.unique(labels)}

    for path in (tmp_path / "served").iterdir():
        assert not any(str(x).encode() in path.read_bytes() for x in (ROOT, sys.prefix, tmp_path))
        assert path.stat().st_mode == (tmp_path / "served" / "serve.py").stat().st_mode
    with pytest.raises(ValueError, match="uint8"):
        load_export(tmp_path / "served").segment(images[0] / 255)


def test_export_runs_batches_of_every_task(model_with_domains, tmp_path, monkeypatch):
    model, things = model_with_domains, [1, 2, 3]
    monkeypatch.setattr(model.engine.family, "aspects", ((384, 512),))
    exported = load_export(model.export(tmp_path, tiny.CLASSES, things=things, batch_size=2))
    rng, sizes = np.random.default_rng(0), [(72, 96), (901, 1203), (150, 203)]
    images = [
        tiny.draw_sample(name, rng, size)[0]
        for name, size in zip(tiny.DATASETS, sizes, strict=True)
    ]
    for task in TASKS:
        results = list(model.segment_many(images, tiny.CLASSES, task=task, things=things))
        assert len(results[0].segments) >= 2
        for actual, expected in zip(exported.segment_many(images, task), results, strict=True):
            assert np.mean(actual.labels == expected.labels) > 0.9999
            for a, b in zip(actual.segments, expected.segments, strict=True):
                assert (a.label, a.score) == (b.label, pytest.approx(b.score, abs=1e-3))
                assert np.mean(a.get_mask() == b.mask) > 0.9999
    with pytest.raises(ValueError, match="Choose from: semantic, panoptic, instance"):
        exported.segment(images[0], "depth")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param("small_xdecoder", "float32", marks=pytest.mark.slow),
        pytest.param("small_san", "bfloat16", marks=pytest.mark.slow),
        pytest.param("small_fcclip", "float32", marks=pytest.mark.slow),
    ],
)
def test_export_supports_published_models(name, dtype, tmp_path):
    options = small.options(name, tmp_path) | {"dtype": dtype}
    model = ovs_jax.load(name, **options)
    model.engine.family.aspects = ((3, 4),)  # Fewer programs to trace.
    exported = load_export(model.export(tmp_path / "served", tiny.CLASSES, exhaustive=True))
    for size in ((45, 60), (270, 370)):
        image = tiny.draw_sample("day", np.random.default_rng(0), size)[0]
        expected = model.segment(image, tiny.CLASSES, exhaustive=True).labels
        assert np.mean(exported.segment(image).labels == expected) > 0.998

    # An untrained model gives most pixels one class, so also compare the mask logits.
    engine, size = model.engine, exported._about["canvases"][0]["size"]
    canvas, vocabulary = (
        engine.family.prepare(image),
        engine.encode_vocabulary(VOCABULARY, exhaustive=True),
    )
    proposals, _ = exported._get_program(*size, "network")(exported._weights, canvas.pixels[None])
    [(expected, _)] = predict(engine, model.mixture, [canvas], vocabulary)
    np.testing.assert_allclose(proposals["mask_logits"][0], expected.mask_logits, atol=1e-3)
    with pytest.raises(ovs_jax.UserError, match="exact=True"):
        ovs_jax.load(name, **options, exact=True).export(tmp_path / "exact", "apple")


def test_export_targets_other_platform_and_rejects_existing_directory(base, tmp_path, monkeypatch):
    monkeypatch.setattr(base.engine.family, "aspects", ((1, 1),))
    base.export(tmp_path, "apple", platform="tpu")
    metadata = json.loads((tmp_path / "export.json").read_text())
    height, width = metadata["canvases"][0]["size"]
    program = (tmp_path / f"{height}x{width}.network.jaxexport").read_bytes()
    assert export.deserialize(bytearray(program)).platforms == ("tpu",)
    assert (metadata["platform"], metadata["compiler_options"]) == ("tpu", None)
    with pytest.raises(ovs_jax.UserError, match="exists"):
        base.export(tmp_path, "plum")
    with pytest.raises(ovs_jax.UserError, match="Choose from: cpu, cuda, tpu"):
        base.export(tmp_path / "new", "plum", platform="gpu")
    assert json.loads((tmp_path / "export.json").read_text()) == metadata
