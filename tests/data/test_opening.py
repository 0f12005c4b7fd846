import shutil

import numpy as np
import pytest
from drawn import LABELS, name_pixels, put, read_pixel_names
from format_support import (
    CLASS_LIST,
    EXPECTED_NAMES,
    NAMES,
    YOLO_ROWS,
    assert_rejected,
    create_coco_index,
    write_files,
    write_mask_dataset,
)

from ovs_jax import UserError, inspect, open_dataset


@pytest.mark.parametrize(
    "files",
    [
        {
            "images/default/a.jpg": None,
            "labels/default/a.txt": YOLO_ROWS,
            "classes.txt": "cat\ndog",
        },
        {
            "images/day/a.jpg": None,
            "labels/day/a.txt": YOLO_ROWS,
            "data.yaml": "path: .\nday: day.txt\nnames: [cat, dog]",
            "day.txt": "data/images/day/a.jpg\ndata/images/day/a.jpg",
        },
        {"Images/A.JPG": None, "Labels/a.TXT": YOLO_ROWS, "CLASSES.TXT": "cat\ndog"},
        {
            "IMAGES/A.JPG": None,
            "LABELS/A.TXT": YOLO_ROWS,
            "DATA.YAML": "val: val.txt\nnames: [cat, dog]",
            "VAL.TXT": "C:\\old\\images\\a.jpg",
        },
        {"IMAGES/A.JPG": None, "MASKS/a_MASK.PNG": LABELS, "Classes.txt": CLASS_LIST},
        {"A.JPG": None, "A_MASK.PNG": LABELS, "CLASSES.TXT": CLASS_LIST},
        {
            "jpegimages/A.JPG": None,
            "segmentationclass/a.png": LABELS,
            "imagesets/segmentation/val.txt": "A",
            "CLASSES.TXT": CLASS_LIST,
        },
        {"Images/A.JPG": None, "Annotations/VAL.JSON": create_coco_index()},
    ],
)
def test_open_dataset_accepts_custom_splits_and_any_letter_case(tmp_path, files):
    # The name of `tmp_path` contains "test", which would extend the search to its siblings.
    dataset = open_dataset(write_files(tmp_path / "data" / "export", files))
    assert len(dataset) == 1
    np.testing.assert_array_equal(read_pixel_names(dataset), EXPECTED_NAMES)


@pytest.mark.parametrize("format", ["masks", "coco", "yolo"])
def test_validation_split_with_training_images_is_noted(tmp_path, format):
    for seed, split in enumerate(["train", "val"]):
        pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
        put(tmp_path / split / "images/a.bmp", pixels)
        name, content = {
            "masks": ("labels/a.png", LABELS),
            "coco": ("a.json", create_coco_index("a.bmp")),
            "yolo": ("labels/a.txt", YOLO_ROWS),
        }[format]
        write_files(tmp_path / split, {name: content, "classes.txt": CLASS_LIST})
    assert not open_dataset(tmp_path).notes
    shutil.copy(tmp_path / "train/images/a.bmp", tmp_path / "val/images")
    for dataset in (open_dataset(tmp_path), open_dataset(tmp_path / "val"), inspect(tmp_path)[1]):
        assert "1 of the 1 image of val are also in train" in dataset.notes[0]


def test_training_split_never_silently_replaces_validation(tmp_path):
    write_mask_dataset(tmp_path / "train")
    assert "train is used" in open_dataset(tmp_path).notes[-1]
    put(tmp_path / "val/images/b.jpg")
    put(tmp_path / "val/odd/b.png", LABELS)
    assert_rejected(tmp_path, "No labels were recognised for .*val")
    put(tmp_path / "all.json", create_coco_index("train/images/a.jpg"))
    assert open_dataset(tmp_path, purpose="train").format == "masks"


@pytest.mark.parametrize(
    "pattern", ["{split}/{part}", "{part}/{split}", "export/v1/{split}/{part}"]
)
def test_split_is_selected_by_purpose_name_or_path(tmp_path, pattern):
    put(tmp_path / pattern.partition("{")[0] / "classes.txt", "\n".join(NAMES))
    for split in ("train", "valid", "test"):
        put(tmp_path / pattern.format(split=split, part="images") / f"{split}.jpg")
        put(tmp_path / pattern.format(split=split, part="labels") / f"{split}.png", LABELS)

    def list_image_names(*path, **options):
        return [x.name for x in open_dataset(tmp_path.joinpath(*path), **options).readers]

    assert list_image_names() == list_image_names(split="val") == ["valid.jpg"]
    assert list_image_names(purpose="train") == ["train.jpg"]
    assert (
        list_image_names(split="test")
        == list_image_names(pattern.format(split="test", part="images"))
        == ["test.jpg"]
    )
    assert [report.split for report in inspect(tmp_path)] == ["test", "train", "valid"]


def test_open_dataset_rejects_ambiguous_or_missing_dataset(tmp_path):
    write_mask_dataset(tmp_path / "one")
    write_mask_dataset(tmp_path / "two")
    put(tmp_path / "one" / "val" / "stray.jpg")
    for data, options, message in [
        (tmp_path, {}, "several datasets"),
        (tmp_path / "one" / "val", {}, "no labelled dataset"),
        (tmp_path / "one", {"format": "yolo"}, "reads as masks"),
        (tmp_path / "one", {"format": "labelmee"}, "Did you mean 'labelme'"),
        (put(tmp_path / "export.zip", "PK"), {}, "Unpack"),
    ]:
        with pytest.raises(UserError, match=message):
            open_dataset(data, **options)


def test_classes_argument_supplies_missing_names(tmp_path):
    dataset = open_dataset(write_mask_dataset(tmp_path, table="notes.txt"), classes=NAMES)
    np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels(*NAMES))
