"""Closed-form adaptation, on the tiny preset."""

import dataclasses
import shutil

import jax
import numpy as np
import pytest
import tiny
from PIL import Image

import ovs_jax
from ovs_jax import Domain, UserError
from ovs_jax.cli import main
from ovs_jax.core import device
from ovs_jax.core.distributed import sharding
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.opening import open_dataset
from ovs_jax.data.reader import Reader
from ovs_jax.data.shots import select_shots
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.training.closed_form import statistics

FIXED_SETTINGS = {
    "ridge": {"strength": 8, "damping": 0.01},
    "mada": {"mu1": 30, "penalty": 0.1, "alpha": 2},
}


def create_model(base, *domains, routing=None):
    return ovs_jax.Segmenter(base.engine, base.base, domains, routing)


def write_relabelled_dataset(source, directory, label_table, classes):
    shutil.copytree(source / "images", directory / "images")
    (directory / "labels").mkdir()
    (directory / "classes.txt").write_text("\n".join(classes))
    for path in (source / "labels").iterdir():
        ids = np.array(label_table, np.uint8)[np.asarray(Image.open(path))]
        Image.fromarray(ids).save(directory / "labels" / path.name)
    return directory


@pytest.fixture(scope="module")
def snow_domain(base, fixture_directory):
    return base.adapt(fixture_directory / "snow" / "train")


@pytest.fixture(scope="module")
def single_class_dataset(fixture_directory, tmp_path_factory):
    source, directory = fixture_directory / "snow" / "train", tmp_path_factory.mktemp("sledge")
    write_relabelled_dataset(source, directory, [0, 0, 1], ["background", "sledge"])
    return open_dataset(directory)


def test_adapt_improves_only_its_domain_and_reports_accurate_scores(
    base, snow_domain, fixture_directory
):
    model, val_directory = create_model(base, snow_domain), fixture_directory / "snow" / "val"
    before, after = (x.evaluate(val_directory)["miou"] for x in (base, model))
    assert after > before + 30
    assert snow_domain.report["left_out"] == snow_domain.report["images"] == 20
    assert snow_domain.report["miou_before"] == pytest.approx(
        base.evaluate(fixture_directory / "snow" / "train")["miou"], abs=3
    )
    assert snow_domain.report["miou_after"] == pytest.approx(after, abs=10)
    assert (
        model.evaluate(fixture_directory / "day" / "val")["miou"]
        == base.evaluate(fixture_directory / "day" / "val")["miou"]
    )


@pytest.mark.parametrize("method", FIXED_SETTINGS)
@pytest.mark.parametrize("shots", [1, 5])
def test_adapt_with_few_shots_does_not_reduce_miou(base, fixture_directory, method, shots):
    for name in ("day", "night"):
        domain = base.adapt(fixture_directory / name / "train", shots=shots, method=method)
        assert domain.report["left_out"] == (shots if shots > 1 else 0)
        before, after = (
            x.evaluate(fixture_directory / name / "val") for x in (base, create_model(base, domain))
        )
        assert after["miou"] > before["miou"] - 0.5


def test_adapt_fits_no_projection_to_label_noise(base, fixture_directory, tmp_path):
    source, rng = fixture_directory / "day" / "train", np.random.default_rng(0)
    directory = write_relabelled_dataset(source, tmp_path, range(4), tiny.CLASSES)
    for path in (directory / "labels").iterdir():  # Replaces 30 % of the labels with noise.
        ids = np.asarray(Image.open(path))
        Image.fromarray(np.where(rng.random(ids.shape) < 0.3, ids[::-1, ::-1], ids)).save(path)
    domain = base.adapt(directory, method="mada", penalty=1000)
    assert (domain.projection, domain.report["settings"]) == (None, {})
    assert domain.report["miou_after"] == domain.report["miou_before"]
    assert base.adapt(directory, method="mada", penalty=1000, mu1=1).projection is not None


@pytest.mark.parametrize("method", FIXED_SETTINGS)
def test_incremental_adapt_matches_single_run(base, fixture_directory, tmp_path, method):
    dataset = open_dataset(fixture_directory / "night" / "train")
    single_run = base.adapt(dataset, method=method, **FIXED_SETTINGS[method])
    first = base.adapt(dataset.select(range(12)), method=method, **FIXED_SETTINGS[method]).save(
        tmp_path / "a"
    )
    # The later images list the classes in another order.
    directory = write_relabelled_dataset(
        fixture_directory / "night" / "train",
        tmp_path / "b",
        [2, 1, 0],
        [*tiny.DATASETS["night"]][::-1],
    )
    second = base.adapt(open_dataset(directory).select(range(12, 19)), on=first)
    third = base.adapt(dataset.select([19]), on=second)
    assert (third.report["images"], third.report["settings"]) == (20, FIXED_SETTINGS[method])
    assert len(third.embeddings.image) == 20
    scale = np.abs(single_run.projection.compute_matrix()).max()
    np.testing.assert_allclose(
        third.projection.compute_matrix(), single_run.projection.compute_matrix(), atol=1e-3 * scale
    )


