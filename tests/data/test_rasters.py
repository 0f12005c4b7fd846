"""Images with more than 8 bits, several bands or missing pixels."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from ovs_jax import UserError
from ovs_jax.data.images import read_header, read_image

RGB = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
DEEP = RGB.astype(np.uint16)
NODATA_TAG = 42113


def read_tiff(directory, values, **options):
    tifffile.imwrite(path := directory / "a.tif", values, **options)
    image = read_image(path)
    assert read_header(path, verify=True).size == image.shape[:2]
    return image


@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_colour_of_any_depth_is_scaled(tmp_path, name, bit_count):
    imagecodecs.imwrite(tmp_path / name, DEEP << bit_count - 8)
    np.testing.assert_array_equal(read_image(tmp_path / name), RGB)


@pytest.mark.parametrize(
    "values",
    [
        (RGB / 255).astype(np.float32),
        RGB.astype(np.float64),
        (RGB / 127.5 - 1).astype(np.float32),
        DEEP.astype(np.int16) * 16,
        DEEP.astype(np.int16) * 16 - 1024,
        DEEP.astype(np.uint32) << 12,
    ],
)
def test_signed_and_float_values_are_scaled(tmp_path, values):
    assert np.abs(read_tiff(tmp_path, values, photometric="rgb") - DEEP.astype(int)).max() <= 4


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.moveaxis(DEEP * 16, -1, 0), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.moveaxis(RGB, -1, 0), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (DEEP * 16, {"photometric": "minisblack", "planarconfig": "contig", "compression": "lzw"}),
        (np.dstack([RGB, RGB[..., 0]]), {"photometric": "rgb"}),
        (np.dstack([RGB, 0 * RGB[..., 0]]), {"photometric": "rgb", "extrasamples": [0]}),
        (np.dstack([DEEP, DEEP * 200]), {"photometric": "minisblack", "planarconfig": "contig"}),
        (np.rot90(DEEP), {"photometric": "rgb", "extratags": [(274, "H", 1, 6)]}),
    ],
)
def test_band_layouts_give_the_first_three_bands(tmp_path, values, options):
    np.testing.assert_array_equal(read_tiff(tmp_path, values, **options), RGB)


def test_tiff_alpha_is_composited(tmp_path):
    alpha = np.full(RGB.shape[:2], 65535, np.uint16)
    alpha[:10] = 0
    actual = read_tiff(tmp_path, np.dstack([DEEP * 257, alpha]), photometric="rgb")
    np.testing.assert_array_equal(actual, np.where(alpha[..., None], RGB, 255))


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [
        ("uint16", "65535"),
        ("int16", "-9999"),
        ("float32", "-3.4028234663852886e+38"),
        ("float32", "nan"),
    ],
)
def test_nodata_is_black_and_outside_the_range(tmp_path, dtype, nodata):
    values = (DEEP * 16).astype(dtype)
    values[:30] = float(nodata)
    actual = read_tiff(
        tmp_path, values, photometric="rgb", extratags=[(NODATA_TAG, "s", 0, nodata)]
    )
    np.testing.assert_array_equal(actual[30:], RGB[30:])
    assert not actual[:30].any()


@pytest.mark.parametrize(("dtype", "nodata"), [("int16", -9999), ("float32", -3.4e38)])
def test_conventional_nodata_needs_no_tag(tmp_path, dtype, nodata):
    values = (DEEP * 16).astype(dtype)
    values[:30] = nodata
    np.testing.assert_array_equal(read_tiff(tmp_path, values, photometric="rgb")[30:], RGB[30:])


def test_complex_tiff_is_rejected(tmp_path):
    with pytest.raises(UserError, match="not real numbers"):
        read_tiff(tmp_path, RGB[..., 0] * 1j)


def test_brightness_is_continuous_in_the_number_of_hot_pixels():
    means = []
    for count in range(200):
        values = DEEP[..., 0] * 16
        values.ravel()[:count] = 65535
        means.append(read_image(Image.fromarray(values))[10:].mean())
    assert set(means[:50]) == {RGB[10:, :, 0].mean()}
    assert np.abs(np.diff(np.log(means))).max() < 0.06


def test_image_stack_and_truncated_tiff_are_rejected(tmp_path):
    with pytest.raises(UserError, match="5 pages"):
        read_tiff(tmp_path, np.stack([RGB[..., 0]] * 5))
    read_tiff(tmp_path, DEEP, compression="zlib")
    content = (path := tmp_path / "a.tif").read_bytes()
    for length in (6, 40, 200, len(content) - 99):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match=r"a\.tif"):
            read_header(path, verify=True)
