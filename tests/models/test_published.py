"""Training, routing and batching with small presets of the three published families."""

import dataclasses

import jax
import numpy as np
import pytest
import small
import tiny
from postprocessing_support import create_config, postprocess

import ovs_jax
from ovs_jax import Domain, Segmenter, UserError
from ovs_jax.cli import main
from ovs_jax.core import device
from ovs_jax.data.opening import open_dataset
from ovs_jax.models.interface import Weights
from ovs_jax.postprocessing.interface import Prediction

NIGHT = ["apple", "lamp"]


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("datasets")
    for name in ("day", "night"):
        tiny.write_split(directory / name / "train", name, 12)
        tiny.write_split(directory / name / "val", name, 4, seed=1)
    return directory


@pytest.fixture(scope="module", params=small.RELEASES)
def options(request, tmp_path_factory):
    return {"name": request.param} | small.options(request.param, tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def model(options):
    return ovs_jax.load(**options)


@pytest.fixture(scope="module")
def night(model, data_root, tmp_path_factory):
    domain = model.finetune(data_root / "night" / "train", steps=400)
    return Domain.load(domain.save(tmp_path_factory.mktemp("domains") / "night"))


def with_domains(model, *domains, routing=None):
    return Segmenter(model.engine, model.base, domains, routing)


def draw_samples(*dataset_names):
    rng = np.random.default_rng(3)
    return [tiny.draw_sample(name, rng) for name in dataset_names]


@pytest.mark.slow
def test_finetune_overfits_real_images_from_random_weights(model, real_data):
    dataset = open_dataset(real_data / "camvid" / "train").select([70, 150, 300])
    dataset = dataset.ignore_classes(
        set(dataset.vocabulary.names) - {"sky", "building", "road", "tree"}
    )
    adapted = with_domains(model, model.finetune(dataset, steps=400))
    before, after = (x.evaluate(dataset)["miou"] for x in (model, adapted))
    assert before < 25
    assert after > 60


def test_domain_is_learned_and_routed_without_source_data(model, night, data_root):
    adapted = with_domains(model, night)
    in_domain, other = (adapted.evaluate(data_root / name / "val") for name in ("night", "day"))
    assert in_domain["miou"] > 65
    assert in_domain["weights"]["night"] > 0.9
    assert other["weights"]["night"] == 0
    assert other["miou"] == pytest.approx(
        model.evaluate(data_root / "day" / "val")["miou"], abs=0.05
    )


def test_background_is_unlabelled_unless_exhaustive(model, night):
    adapted = with_domains(model, night)
    samples = draw_samples(*["night"] * 5)
    for task in model.engine.family.tasks:
        pairs = [(adapted.segment(image, NIGHT, task=task).labels, y) for image, y, _ in samples]
        # The median tolerates SAN, whose frozen random CLIP misclassifies some images.
        assert np.median([np.mean(x[y == 0] == -1) for x, y in pairs]) > 0.85
        assert np.median([np.mean(x[y > 0] == y[y > 0] - 1) for x, y in pairs]) > 0.6
    for image, _, _ in samples[:3]:
        assert (adapted.segment(image, NIGHT, exhaustive=True).labels >= 0).all()
        np.testing.assert_array_equal(
            adapted.segment(image, ["background", *NIGHT], exhaustive=True).labels,
            adapted.segment(image, NIGHT).labels + 1,
        )


@pytest.mark.slow
def test_closed_form_solvers_adapt_finetuned_decoder(model, night, data_root):
    swapped = ["background", "lamp", "apple"]
    train, val = (
        open_dataset(data_root / "night" / x).rename_classes(swapped) for x in ("train", "val")
    )
    ridge = model.adapt(train, on=night)
    mada = model.adapt(train, on=night, method="mada", mu1=3, penalty=0.03)
    before, by_ridge, by_mada = (
        with_domains(model, x).evaluate(val)["miou"] for x in (night, ridge, mada)
    )
    assert by_ridge > before + 10
    assert by_mada != before
    assert mada.report["settings"] == {"mu1": 3, "penalty": 0.03, "alpha": 1}
    assert mada.report["miou_before"] == pytest.approx(ridge.report["miou_before"])
    assert ridge.report["miou_after"] > ridge.report["miou_before"]
    for domain, score in ((ridge, by_ridge), (mada, by_mada)):
        jax.tree.map(np.testing.assert_array_equal, domain.delta, night.delta)
        assert domain.report["miou_after"] == pytest.approx(score, abs=25)


def test_vmap_with_mixed_weights_matches_single_images(model, night, monkeypatch):
    # A second domain and a soft router give each image different weights.
    other = dataclasses.replace(
        night, name="other", delta=jax.tree.map(lambda x: -0.3 * x, night.delta)
    )
    source = dataclasses.replace(model.base, source=night.densities.to_arrays())
    adapted = Segmenter(model.engine, source, [night, other], "paper")
    densities = [
        x._replace(image=x.image._replace(mean=x.image.mean * k))
        for x, k in zip(adapted.mixture.router.densities, (0.5, 1, -0.5), strict=True)
    ]
    adapted.mixture = adapted.mixture._replace(
        router=adapted.mixture.router._replace(densities=tuple(densities), temperature=0.002)
    )
    images = [image for image, *_ in draw_samples("night", "day", "snow", "night", "day")]
    family, frozen = model.engine.family, model.engine.frozen
    decode, tracer_names = family.decode, set()

    def record_tracers(weights, features):
        tracer_names.update(type(x).__name__ for x in jax.tree.leaves(weights.decoder))
        return decode(weights, features)

    with monkeypatch.context() as patch, device.target("cuda"):  # The CPU path loops over images.
        patch.setattr(family, "decode", record_tracers)
        results = list(adapted.segment_many(images, NIGHT, batch_size=4))
    assert tracer_names == {"BatchTracer"}  # `vmap` gave each image its own decoder.
    assert len({tuple(np.round(list(x.weights.values()), 2)) for x in results}) >= 3

    text = model.engine.encode_vocabulary(results[0].vocabulary, exhaustive=False).text

    @jax.jit
    def forward(decoder, canvas, finetuned_weight):
        weights = Weights(frozen, decoder)
        proposals = family.decode(weights, family.encode_image(frozen, canvas).features)
        return Prediction(
            proposals.mask_logits,
            family.classify(
                weights, proposals.embeddings, text._replace(finetuned_weights=finetuned_weight)
            ),
        )

    for image, result in zip(images, results, strict=True):
        weight = result.weights["night"] - 0.3 * result.weights["other"]
        decoder = jax.tree.map(lambda a, b, k=weight: a + k * b, model.base.decoder, night.delta)
        finetuned_weight = np.full(2, min(sum(result.weights.values()), 1), np.float32)
        prediction = jax.device_get(forward(decoder, family.prepare(image), finetuned_weight))
        expected = postprocess(
            prediction, create_config("semantic", NIGHT, (), False), family.rules, (72, 96)
        )
        assert np.mean(expected.labels == result.labels) >= 0.99
        assert np.mean(adapted.segment(image, NIGHT).labels == result.labels) >= 0.999


@pytest.mark.slow
def test_bfloat16_labels_match_float32(options, model, night):
    bfloat16_model = ovs_jax.load(
        **options | {"dtype": "bfloat16"}, domains=[night], routing={"night": 1}
    )
    images = [image for image, *_ in draw_samples(*["night"] * 4)]
    predict, params = bfloat16_model.make_predict_fn(NIGHT, platform="cuda")
    labels = jax.jit(predict)(params, np.stack(images)).labels
    expected = [
        x.labels
        for x in with_domains(model, night, routing={"night": 1}).segment_many(images, NIGHT)
    ]
    assert len(np.unique(expected)) == 3
    assert np.median(np.mean(labels == np.stack(expected), axis=(1, 2))) > 0.98


def test_prepare_yields_at_most_seven_shapes(model):
    sizes = np.exp(np.random.default_rng(0).uniform(0, np.log(600), (300, 2))).astype(int)
    canvases = [model.engine.family.prepare(np.zeros((*size, 3), np.uint8)) for size in sizes]
    assert len({canvas.shape for canvas in canvases}) <= 7
    assert model.segment(np.zeros((1, 300, 3), np.uint8), NIGHT).labels.shape == (1, 300)


@pytest.mark.slow
def test_paper_routing_requires_fit_source(options, night, data_root, tmp_path):
    with pytest.raises(UserError, match="fit-source"):
        ovs_jax.load(**options, domains=[night], routing="paper")
    flags = [
        f"--{key.replace('_', '-').replace('name', 'model')}={x}" for key, x in options.items()
    ]
    command = [
        "fit-source",
        str(data_root / "day" / "train"),
        "--out",
        str(tmp_path / "day"),
        *flags,
    ]
    assert (main(command), main(command)) == (0, 1)
    adapted = ovs_jax.load(**options, domains=[night], routing="paper", source=tmp_path / "day")
    in_domain, other = (
        adapted.evaluate(data_root / x / "val")["weights"]["night"] for x in ("night", "day")
    )
    assert in_domain > 0.9 > 0.5 > other