def test_adapt_reselects_settings_only_after_image_count_doubles(
    base, snow_domain, fixture_directory
):
    extended = base.adapt(fixture_directory / "snow" / "val", on=snow_domain)
    assert extended.report["settings"] == snow_domain.report["settings"]
    assert extended.report["miou_before"] == pytest.approx(
        create_model(base, snow_domain).evaluate(fixture_directory / "snow" / "val")["miou"], abs=6
    )
    one_shot = base.adapt(fixture_directory / "snow" / "val", shots=1)
    reselected = base.adapt(fixture_directory / "snow" / "train", on=one_shot)
    assert reselected.report["settings"]["strength"] > one_shot.report["settings"]["strength"]


def test_adapt_adds_new_classes_to_domain(base, snow_domain, fixture_directory):
    model = create_model(base, base.adapt(fixture_directory / "night" / "train", on=snow_domain))
    for name in ("snow", "night"):
        val_directory = fixture_directory / name / "val"
        assert model.evaluate(val_directory)["miou"] > base.evaluate(val_directory)["miou"] + 10


def test_adapt_rejects_incompatible_statistics(base, snow_domain, fixture_directory):
    with pytest.raises(UserError, match="accumulated with method ridge"):
        base.adapt(fixture_directory / "snow" / "val", on=snow_domain, method="mada")
    previous = base.adapt(fixture_directory / "snow" / "val", method="mada")
    with pytest.raises(UserError, match=r"accumulated with alpha 1\.0"):
        base.adapt(fixture_directory / "snow" / "val", on=previous, alpha=2)


def test_adapt_keeps_finetuned_delta(base, model_with_domains, fixture_directory, tmp_path):
    swapped = [
        write_relabelled_dataset(
            fixture_directory / "snow" / x, tmp_path / x, [0, 2, 1], tiny.DATASETS["snow"]
        )
        for x in ("train", "val")
    ]
    finetuned = model_with_domains.domains["snow"]
    combined = Domain.load(
        base.adapt(swapped[0], on=finetuned, strength=40).save(tmp_path / "both")
    )
    jax.tree.map(np.testing.assert_array_equal, combined.delta, finetuned.delta)
    assert model_with_domains.evaluate(swapped[1])["miou"] < 40
    assert create_model(base, combined).evaluate(swapped[1])["miou"] > 75


def test_mixed_batch_matches_single_images_with_fixed_weights(
    base, snow_domain, domains, monkeypatch
):
    model, rng = create_model(base, snow_domain, Domain.load(domains[0])), np.random.default_rng(5)
    images = [tiny.draw_sample(name, rng)[0] for name in ("snow", "day", "night", "snow")]
    classes, image_counts, stack_batch = list(tiny.DATASETS["snow"]), [], sharding.stack_batch

    def record_and_stack(samples, *arguments):
        image_counts.append(len(samples))
        return stack_batch(samples, *arguments)

    monkeypatch.setattr(sharding, "stack_batch", record_and_stack)
    with device.target("cuda"):  # On a CPU, the batch size is the number of devices.
        results = list(model.segment_many(images, classes, batch_size=4))
    assert image_counts == [4]
    weights = [[round(x) for x in result.weights.values()] for result in results]
    assert weights == [[1, 0], [0, 0], [0, 1], [1, 0]]
    for image, result in zip(images, results, strict=True):
        fixed_model = create_model(base, *model.domains.values(), routing=result.weights)
        assert np.mean(fixed_model.segment(image, classes).labels == result.labels) > 0.999


def test_adapt_to_single_class_adds_no_false_positives(base, single_class_dataset):
    model, rng = create_model(base, base.adapt(single_class_dataset)), np.random.default_rng(7)
    samples = [tiny.draw_sample("snow", rng) for _ in range(12)]
    target_masks = np.stack([labels == 2 for _, labels, _ in samples])
    before, after = (
        np.stack([x.segment(image, "sledge").labels == 0 for image, *_ in samples])
        for x in (base, model)
    )
    iou_before, iou_after = (
        (x & target_masks).sum() / (x | target_masks).sum() for x in (before, after)
    )
    assert iou_after > iou_before + 0.3
    is_negative = ~target_masks.any(axis=(1, 2))
    assert is_negative.any()
    assert after[is_negative].mean() <= max(before[is_negative].mean(), 0.005)


def test_adapt_gates_projection_if_images_are_mostly_positive(
    base, single_class_dataset, tmp_path, caplog
):
    dataset = single_class_dataset
    positives = dataset.select(
        i for i, reader in enumerate(dataset.readers) if reader.labels().any()
    )
    negatives = [reader for reader in dataset.readers if not reader.labels().any()]
    mixed = dataclasses.replace(dataset, readers=(*positives.readers, *negatives * 4))
    first, balanced = (base.adapt(x) for x in (positives, mixed))
    assert first.report["settings"]["strength"] <= 4
    assert len(first.projection.presence.reference_scores) == len(positives)
    assert balanced.projection.presence is None
    saved = Domain.load(first.save(tmp_path / "domain"))
    jax.tree.map(np.testing.assert_array_equal, saved.projection, first.projection)
    gate = base.adapt(positives.select([0]), on=saved).projection.presence
    assert len(gate.reference_scores) == len(positives) + 1
    assert "lack it" in caplog.text

    # Negative images cannot validate the settings, so those of `on` are inherited.
    extended = base.adapt(dataclasses.replace(dataset, readers=tuple(negatives * 8)), on=first)
    assert extended.report["images"] > 2 * first.report["images"]
    assert extended.report["settings"] == first.report["settings"]


