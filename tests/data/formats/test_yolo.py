import numpy as np
import pytest
from drawn import SIZE, name_pixels, put, read_pixel_names
from format_support import (
    CAT,
    DOG,
    EXPECTED_NAMES,
    YOLO_ROWS,
    YOLO_TRIANGLE,
    assert_rejected,
    format_yolo_rows,
    write_files,
    write_yolo_dataset,
)

from ovs_jax import UserError, open_dataset


@pytest.mark.parametrize("path", ["../release", "{root}/release", "release", "from_settings"])
def test_yolo_path_key_takes_precedence(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    put(tmp_path / "Ultralytics/settings.json", {"datasets_dir": str(tmp_path / "datasets")})
    for root in ("release", "datasets/from_settings", "project"):
        rows = YOLO_ROWS if root != "project" else format_yolo_rows(1)
        write_files(tmp_path / root, {"images/val/a.jpg": None, "labels/val/a.txt": rows})
    text = f"path: {path.format(root=tmp_path)}\nval: images/val\nnames: [cat, dog]"
    dataset = open_dataset(put(tmp_path / "project/data.yaml", text))
    np.testing.assert_array_equal(read_pixel_names(dataset), EXPECTED_NAMES)


def test_yolo_nc_without_names(tmp_path):
    files = {"val/images/a.jpg": None, "val/labels/a.txt": YOLO_ROWS, "set.yaml": "val: val\nnc: 2"}
    with pytest.raises(UserError, match=r"set\.yaml has no `names`"):
        open_dataset(write_files(tmp_path, files))
    np.testing.assert_array_equal(
        read_pixel_names(open_dataset(tmp_path, classes=["cat", "dog"])), EXPECTED_NAMES
    )
    put(tmp_path / "classes.txt", "ant\ncat\ndog")
    with pytest.raises(UserError, match=r"`nc: 2`, but .* has 3 names"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("image", "labels", "index", "text"),
    [
        ("valid/images/a.jpg", "valid/labels/a.txt", "data.yaml", "val: valid\nnames: [cat]"),
        ("images/val/a.jpg", "labels/val/a.txt", "classes.txt", "cat"),
        ("images/a.jpg", "labels/a.txt", "data.yaml", "train: /gone/images\nnames: [cat]"),
        ("images/a.jpg", "labels/a.txt", "labels/classes.txt", "cat"),
        ("val/a.jpg", "val/a.txt", "data.yaml", "val: val\nnames: [cat]"),
    ],
)
def test_yolo_layouts_are_detected(tmp_path, image, labels, index, text):
    root = tmp_path / "images" / "set"
    put(root / image), put(root / labels, YOLO_TRIANGLE)
    put(root / index, text)
    put(root.parent / "classes.txt", "road")
    put(root / "deploy.yaml", "namespace: a\n---\nb: c")
    assert set(read_pixel_names(open_dataset(root)).ravel()) == {"cat", "background"}


@pytest.mark.parametrize("path", ["", "train", "train/images", "data.yaml"])
@pytest.mark.parametrize(
    "index",
    [
        "train: ../train/images\nval: ../valid/images\nnames: ['cat', no]",
        "path: /gone\ntrain: list.txt\ndownload: exit()\nnames:\n  1: no\n  0: cat",
    ],
)
def test_yolo_opens_from_any_path_of_dataset(tmp_path, path, index):
    rows = (np.reshape(x, (-1, 2)) / SIZE[::-1] for x in (CAT, DOG))
    text = "\r\n\r\n".join(" ".join(map(str, [i, *x.ravel()])) for i, x in enumerate(rows))
    put(tmp_path / "list.txt", "./train/images/a.jpg\n/old/place/train/images/empty.jpg")
    dataset = open_dataset(write_yolo_dataset(tmp_path, text, index) / path)
    np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels("background", "cat", "no"))
    assert (read_pixel_names(dataset, 1) == "background").all()
    assert "empty.jpg" in dataset.notes[0]
    assert dataset.rename_classes(["lion", "wolf"]).vocabulary.names == (
        "lion",
        "wolf",
        "background",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2 0 0 1 0 1 1", r"a\.txt, line 1, has the class 2"),
        ("\n0 0 0 1 0 1", r"line 2, .* 5 coordinates"),
        ("0 0 0 16 0 16 12", "16 is not a normalised"),
        ("0 0,1 0,1 0,5 0,1 0,5 0,5", "could not convert"),
        ("0 .5 .5 .1 .1", "only boxes"),
    ],
)
def test_yolo_rejects_invalid_rows(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        open_dataset(write_yolo_dataset(tmp_path, text))


def test_yolo_rejects_class_255(tmp_path):
    with pytest.raises(UserError, match="has the class 255"):
        open_dataset(write_yolo_dataset(tmp_path, format_yolo_rows(255)))


@pytest.mark.parametrize(
    ("names", "message"),
    [("{0: cat, 0: dog}", "repeats an id"), ("cat, dog", "not a list"), ("", "has no `names`")],
)
def test_yolo_rejects_invalid_names(tmp_path, names, message):
    assert_rejected(
        write_yolo_dataset(tmp_path, YOLO_TRIANGLE, f"train: train\nnames: {names}"), message
    )
