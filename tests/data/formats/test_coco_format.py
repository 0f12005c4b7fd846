import numpy as np
import pytest
from drawn import LABELS, SIZE, name_pixels, put, read_pixel_names
from format_support import CAT, EXPECTED_NAMES, assert_rejected, create_coco_index
from pycocotools import mask as rle

from ovs_jax import UserError, open_dataset
from ovs_jax.data.checks import check_dataset


def encode_rle(mask):
    return {
        "size": SIZE,
        "counts": rle.encode(np.asfortranarray(mask, np.uint8))["counts"].decode(),
    }


def test_coco_stale_path_among_valid_ones(tmp_path):
    names = ["a.jpg", "D:\\old\\images\\b.jpg", "/home/me/x/c.jpg"]
    expected = [put(tmp_path / "images" / name) for name in ("a.jpg", "b.jpg", "x/c.jpg")]
    images = [{"id": 7 + i, "file_name": name} for i, name in enumerate(names)]
    put(tmp_path / "a.json", create_coco_index(images=images))
    assert [x.image for x in open_dataset(tmp_path).readers] == expected
    images[2]["file_name"] = "y/c.jpg"
    with pytest.raises(UserError, match=r"y/c\.jpg, which is missing"):
        open_dataset(put(tmp_path / "a.json", create_coco_index(images=images)))


@pytest.mark.parametrize("pattern", ["{}/images", "{}_images", "images/{}"])
@pytest.mark.parametrize("other", ["val", "holdout"])
def test_coco_split_does_not_use_images_of_other_splits(tmp_path, pattern, other):
    for split in ("train", other):
        put(tmp_path / f"annotations/{split}.json", create_coco_index())
        image = put(tmp_path / pattern.format(split) / "a.jpg")
    index = tmp_path / f"annotations/{other}.json"
    assert open_dataset(index).readers[0].image == image
    image.unlink()
    assert_rejected(index, "is missing")


def test_coco_does_not_use_masks_or_previews_as_images(tmp_path):
    put(tmp_path / "a.json", create_coco_index("a.png"))
    put(tmp_path / "Masks/a.png")
    assert_rejected(tmp_path, "is missing")
    assert put(tmp_path / "labeled/a.png") == open_dataset(tmp_path).readers[0].image
    put(tmp_path / "preview/a.png")
    assert_rejected(tmp_path, "could be those in")


def test_coco_foreign_paths_match_by_suffix(tmp_path):
    images = [{"id": 7 + i, "file_name": f"C:\\d\\{x}\\a.jpg"} for i, x in enumerate("xy")]
    put(tmp_path / "a.json", create_coco_index(images=images))
    images = [put(tmp_path / "images" / x / "a.jpg") for x in "xy"]
    assert [x.image for x in open_dataset(tmp_path).readers] == images


@pytest.mark.parametrize(
    "cat",
    [
        {},
        {"segmentation": CAT},
        {"segmentation": [[3, 2], [9, 2], [9, 6], [3, 6]]},
        {"segmentation": [], "bbox": [9, 6, -6, -4]},
        {"segmentation": [[3, 2, 5, 2, 5, 6, 3, 6], [5, 2, 9, 2, 9, 6, 5, 6], [1, 1, 9, 9]]},
        {"segmentation": encode_rle(LABELS == 1), "iscrowd": 1},
        {"segmentation": {"size": SIZE, "counts": [38, *[4, 8] * 5, 4, 90]}},
        {"segmentation": [], "bbox": [3, 2, 6, 4]},
    ],
)
def test_coco_reads_polygons_runs_and_sparse_ids(tmp_path, cat):
    put(tmp_path / "a.jpg")
    dataset = open_dataset(put(tmp_path / "labels.json", create_coco_index(cat=cat)))
    np.testing.assert_array_equal(read_pixel_names(dataset), EXPECTED_NAMES)
    assert dataset.category_ids == (3, 90, None)
    crowds = {x.shape.label: x.crowd for x in dataset[0].instances()}
    assert crowds == {0: False, 1: "iscrowd" in cat}


