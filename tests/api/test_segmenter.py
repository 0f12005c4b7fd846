"""The Python interface, on the tiny preset."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import tiny
from PIL import Image
from postprocessing_support import create_config, postprocess
from pycocotools import mask as rle
from tiny import CLASSES

import ovs_jax
from ovs_jax import UserError
from ovs_jax.core import device
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.models.interface import Weights
from ovs_jax.models.presets import PRESETS, resolve_preset
from ovs_jax.postprocessing.interface import Prediction


def draw_sample(name="day", seed=0, size=(72, 96)):
    return tiny.draw_sample(name, np.random.default_rng(seed), size)


def test_evaluate_scores_all_tasks_on_source_dataset(base, fixture_directory):
    tasks = ["semantic", "panoptic", "instance"]
    scores = base.evaluate(fixture_directory / "day" / "val", tasks=tasks)
    assert scores["miou"] > 85
    assert scores["pq"] > 70
    assert scores["ap"] > 50
    assert (scores["images"], scores["weights"]) == (6, {})
    assert set(scores["per_class"]["wall"]) == {"miou", "pq"}
    class_ious = [x["miou"] for x in scores["per_class"].values()]
    assert np.mean(class_ious) == pytest.approx(scores["miou"])


def test_segment_leaves_unmatched_pixels_unlabelled(base):
    image, labels, _ = draw_sample()
    label = labels.max()
    result = base.segment(image, CLASSES[label])
    assert result.labels.dtype == np.int32
    assert np.mean(result.labels == np.where(labels == label, 0, -1)) > 0.95
    assert (base.segment(image, CLASSES[label], exhaustive=True).labels == 0).all()

    with_background = base.segment(image, [CLASSES[label], "Background"], exhaustive=True)
    assert np.mean(with_background.labels == np.where(result.labels == 0, 0, 1)) > 0.999


def test_segment_uses_highest_scoring_synonym(base):
    image, labels, _ = draw_sample()
    result = base.segment(image, [("apple", "leaf", "plum"), "wall"])
    assert np.mean(result.labels == (labels == 0)) > 0.95


def test_paths_pil_images_arrays_and_directories_give_equal_labels(base, tmp_path):
    image = draw_sample()[0]
    Image.fromarray(image).save(path := tmp_path / "a.png")
    results = [base.segment(x, CLASSES) for x in (path, str(path), Image.open(path))]
    for result in (*results, *base.segment_many(tmp_path, CLASSES)):
        np.testing.assert_array_equal(result.labels, base.segment(image, CLASSES).labels)


@pytest.fixture(scope="module")
def predict_reference(model_with_domains):
    """Runs the family's functions on one image, without batching, routing or padded classes."""
    engine = model_with_domains.engine
    family, text = (
        engine.family,
        engine.encode_vocabulary(Vocabulary.of(CLASSES), exhaustive=False).text,
    )

    @jax.jit
    def forward(decoder, canvas):
        weights = Weights(engine.frozen, decoder)
        proposals = family.decode(weights, family.encode_image(engine.frozen, canvas).features)
        probabilities = family.classify(weights, proposals.embeddings, text)
        return Prediction(proposals.mask_logits, probabilities, *proposals[3:])

    def predict(decoder, image):
        prediction = jax.device_get(forward(decoder, family.prepare(image)))
        config = create_config("semantic", CLASSES, (), False)
        return postprocess(prediction, config, family.rules, image.shape[:2])

    return predict


@pytest.mark.parametrize("routing", [None, "paper"])
def test_mixed_batch_equals_single_images_and_reference(
    model_with_domains, predict_reference, routing, monkeypatch
):
    engine, domains = model_with_domains.engine, list(model_with_domains.domains.values())
    model = ovs_jax.Segmenter(engine, model_with_domains.base, domains, routing)
    images = [x for x in tiny.draw_mixed_images() if x.shape[0] < x.shape[1]]  # One canvas shape.
    batches, propose = [], engine.propose
    with device.target("cuda"), monkeypatch.context() as patch:  # A CPU runs batches of 1.
        patch.setattr(engine, "propose", lambda *x: batches.append(propose(*x)) or batches[-1])
        results = list(model.segment_many(images, CLASSES, batch_size=3))
    assert [len(np.unique(np.round(x.domain_weights, 1), axis=0)) for x in batches] == [3, 3, 3]

    for image, result in zip(images, results, strict=True):
        single = model.segment(image, CLASSES)
        assert single.weights == pytest.approx(result.weights, abs=1e-4)
        assert np.mean(single.labels == result.labels) >= 0.999

        decoder = model.base.decoder
        for name, weight in result.weights.items():
            delta = model.domains[name].delta
            decoder = jax.tree.map(lambda a, b, weight=weight: a + weight * b, decoder, delta)
        assert np.mean(predict_reference(decoder, image).labels == result.labels) >= 0.999


@pytest.mark.parametrize("task", ["semantic", "panoptic", "instance"])
def test_reordering_classes_only_permutes_labels(model_with_domains, task):
    order = np.array([2, 0, 3, 1])
    for image in tiny.draw_mixed_images()[:3]:
        first = model_with_domains.segment(image, CLASSES, task=task)
        second = model_with_domains.segment(image, [CLASSES[i] for i in order], task=task)
        np.testing.assert_array_equal(np.append(order, -1)[second.labels], first.labels)


