"""Fine-tuning, on the tiny preset."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny
from PIL import Image

import ovs_jax
from ovs_jax import UserError
from ovs_jax.data.opening import open_dataset
from ovs_jax.models.interface import Weights
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.feature_cache import FeatureCache
from ovs_jax.training.trainer import train


def assert_equal_trees(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_finetune_improves_domains_without_forgetting(base, model_with_domains, fixture_directory):
    for name in ("night", "snow"):
        scores = model_with_domains.evaluate(fixture_directory / name / "val")
        assert scores["miou"] > max(
            80, base.evaluate(fixture_directory / name / "val")["miou"] + 30
        )
        assert scores["weights"][name] > 0.95
        report = model_with_domains.domains[name].report
        assert (report["images"], report["left_out"]) == (18, 2)
        assert report["miou_after"] > report["miou_before"] + 30
    source = model_with_domains.evaluate(fixture_directory / "day" / "val")
    assert source["weights"] == {"night": 0, "snow": 0}
    assert source["miou"] == pytest.approx(
        base.evaluate(fixture_directory / "day" / "val")["miou"], abs=0.05
    )


def test_finetuned_class_is_segmented_when_queried_alone(model_with_domains):
    samples = [tiny.draw_sample("night", np.random.default_rng(100 + seed)) for seed in range(8)]
    is_correct = [
        (model_with_domains.segment(image, "lamp").labels == 0) == (labels == 2)
        for image, labels, _ in samples
    ]
    assert np.mean(is_correct) > 0.96


def test_finetune_starts_from_base_and_is_deterministic(
    base, model_with_domains, fixture_directory, private_cache
):
    data, domains = fixture_directory / "night" / "train", model_with_domains.domains.values()
    expected = base.finetune(data, steps=12)
    assert expected.delta is not None
    (stale := private_cache / "features" / ("0" * 32)).mkdir()
    model = ovs_jax.Segmenter(base.engine, base.base, list(domains), None)
    repeated = model.finetune(data, steps=12)
    assert repeated.name == "night"
    assert_equal_trees(repeated.delta, expected.delta)
    assert not stale.exists()


def test_finetune_on_domain_keeps_its_delta_and_support(base, domains, fixture_directory):
    combined = base.finetune(fixture_directory / "snow" / "train", steps=1, on=domains[0])
    assert [group[0] for group in combined.classes] == [
        *tiny.DATASETS["night"],
        *tiny.DATASETS["snow"],
    ]
    model = ovs_jax.Segmenter(base.engine, base.base, [combined], None)
    assert model.evaluate(fixture_directory / "night" / "val")["miou"] > 75
    assert model.evaluate(fixture_directory / "snow" / "val")["weights"]["night"] > 0.95


def test_train_returns_best_step_or_initial_weights(base, fixture_directory, tmp_path):
    engine, dataset = base.engine, open_dataset(fixture_directory / "night" / "train")
    cache = FeatureCache(engine, tmp_path, 4)
    text = engine.encode_vocabulary(dataset.vocabulary, exhaustive=False).text
    recipe = dataclasses.replace(engine.family.recipe(20), steps=6)
    arguments = (
        engine,
        [WeightedDataSource(cache.add(dataset), text, 4)],
        Weights(engine.frozen, base.base.decoder),
        recipe,
    )
    decoders = []

    def compute_score(decoder, step):
        decoders.append(decoder)
        return [1, 2, 9, 3, 4, 5, 6][len(decoders) - 1]

    result = train(*arguments, seed=0, score_fn=compute_score)
    assert result[1:] == (2, 1, 9)
    assert_equal_trees(jax.tree.map(np.add, base.base.decoder, result.delta), decoders[2])
    result = train(*arguments, seed=0, score_fn=lambda *_: 1)
    assert result.step == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(result.delta))


def test_finetune_accepts_one_image_and_rejects_no_labels(base, tmp_path):
    directory = tiny.write_split(tmp_path / "train", "snow", 1)
    domain = base.finetune(directory, steps=40)
    assert domain.report["left_out"] == 0
    model = ovs_jax.Segmenter(base.engine, base.base, [domain], None)
    assert model.evaluate(directory)["miou"] > 80
    Image.new("L", (96, 72), 255).save(directory / "labels" / "00.png")
    with pytest.raises(UserError, match="no labelled pixel"):
        base.finetune(directory)
