"""The shipped model on real photos."""

import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT
from PIL import Image

import ovs_jax
from ovs_jax.adaptation.routing.density import Densities
from ovs_jax.core import device
from ovs_jax.data.opening import open_dataset
from ovs_jax.models.presets import PRESETS

pytestmark = pytest.mark.full_size

CAT, ASTRONAUT = ROOT / "examples" / "cat.jpg", ROOT / "examples" / "astronaut.jpg"

WITHOUT_OTHER_FRAMEWORKS = """
import sys
sys.modules.update(torch=None, tensorflow=None, transformers=None)
from ovs_jax.cli import main
sys.exit(main())
"""


@pytest.fixture(scope="module")
def model():
    return ovs_jax.load()


def add_domain(model, domain):
    return ovs_jax.Segmenter(model.engine, model.base, [domain], None)


def test_readme_command_labels_expected_pixels(tmp_path):
    command = [sys.executable, "-c", WITHOUT_OTHER_FRAMEWORKS, "segment", ASTRONAUT]
    command += ["--classes", "person,flag,helmet,rocket", "--out", tmp_path]
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    completed = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (0, "")
    labels = np.asarray(Image.open(tmp_path / "astronaut.labels.png"))
    face, flag, helmet, rocket, backdrop = (120, 225), (150, 30), (430, 400), (150, 410), (60, 320)
    assert [labels[point] for point in (face, flag, helmet, rocket, backdrop)] == [0, 1, 2, 3, 255]


def test_segment_finds_cat_and_no_absent_classes(model):
    masks = {name: model.segment(CAT, name).labels == 0 for name in ("cat", "kitten", "dog", "bus")}
    for name in ("cat", "kitten"):
        assert masks[name][80:220, 120:330].all()
        assert not masks[name][:, 430:].any()
    assert masks["dog"].mean() < 0.01
    assert not masks["bus"].any()


def test_released_checkpoint_has_fixed_fingerprint_and_source_densities(model):
    """Users' domains are tied to this fingerprint. New weights need a new preset."""
    assert model.base.model == "siglip_v1"
    assert model.base.fingerprint == "5ddd9fe8861db6789ecfff379b38f5b5"
    assert PRESETS["siglip_v1"].checkpoint.stat().st_size < 10e6

    engine, density = model.engine, Densities.from_arrays(model.base.source).image
    noise = np.random.default_rng(0).integers(0, 256, (300, 451, 3), np.uint8)
    canvases = [engine.family.prepare(x) for x in (np.asarray(Image.open(CAT)), noise)]
    photo_score, noise_score = (
        density.log_density(x.embedding) for x in engine.encode(canvases, 2)
    )
    assert photo_score > noise_score


def test_format_1_domain_loads_and_applies(model):
    """Its delta only lowers the logit margin by 50, so routed images get no segments."""
    domain = ovs_jax.Domain.load(ROOT / "tests" / "fixtures" / "format_1")
    assert (domain.classes, domain.projection) == ((("cat", "kitten"),), None)
    assert domain.delta["classes"]["leniency"] == -50
    domain.check_base(model.base)
    result = add_domain(model, domain).segment(CAT, "cat")
    assert (result.weights, result.segments) == ({"format_1": 1}, [])


def test_format_2_domain_loads_and_applies(model):
    """Its projection classifies every proposal of the cat photo as a teapot."""
    domain = ovs_jax.Domain.load(ROOT / "tests" / "fixtures" / "format_2")
    assert (domain.report["method"], domain.statistics.class_image_counts.tolist()) == (
        "mada",
        [1, 1],
    )
    adapted = add_domain(model, domain)
    assert (model.segment(CAT, "teapot").labels == -1).all()
    assert (adapted.segment(CAT, "teapot").labels == 0).all()


def test_format_3_domain_loads_and_applies(model):
    """It has every optional field, and a synthetic delta with a low-rank and a pruned matrix."""
    domain = ovs_jax.Domain.load(ROOT / "tests" / "fixtures" / "format_3")
    trunk, gate = domain.delta["masks"]["trunk"], domain.projection.presence
    low_rank = 1e-3 * np.outer(np.linspace(-1, 1, 192), np.cos(np.arange(96)))
    np.testing.assert_allclose(trunk["out_0"]["weight"], low_rank, atol=1e-5)
    np.testing.assert_allclose(trunk["out_1"]["weight"], 0.01 * np.eye(192, 96), atol=1e-6)
    assert (domain.delta["classes"]["leniency"], gate.reference_scores.tolist()) == (
        0.5,
        [-30, -20, -10],
    )
    assert domain.statistics.class_image_counts.tolist() == [2, 2]
    assert domain.support.source_discriminant.shape == (769,)
    assert domain.classes == (("background",), ("teapot", "kettle"))
    domain.check_base(model.base)
    adapted = add_domain(model, domain)
    result = adapted.segment(CAT, "teapot")
    assert (result.weights, result.labels[150, 225]) == ({"format_3": 1}, 0)


@pytest.mark.slow
def test_five_shot_adaptation_improves_aerial_miou(model, real_data):
    validation = open_dataset(real_data / "aerial_dubai" / "val").select(range(0, 50, 3))
    domain = model.adapt(real_data / "aerial_dubai" / "train", shots=5)
    adapted = add_domain(model, domain)
    assert adapted.evaluate(validation)["miou"] > model.evaluate(validation)["miou"] + 3


@pytest.mark.slow
def test_routing_separates_domains_at_small_input_size(real_data):
    model = ovs_jax.load(short_edge=128)
    domain = model.adapt(open_dataset(real_data / "camvid" / "train").draw(6, seed=0), strength=4)
    adapted = add_domain(model, domain)
    in_domain, out_of_domain = (
        open_dataset(real_data / x / "val").draw(8, 0) for x in ("camvid", "aerial_dubai")
    )
    assert adapted.evaluate(in_domain)["weights"]["camvid"] > 0.8
    assert adapted.evaluate(out_of_domain)["weights"]["camvid"] < 0.1


def test_coco_scores_reach_targets(model, real_data):
    scores = model.evaluate(real_data / "coco_panoptic" / "val", tasks=["semantic", "panoptic"])
    assert scores["miou"] > 38
    assert scores["pq"] > 22


@pytest.mark.slow
def test_accelerator_bfloat16_path_preserves_coco_scores(real_data):
    data, tasks = real_data / "coco_panoptic" / "val", ["semantic", "panoptic"]
    expected = ovs_jax.load(dtype="float32").evaluate(data, tasks=tasks)
    with device.target("cuda"):
        actual = ovs_jax.load(dtype="bfloat16").evaluate(data, tasks=tasks, batch_size=2)
    assert actual["miou"] >= expected["miou"] - 0.3
    assert actual["pq"] >= expected["pq"] - 0.6