def test_200_image_sizes_compile_at_most_7_proposal_programs(fixture_directory, compilations):
    model, rng = ovs_jax.load("tiny", dtype="float32"), np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log(16), np.log(200), (200, 2))).astype(int)
    canvas_sizes = [model.engine.family.size_for(*size) for size in sizes.tolist()]
    assert len(set(canvas_sizes)) <= 7

    # Each canvas size is one program, however many image sizes map to it. Two of them suffice.
    selected = [model.engine.family.size_for(*size) for size in [(3, 4), (1, 3)]]
    sizes = sizes[[size in selected for size in canvas_sizes]]
    images = [np.zeros((*size, 3), np.uint8) for size in sizes]
    shapes = [result.labels.shape for result in model.segment_many(images, CLASSES)]
    assert shapes == [tuple(size) for size in sizes]
    assert len(set(shapes)) > 20
    assert compilations.count("jit(propose_step)") == 2
    list(model.segment_many(images[:3], CLASSES[:2], task="panoptic", output_size=(31, 57)))
    assert compilations.count("jit(propose_step)") == 2


def test_second_model_loads_programs_and_text_embeddings_from_disk(
    base, private_cache, monkeypatch
):
    image = draw_sample()[0]
    expected = base.segment(image, CLASSES).labels
    assert any("propose" in path.name for path in (private_cache / "compiled").iterdir())
    reloaded, events = ovs_jax.load("tiny", dtype="float32"), []
    monkeypatch.setattr(reloaded.engine.family, "load_text_tower", None)
    monkeypatch.setattr(reloaded.engine.family, "decode", None)
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    np.testing.assert_array_equal(reloaded.segment(image, CLASSES).labels, expected)
    assert "/jax/compilation_cache/cache_hits" in events


def test_segment_many_copies_reused_input_buffer(base):
    frames = [draw_sample(seed=seed)[0] for seed in range(9)]

    def generate_frames(buffer):
        for frame in frames:
            buffer[:] = frame
            yield buffer

    results = base.segment_many(generate_frames(frames[0].copy()), CLASSES)
    for result, expected in zip(results, base.segment_many(frames, CLASSES), strict=True):
        np.testing.assert_array_equal(result.labels, expected.labels)


def test_segment_many_raises_for_unreadable_image_after_earlier_results(base, tmp_path):
    (unreadable := tmp_path / "unreadable.jpg").write_text("not an image")
    results = base.segment_many([draw_sample()[0], unreadable, draw_sample()[0]], CLASSES)
    assert next(results).labels.shape == (72, 96)
    with pytest.raises(UserError, match=r"unreadable\.jpg"):
        next(results)


@pytest.mark.parametrize(("extra_count", "unlabelled_value"), [(251, 255), (252, 65535)])
def test_save_writes_16_bit_labels_above_255_classes(base, tmp_path, extra_count, unlabelled_value):
    result = base.segment(draw_sample()[0], CLASSES[1:])
    vocabulary = result.vocabulary.of([*CLASSES, *map(str, range(extra_count))])
    dataclasses.replace(result, vocabulary=vocabulary).save(tmp_path / "v1.2")
    saved = np.asarray(Image.open(tmp_path / "v1.2.labels.png"))
    np.testing.assert_array_equal(
        saved, np.where(result.labels < 0, unlabelled_value, result.labels)
    )
    assert unlabelled_value in saved


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From pycocotools, with NumPy 2.
def test_save_writes_instance_masks(base, tmp_path):
    result = base.segment(draw_sample()[0], CLASSES[1:], task="instance", output_size=(50, 31))
    result.save(tmp_path / "a")
    saved = json.loads((tmp_path / "a.json").read_text())["segments"]
    assert len(saved) == 2
    for entry, segment in zip(saved, result.segments, strict=True):
        np.testing.assert_array_equal(rle.decode(entry["mask"]), segment.mask)
        assert entry["box"] == rle.toBbox(entry["mask"]).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "semantc"}, "Did you mean 'semantic'"),
        ({"output_size": (5,)}, r"\(height, width\)"),
        ({"output_size": (10**5, 10**5)}, "must have 1 to"),
        ({"batch_size": 0}, "batch_size is 0"),
    ],
)
def test_segment_many_rejects_invalid_arguments_eagerly(base, options, message):
    with pytest.raises(UserError, match=message):
        base.segment_many(["absent.jpg"], CLASSES, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "siglp"}, "Did you mean 'siglip'"),
        ({"dtype": "float16"}, "float32, bfloat16"),
        ({"routing": "papr"}, 'use "paper"'),
        ({"routing": {"nigth": 1.0}}, "Did you mean 'night'"),
        ({"routing": {"night": float("nan")}}, "from 0 to 1"),
        ({"checkpoint": __file__}, "no safetensors file"),
        ({"short_edge": 5}, "128 to 1536"),
        ({"name": "siglip"}, "learned on other weights"),
    ],
)
def test_load_rejects_invalid_arguments(domains, options, message):
    with pytest.raises(UserError, match=message):
        ovs_jax.load(**{"name": "tiny", "domains": domains} | options)


def test_load_checks_base_fingerprint_independently_of_dtype(base, domains, tmp_path):
    assert ovs_jax.load(domains=domains, dtype="bfloat16").base.fingerprint == base.base.fingerprint
    decoder = jax.tree.map(lambda x: x * 1.01, base.base.decoder)
    Checkpoint("tiny_v1", decoder, base.base.constants).save(path := tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="'night' was learned on other weights"):
        ovs_jax.load(checkpoint=path, domains=domains)


def test_resolve_preset_prefers_domain_version(fixture_directory, monkeypatch):
    monkeypatch.setitem(PRESETS, "tiny_v2", PRESETS["tiny_v1"])
    assert resolve_preset("tiny") == "tiny_v2"
    assert resolve_preset("tiny", "tiny_v1") == resolve_preset(None, "tiny_v1") == "tiny_v1"
    assert resolve_preset("tiny_v2", "tiny_v1") == "tiny_v2"
