import numpy as np
import pytest
from drawn import name_pixels, put, read_pixel_names
from format_support import create_coco_index, write_mask_dataset

from ovs_jax import UserError, open_dataset
from ovs_jax.data.formats.tables import Table
from ovs_jax.data.renaming import match_classes
from ovs_jax.data.vocabulary import Vocabulary


def test_classes_file_is_matched_by_id(tmp_path):
    put(tmp_path / "a.jpg")
    put(tmp_path / "a.json", create_coco_index())
    given = Vocabulary.read(put(tmp_path / "names.txt", "90: lion\n3: wolf"))
    np.testing.assert_array_equal(
        read_pixel_names(open_dataset(tmp_path, classes=given)),
        name_pixels("background", "lion", "wolf"),
    )
    with pytest.raises(UserError, match="has the id 3"):
        open_dataset(tmp_path, classes=Vocabulary.read(put(tmp_path / "names.txt", "1: a\n2: b")))


@pytest.mark.parametrize("seed", range(6))
def test_reordered_names_keep_their_pixels(tmp_path, seed):
    classes = [("background",), ("kitten", "cat"), ("DOG", "puppy")]
    shuffled = [classes[i] for i in np.random.default_rng(seed).permutation(3)]
    put(tmp_path / "coco/a.jpg")
    put(tmp_path / "coco/a.json", create_coco_index())
    for directory in (write_mask_dataset(tmp_path / "masks"), tmp_path / "coco"):
        for given in (shuffled, [x for x in shuffled if x != classes[0]]):
            actual = read_pixel_names(open_dataset(directory, classes=given))
            np.testing.assert_array_equal(actual, name_pixels("background", "kitten", "DOG"))


def test_partly_reordered_names_are_rejected(tmp_path):
    with pytest.raises(UserError, match=r"has 'dog' where .* has 'cat'"):
        open_dataset(write_mask_dataset(tmp_path), classes=["background", "dog", "kitten"])
    with pytest.raises(UserError, match="is another class"):
        match_classes(
            "", Vocabulary.of(["stair", "stairs", "a"]), (), Vocabulary.of(["stairs", "stair", "b"])
        )
    renamed = open_dataset(tmp_path, classes=["floor", "kitten", "dog"])
    np.testing.assert_array_equal(read_pixel_names(renamed), name_pixels("floor", "kitten", "dog"))


def test_fcclip_lists_rename_benchmarks_in_order(samples):
    tables = {
        **{
            x: Table.load_shipped(x)
            for x in ("ade20k_150", "ade20k_847", "cityscapes", "coco_stuff")
        },
        **{f"pascal_ctx_{n}": Table.load_shipped(f"pascal_context_{n}") for n in (59, 459)},
        "mapillary_vistas": Table.load_shipped("mapillary"),
        "pascal_voc_21": Table.load_shipped("voc"),
        "coco_panoptic": open_dataset(samples / "coco_panoptic"),
    }
    for name, table in tables.items():
        given = Vocabulary.read(samples.parent / f"vocabularies/fcclip/{name}_with_prompt_eng.txt")
        assert match_classes(name, table.vocabulary, (), given) == list(given.classes)


@pytest.mark.parametrize(
    "names",
    [
        ("stop-sign", "traffic-light"),
        ("StopSign", "TrafficLight"),
        ("stop signs", "traffic lights"),
    ],
)
def test_reordered_names_match_despite_punctuation_and_plural(tmp_path, names):
    write_mask_dataset(tmp_path, classes="\n".join(["background", *names]))
    dataset = open_dataset(tmp_path, classes=["traffic light", "stop sign"])
    assert dataset.vocabulary.names == ("background", "stop sign", "traffic light")


@pytest.mark.parametrize(
    "names", [("stair", "stairs"), ("c", "c++"), ("bottle, glass", "apple, red")]
)
def test_reordered_similar_names_keep_their_index(names):
    given = Vocabulary.of([name.split(", ") for name in reversed(names)])
    assert match_classes("", Vocabulary.of(names), (), given) == list(given.classes[::-1])


@pytest.mark.parametrize("table", ["classes.txt", "notes.txt"])
def test_void_in_numbered_classes_file_is_ignored(tmp_path, table):
    write_mask_dataset(tmp_path, classes="0: void\n1: cat\n2: dog", table=table)
    dataset = open_dataset(tmp_path, classes=Vocabulary.read(tmp_path / table))
    np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels("", "cat", "dog"))
