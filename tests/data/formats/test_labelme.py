import base64
import io

import numpy as np
import pytest
from drawn import LABELS, name_pixels, put, read_pixel_names
from format_support import EXPECTED_NAMES, assert_rejected, write_files
from PIL import Image

from ovs_jax import UserError, open_dataset
from ovs_jax.data.checks import check_dataset


def encode_base64_png(array):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_labelme_names_may_contain_commas(tmp_path):
    names = "bottle, glass", "bottle, plastic"
    boxes = [[3, 2], [8, 5]], [[10, 7], [14, 10]]
    shapes = [
        {"label": name, "points": box, "shape_type": "rectangle"}
        for name, box in zip(names, boxes, strict=True)
    ]
    put(tmp_path / "json/a.jpg")
    put(tmp_path / "json/a.json", {"shapes": shapes})
    put(tmp_path / "json/labels.txt", "\n".join(["__ignore__", "_background_", *names]))
    put(tmp_path / "voc/JPEGImages/a.jpg")
    put(tmp_path / "voc/SegmentationClass/a.npy", "")
    put(tmp_path / "voc/SegmentationClassPNG/a.png", LABELS)
    put(tmp_path / "voc/class_names.txt", "\n".join(["_background_", *names]))
    for directory in tmp_path.iterdir():
        np.testing.assert_array_equal(
            read_pixel_names(open_dataset(directory)), name_pixels("background", *names)
        )


def test_labelme_splits_are_separate_and_share_classes(tmp_path):
    for directory, label in (
        ("batch1", "ant"),
        ("batch2", "ant"),
        ("train", "ant"),
        ("val", "cat"),
    ):
        put(tmp_path / directory / "a.jpg")
        put(
            tmp_path / directory / "a.json",
            {"shapes": [{"label": label, "points": [[0, 0], [9, 0], [9, 9]]}]},
        )
    val = open_dataset(tmp_path)
    assert (len(val), val.vocabulary.names) == (1, ("ant", "cat", "background"))
    assert len(open_dataset(tmp_path, split="")) == 2
    assert_rejected(tmp_path, "has 2 classes, but was given 3 names", classes=["a", "b", "c"])
    put(tmp_path / "val/a.json", {"shapes": [{"label": 1}]})
    assert_rejected(tmp_path, r"a\.json is not in Labelme's format")


def test_labelme_reads_external_and_embedded_images_and_masks(tmp_path):
    corners = {"label": "Cat ", "points": [[8, 5], [3, 2]], "shape_type": "rectangle"}
    painted = {"label": "dog", "points": [[10, 7], [14, 10]], "shape_type": "mask"}
    shapes = [corners, painted | {"mask": encode_base64_png(np.ones((4, 5), np.uint8))}]
    put(tmp_path / "a.jpg")
    put(tmp_path / "not yet.jpg")
    put(tmp_path / "a.json", {"shapes": shapes, "imagePath": "..\\old name.jpg"})
    shapes[0] = {"label": "cat", "points": [[3, 2], [8, 2], [8, 5], [3, 5]]}
    put(
        tmp_path / "b.json",
        {"shapes": shapes, "imagePath": "b.png", "imageData": encode_base64_png(LABELS)},
    )
    dataset = check_dataset(open_dataset(tmp_path))
    for index in range(2):
        np.testing.assert_array_equal(read_pixel_names(dataset, index), EXPECTED_NAMES)
    assert "skipped: not yet.jpg" in dataset.notes[-1]
    put(tmp_path / "labels.txt", "__ignore__\n_background_\ncat")
    with pytest.raises(UserError, match=r"a\.json has the label 'dog'"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("names", [["1_cat", "2_dog"], ["label", "dog"], ["dog", "type:1"]])
def test_labelme_names_in_use_are_not_ids_or_headings(tmp_path, names):
    shapes = [{"label": name, "points": [[0, 0], [9, 0], [9, 9]]} for name in names]
    write_files(
        tmp_path, {"a.jpg": None, "a.json": {"shapes": shapes}, "labels.txt": "\n".join(names)}
    )
    assert open_dataset(tmp_path).vocabulary.names == (*names, "background")


@pytest.mark.parametrize("kind", ["polygon", "points"])
def test_labelme_shape_without_area_is_neither_class_nor_instance(tmp_path, kind):
    shapes = [
        {"label": "cat", "points": [[3, 2], [8, 2], [8, 5], [3, 5]]},
        {"label": "click", "points": [[1, 1], [2, 2]], "shape_type": kind},
    ]
    dataset = open_dataset(write_files(tmp_path, {"a.jpg": None, "a.json": {"shapes": shapes}}))
    assert dataset.vocabulary.names == ("cat", "background")
    assert [x.shape.area for x in dataset[0].instances()] == [24]
    assert "no area are skipped: a.json" in dataset.notes[0]