@pytest.mark.parametrize("method", FIXED_SETTINGS)
@pytest.mark.parametrize("shots", [None, 2])
@pytest.mark.parametrize("label_table", [[255, 255, 255], [0, 0, 255]])
def test_adapt_rejects_dataset_without_foreground_labels(
    base, fixture_directory, tmp_path, method, shots, label_table
):
    directory = write_relabelled_dataset(
        fixture_directory / "snow" / "val", tmp_path, label_table, ["background", "plum", "sledge"]
    )
    with pytest.raises(UserError, match="no labelled pixel"):
        base.adapt(directory, method=method, shots=shots)


def test_adapt_rejects_single_class(base, fixture_directory, tmp_path):
    directory = write_relabelled_dataset(
        fixture_directory / "snow" / "train", tmp_path, [255, 255, 1], ["plum", "sledge"]
    )
    with pytest.raises(UserError, match="has labels for 1 class"):
        base.adapt(directory)


def test_adapt_validates_on_all_labelled_images_among_unlabelled_ones(
    base, fixture_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(statistics, "_MAX_SAMPLE_COUNT", 8)  # Of 26 images, 6 of them labelled.
    directory = write_relabelled_dataset(
        fixture_directory / "snow" / "train", tmp_path, [255] * 3, tiny.DATASETS["snow"]
    )
    labelled = open_dataset(fixture_directory / "snow" / "val")
    readers = open_dataset(directory).readers + labelled.readers
    report = base.adapt(dataclasses.replace(labelled, readers=readers)).report
    assert report["images"] == report["left_out"] == 6


@pytest.mark.parametrize("method", FIXED_SETTINGS)
def test_adapt_supports_more_classes_than_dimensions(base, fixture_directory, tmp_path, method):
    extra = [f"{a}{b}" for a in "abcdef" for b in "uvwxyz"]
    directory = write_relabelled_dataset(
        fixture_directory / "snow" / "train", tmp_path, range(3), [*tiny.DATASETS["snow"], *extra]
    )
    domain = base.adapt(directory, method=method)
    assert domain.report["no_example"] == extra
    assert (
        create_model(base, domain).evaluate(directory)["miou"] >= base.evaluate(directory)["miou"]
    )


@pytest.mark.parametrize("seed", range(10))
def test_select_shots_covers_classes_and_is_deterministic(seed):
    rng = np.random.default_rng(seed)
    labels = [rng.choice(8, (1, 2), p=[0.44, 0.44, *[0.02] * 6]) for _ in range(60)]
    labels[3] = np.full((1, 2), -1)
    readers = tuple(
        Reader(None, None, id=i, present_labels=frozenset(x.ravel()) - {-1})
        for i, x in enumerate(labels)
    )
    dataset = Dataset("drawn", Vocabulary.of(list("abcdefgh")), readers)
    present = set(np.unique(labels)) - {-1}

    def select_ids(count, seed):
        return {reader.id for reader in select_shots(dataset, count, seed).readers}

    selected = select_ids(len(present), seed)
    assert set(np.unique([labels[i] for i in selected])) == present
    assert selected < select_ids(20, seed) != select_ids(20, seed + 1)
    assert select_ids(100, seed) == set(range(60)) - {3}


def test_adapt_command_prints_scores_and_saves_complete_domain(
    base, fixture_directory, tmp_path, capsys
):
    command = ["adapt", str(fixture_directory / "snow" / "train"), "--out", str(tmp_path / "ski")]
    command += ["--model", "tiny", "--dtype", "float32", "--shots", "8", "--seed", "3"]
    assert main([*command, "--damping", "0.01"]) == 0
    expected = base.adapt(fixture_directory / "snow" / "train", shots=8, seed=3, damping=0.01)
    scores = "{miou_before:.1f} before, {miou_after:.1f} after"
    assert scores.format(**expected.report) in capsys.readouterr().out
    assert expected.report["left_out"] == 8
    saved = Domain.load(tmp_path / "ski")
    assert saved.report == expected.report
    jax.tree.map(
        np.testing.assert_array_equal,
        (saved.projection, saved.statistics),
        (expected.projection, expected.statistics),
    )
    assert not any(
        str(tmp_path).encode() in x.read_bytes() for x in tmp_path.rglob("*.*") if x.is_file()
    )
    data, output = str(fixture_directory / "snow" / "val"), str(tmp_path / "more")
    # Without --model, the domain specifies the model.
    assert main(["adapt", data, "--on", str(tmp_path / "ski"), "--out", output]) == 0
    assert Domain.load(tmp_path / "more").report["images"] == 14
    assert main([*command, "--overwrite", "--mu1", "20"]) == 1
    assert "Unknown setting of ridge: 'mu1'" in capsys.readouterr().err
