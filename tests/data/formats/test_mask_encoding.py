import numpy as np
import pytest
from drawn import LABELS, put, read_pixel_names
from format_support import (
    BINARY,
    COLOUR_TABLE,
    COLOURS,
    EXPECTED_NAMES,
    FOREGROUND,
    WHITE,
    add_alpha,
    assert_rejected,
    create_palette_image,
    write_mask_dataset,
)
from PIL import Image

from ovs_jax import UserError, open_dataset


def test_single_class_accepts_any_consistent_foreground_value(tmp_path):
    for mask in (0 * BINARY, BINARY, 65535 * np.uint16(BINARY)):
        np.testing.assert_array_equal(
            open_dataset(write_mask_dataset(tmp_path, mask, "crack"))[0].labels, mask > 0
        )
    put(write_mask_dataset(tmp_path, 255 * BINARY, "background\ncrack") / "images/b.jpg")
    put(tmp_path / "masks/b.png", BINARY)
    assert_rejected(tmp_path, r"a\.png holds 0 and 255, but .*b\.png holds 0 and 1")


@pytest.mark.parametrize("mask_path", ["masks/a.png", "SegmentationClass/a.png"])
@pytest.mark.parametrize(
    "mask",
    [
        WHITE,
        np.dstack([WHITE] * 3),
        create_palette_image(~FOREGROUND, [[255] * 3, [0] * 3]),
        create_palette_image(FOREGROUND, [[0] * 3, [255] * 3]),
        add_alpha(0, WHITE),
        add_alpha(0, np.where(FOREGROUND, 120, 2)),
        add_alpha(255, WHITE),
        np.dstack([0 * WHITE, WHITE]),
    ],
)
@pytest.mark.parametrize("classes", ["crack", "background\ncrack", "1: crack"])
def test_binary_mask_is_two_classes_in_any_layout(tmp_path, mask_path, mask, classes):
    put(tmp_path / ("images" if "masks" in mask_path else "JPEGImages") / "a.jpg")
    put(tmp_path / mask_path, mask)
    put(tmp_path / "classes.txt", classes)
    expected = np.where(FOREGROUND, "crack", "background")
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path)), expected)


def test_alpha_only_masks_reject_several_classes(tmp_path):
    with pytest.raises(UserError, match="alpha varies"):
        open_dataset(write_mask_dataset(tmp_path, add_alpha(0, WHITE)))


@pytest.mark.parametrize("name", ["0", "z"])
@pytest.mark.parametrize(("foreground", "expected_label"), [(1, -1), (255, 1)])
def test_mask_of_only_255_follows_the_other_masks(tmp_path, name, foreground, expected_label):
    write_mask_dataset(tmp_path, np.uint8(foreground) * FOREGROUND, "background\nroad")
    put(tmp_path / f"images/{name}.jpg")
    put(tmp_path / f"masks/{name}.png", WHITE | 255)
    labels = {x.id: x.labels() for x in open_dataset(tmp_path).readers}
    np.testing.assert_array_equal(labels["a"], FOREGROUND)
    assert (labels[name] == expected_label).all()


def test_adaptive_palettes_need_a_colour_table(tmp_path):
    write_mask_dataset(tmp_path, create_palette_image(LABELS, COLOURS))
    put(tmp_path / "images/b.jpg")
    put(tmp_path / "masks/b.png", create_palette_image(2 - LABELS, COLOURS[::-1]))
    with pytest.raises(UserError, match="different palette indices"):
        open_dataset(tmp_path)
    put(tmp_path / "classes.csv", COLOUR_TABLE["classes"])
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path), 1), EXPECTED_NAMES)


@pytest.mark.parametrize("classes", ["crack", "Background\ncrack"])
@pytest.mark.parametrize("mode", ["L", "RGB", "1"])
def test_black_and_white_is_two_classes(tmp_path, classes, mode):
    mask = Image.fromarray(np.uint8(255) * (LABELS > 0)).convert(mode)
    dataset = open_dataset(write_mask_dataset(tmp_path, mask, classes))
    np.testing.assert_array_equal(read_pixel_names(dataset) == "crack", LABELS > 0)
    assert (dataset[0].labels >= 0).all()
