import json

import numpy as np
import pytest
import tiny
from PIL import Image

from ovs_jax import UserError, open_dataset
from ovs_jax.data.augment import augment_random_crop
from ovs_jax.data.dataset import merge_vocabularies
from ovs_jax.data.sample import IGNORE, count_pixels_by_label, find_unique_values
from ovs_jax.data.vocabulary import Vocabulary


@pytest.fixture
def directory(tmp_path):
    return tiny.write_split(tmp_path / "day" / "train", "day", 3)


def create_label_writer(array):
    return lambda directory: Image.fromarray(np.uint8(array)).save(directory / "labels" / "00.png")


def remove_last_segment(directory):
    index = json.loads((directory / "panoptic.json").read_text())
    index["annotations"][0]["segments_info"].pop()
    (directory / "panoptic.json").write_text(json.dumps(index))


def test_dataset_round_trips_through_directory(directory):
    dataset = open_dataset(directory)
    image, labels, segments = tiny.draw_sample("day", np.random.default_rng(0))
    assert (len(dataset), dataset.vocabulary.things) == (3, {1, 2, 3})
    np.testing.assert_array_equal(dataset[0].image, image)
    np.testing.assert_array_equal(dataset[0].labels, labels)
    np.testing.assert_array_equal(dataset[0].segments, segments)

    create_palette_image = Image.fromarray(labels).convert("P")
    create_palette_image.putpalette([200, 10, 10, 10, 200, 10, 10, 10, 200, 90, 90, 0])
    create_palette_image.save(directory / "labels" / "00.png")
    np.testing.assert_array_equal(dataset[0].labels, labels)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda directory: (directory / "labels" / "01.png").unlink(), r"01\.png has no labels"),
        (lambda directory: (directory / "images" / "01.png").unlink(), r"01\.png has no image"),
        (lambda directory: (directory.parent / "classes.txt").unlink(), r"No classes\.txt"),
        (lambda directory: (directory / "images" / "00.png").write_text("?"), r"image .*00\.png"),
        (lambda directory: (directory / "panoptic.json").write_text("{}"), "panoptic format"),
        (create_label_writer(np.full((72, 96), 9)), r"00\.png holds the value 9"),
        (create_label_writer(np.zeros((5, 5))), "same size"),
        (create_label_writer(np.zeros((72, 96, 3)) + np.arange(3)), "holds colours"),
        (remove_last_segment, "holds segment 3"),
    ],
)
def test_corrupt_directory_raises_specific_error(directory, damage, message):
    damage(directory)
    with pytest.raises(UserError, match=message):
        open_dataset(directory)[0]


def test_ignoring_class_drops_name_and_pixels(directory):
    dataset = open_dataset(directory)
    remaining = dataset.ignore_classes(["Wall"])
    assert remaining.vocabulary == Vocabulary.of(["apple", "leaf", "plum"])
    np.testing.assert_array_equal(remaining[0].labels, dataset[0].labels - 1)
    np.testing.assert_array_equal(remaining[0].segments == 0, remaining[0].labels == IGNORE)
    with pytest.raises(UserError, match="Did you mean 'wall'"):
        dataset.ignore_classes(["wal"])


def test_merge_vocabularies_marks_foreign_classes_unlabelled(directory, tmp_path):
    night = open_dataset(tiny.write_split(tmp_path / "night" / "train", "night", 1))
    day, joined = merge_vocabularies([open_dataset(directory), night])
    assert day.vocabulary.names == ("wall", "apple", "leaf", "plum", "lamp")
    np.testing.assert_array_equal(joined[0].labels, np.array([5, 1, 4])[night[0].labels])
    assert joined[0].unlabelled == (0, 2, 3)


@pytest.mark.parametrize("seed", range(4))
def test_random_crop_keeps_labels_aligned(directory, seed):
    rng = np.random.default_rng(seed)
    view = augment_random_crop(open_dataset(directory)[0], rng, mirror=seed % 2 == 1, zoom=2)
    boxes = view.labels > 0
    np.testing.assert_array_equal(view.image[boxes].argmax(axis=-1), view.labels[boxes] - 1)


@pytest.mark.parametrize("seed", range(5))
def test_run_length_statistics_match_numpy(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(-1, 4, rng.integers(1, 9, 2)).repeat(seed + 1, axis=1)
    values, indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    np.testing.assert_equal(find_unique_values(labels), (values, indices))
    assert count_pixels_by_label(labels) == dict(zip(values, counts, strict=True))
