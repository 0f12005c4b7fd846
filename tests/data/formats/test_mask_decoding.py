import imagecodecs
import numpy as np
import pytest
import tifffile
from drawn import LABELS, SIZE, name_pixels, put, read_pixel_names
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
from ovs_jax.data.checks import check_dataset


def test_unknown_colour_is_not_read_as_id(tmp_path):
    table = {
        "classes": "name,r,g,b\ndog,10,90,250\ncat,200,10,30\nsky,1,2,3",
        "table": "classes.csv",
    }
    assert_rejected(
        write_mask_dataset(tmp_path, create_palette_image(LABELS, COLOURS), **table),
        r"colour \(0, 0, 0\)",
    )
    assert_rejected(
        write_mask_dataset(tmp_path, np.dstack([255 * BINARY] * 3), **table), "the colour"
    )
    table["classes"] = "name,r,g,b\ncat,200,10,30\nsand,255,255,255\nsea,0,0,0"
    transparent = create_palette_image(LABELS, [[255] * 3] * 3)
    transparent.info["transparency"] = 0
    for mask in (255 * BINARY, transparent):
        dataset = open_dataset(write_mask_dataset(tmp_path, mask, **table))
        np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels("sea", "sand", "sand"))


def test_grey_palette_is_read_by_level_only_if_the_levels_are_ids(tmp_path):
    optimised = create_palette_image(2 - LABELS, [[2] * 3, [1] * 3, [0] * 3])
    brightened = create_palette_image(LABELS, [[0] * 3, [255] * 3, [128] * 3])
    for mask in (optimised, brightened):
        np.testing.assert_array_equal(
            read_pixel_names(open_dataset(write_mask_dataset(tmp_path, mask))), EXPECTED_NAMES
        )


def test_soft_edges_are_background_and_translucent_layers_are_not(tmp_path):
    colours = np.where(FOREGROUND[..., None], COLOURS[LABELS], COLOURS[1])
    mask = add_alpha(colours, np.array([3, 255, 90])[LABELS])
    dataset = open_dataset(write_mask_dataset(tmp_path, mask, **COLOUR_TABLE))
    np.testing.assert_array_equal(read_pixel_names(dataset), EXPECTED_NAMES)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.dstack([LABELS] * 3), {}),
        (np.dstack([LABELS] * 3 + [np.full(SIZE, 65535)]), {}),
        (
            np.dstack([np.array([0, 300, 7])[LABELS]] * 3),
            {"classes": "0 background\n300 cat\n7 dog"},
        ),
        (COLOURS[LABELS].astype(int) * 257, COLOUR_TABLE),
        (COLOURS[LABELS].astype(int) * 256, COLOUR_TABLE),
    ],
)
def test_16_bit_colour_mask_keeps_its_values(tmp_path, name, values, options):
    imagecodecs.imwrite(
        write_mask_dataset(tmp_path, name=name, **options) / "masks" / name, np.uint16(values)
    )
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path)), EXPECTED_NAMES)


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint32", "int64", "float64"])
def test_tiff_mask_with_overview_in_any_dtype(tmp_path, dtype):
    with tifffile.TiffWriter(write_mask_dataset(tmp_path, name="a.tif") / "masks/a.tif") as file:
        file.write(LABELS.astype(dtype))
        file.write(LABELS[::2, ::2].astype(dtype), subfiletype=1)
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path)), EXPECTED_NAMES)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.gif"])
def test_mask_with_several_pages_is_rejected(tmp_path, name):
    path = write_mask_dataset(tmp_path, name=name) / "masks" / name
    put(path, LABELS, save_all=True, append_images=[Image.fromarray(2 - LABELS)])
    with pytest.raises(UserError, match=r"has (2 pages|several frames)"):
        check_dataset(open_dataset(tmp_path))


@pytest.mark.parametrize(
    "mask",
    [
        LABELS,
        LABELS.astype(np.uint16),
        np.dstack([LABELS] * 3),
        create_palette_image(LABELS, COLOURS[::-1]),
    ],
)
@pytest.mark.parametrize("name", ["a.png", "a_mask.PNG", "a.jpg.png", "a.tif"])
def test_ids_are_read_from_any_mode_and_file_name(tmp_path, mask, name):
    np.testing.assert_array_equal(
        open_dataset(write_mask_dataset(tmp_path, mask, name=name))[0].labels, LABELS
    )


@pytest.mark.parametrize("values", [FOREGROUND, WHITE, 257 * np.uint16(WHITE)])
def test_white_is_zero_tiff_mask_is_read_by_stored_value(tmp_path, values):
    path = write_mask_dataset(tmp_path, classes="crack", name="a.tif") / "masks/a.tif"
    tifffile.imwrite(path, values, photometric="miniswhite")
    np.testing.assert_array_equal(open_dataset(tmp_path)[0].labels, FOREGROUND)


def test_lossy_mask_is_rejected_by_content(tmp_path):
    path = write_mask_dataset(tmp_path, name="a.webp") / "masks/a.webp"
    assert_rejected(tmp_path, "is a lossy WebP")
    put(path, LABELS, format="JPEG")
    assert_rejected(tmp_path, "is a JPEG")
    put(path, LABELS, lossless=True)
    np.testing.assert_array_equal(open_dataset(tmp_path)[0].labels, LABELS)