@pytest.mark.parametrize(
    ("index", "image", "name"),
    [
        ("annotations/instances_val2017.json", "val2017/a.jpg", "a.jpg"),
        ("annotations/instances_Val.json", "images/Val/a.jpg", "a.jpg"),
        ("result.json", "images/a.jpg", "C:\\Users\\me\\upload\\a.jpg"),
        ("labels.json", "data/2024/a.JPG", "2024/a.jpg"),
    ],
)
def test_coco_finds_image_directory(tmp_path, index, image, name):
    put(tmp_path / index, create_coco_index(name))
    if "annotations" in index:
        put(tmp_path / image.replace("val", "train").replace("Val", "Train"))
    assert (
        open_dataset(put(tmp_path / image).parents[image.count("/")]).readers[0].image
        == tmp_path / image
    )


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (create_coco_index("b.jpg"), r"b\.jpg, which is missing"),
        (create_coco_index(cat={"category_id": 5}), "lacks the category 5"),
        (create_coco_index(cat={"image_id": 8}), "annotates unlisted image 8"),
        (create_coco_index(cat={"segmentation": [[0, 0, 1e12, 0, 5, 5]]}), "far outside"),
        (
            create_coco_index(cat={"segmentation": {"size": SIZE, "counts": [5, 5]}}),
            "do not add up",
        ),
        (
            create_coco_index(cat={"segmentation": encode_rle(LABELS == 1) | {"size": [3, 3]}}),
            r"mask is \[3, 3\]",
        ),
        (
            create_coco_index(images=[{"id": 7, "file_name": "a.jpg", "height": 24, "width": 32}]),
            "24 x 32",
        ),
        (
            create_coco_index(
                annotations=[{"image_id": 7, "category_id": 3, "bbox": [1, 1, 2, 2]}]
            ),
            "only boxes",
        ),
        (create_coco_index(categories=[{"id": 3}]), "lacks 'name'"),
        (create_coco_index(categories=[{"id": 3, "name": None}]), "must be a name"),
        ('{"images": [], "annotations": [', "not in COCO's format"),
    ],
)
def test_coco_rejects_invalid_index(tmp_path, index, message):
    put(tmp_path / "a.jpg")
    put(tmp_path / "a.json", index)
    with pytest.raises(UserError, match=message):
        check_dataset(open_dataset(tmp_path))


@pytest.mark.parametrize(
    "cat",
    [
        {"segmentation": [[3, 2, 9, 6]], "bbox": [3, 2, 6, 4]},
        {"segmentation": [[9, 6, 3, 2]]},
        {"segmentation": [], "bbox": [4, 1, 4, 6], "attributes": {"rotation": 90}},
    ],
)
def test_coco_two_point_and_rotated_boxes(tmp_path, cat):
    put(tmp_path / "a.jpg")
    put(tmp_path / "a.json", create_coco_index(cat=cat))
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path)), EXPECTED_NAMES)


def test_image_in_two_entries_is_rejected(tmp_path):
    put(tmp_path / "a.jpg")
    put(
        tmp_path / "a.json",
        create_coco_index(images=[{"id": i, "file_name": "a.jpg"} for i in (7, 7)]),
    )
    assert len(open_dataset(tmp_path)) == 1
    put(
        tmp_path / "a.json",
        create_coco_index(images=[{"id": i, "file_name": "a.jpg"} for i in (7, 8)]),
    )
    with pytest.raises(UserError, match="in 2 separate entries"):
        open_dataset(tmp_path)


def test_coco_ignore_flag_marks_ignored_pixels(tmp_path):
    put(tmp_path / "a.jpg")
    dataset = open_dataset(put(tmp_path / "a.json", create_coco_index(cat={"ignore": 1})))
    np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels("background", "", "dog"))
