import numpy as np
import pytest
from PIL import Image, ImageOps

from ovs_jax import UserError
from ovs_jax.data.images import read_header, read_image
from ovs_jax.data.listing import find_images


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / f"a.{suffix}", exif=exif)
    np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(Image.open(path)))
    assert read_header(path, verify=True).size == read_image(path).shape[:2]


def test_heic_is_read_upright(tmp_path):
    upright = np.zeros((96, 64, 3), np.uint8)
    upright[:48, :32] = 250, 20, 20
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(path := tmp_path / "IMG_1.HEIC", exif=exif.tobytes())
    assert read_header(path, verify=True).size == (96, 64)
    assert np.abs(read_image(path).astype(int) - upright).mean() < 5


@pytest.mark.parametrize("size", [(9000, 9000), (20000, 20000)])
@pytest.mark.filterwarnings("ignore:Image size")
def test_read_image_rejects_excessive_pixel_count(tmp_path, size):
    Image.new("1", size).save(path := tmp_path / "large.png")
    with pytest.raises(UserError, match=r"large\.png.*80,000,000"):
        read_image(path)


def test_find_images_follows_symlinks_once(tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "there").mkdir()
    (tmp_path / "there" / "a.jfif").touch()
    (tmp_path / "here" / "link").symlink_to(tmp_path / "there")
    (tmp_path / "there" / "loop").symlink_to(tmp_path / "here")
    assert find_images(tmp_path / "here") == [tmp_path / "here" / "link" / "a.jfif"]


def test_read_image_converts_all_modes_to_rgb(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (4, 6), np.uint8)
    rgb = np.stack([grey] * 3, axis=-1)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.PNG")
    Image.fromarray(rgb).convert("CMYK").save(tmp_path / "print.tif")
    Image.fromarray(grey.astype(np.uint16) * 16).save(tmp_path / "12 bits.png")
    Image.fromarray(grey).convert("LA").save(tmp_path / "grå og klar.Png")
    Image.fromarray(rgb).save(tmp_path / "web.webp", lossless=True)
    (tmp_path / "__MACOSX").mkdir()
    (tmp_path / "__MACOSX" / "web.webp").touch()
    (tmp_path / "._rotated.png").write_bytes(b"a Mac's notes")
    paths = find_images(tmp_path)
    assert len(paths) == 6
    for image in (*paths, grey, Image.open(tmp_path / "rotated.png")):
        np.testing.assert_array_equal(read_image(image), rgb)
    assert (read_image(np.zeros((2, 2, 4), np.uint8)) == 255).all()


@pytest.mark.parametrize(
    "image",
    [np.zeros((4, 4, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 4, 3), np.uint8), None],
)
def test_read_image_rejects_invalid_arrays(image):
    with pytest.raises(UserError, match=r"uint8 array|must have 1 to"):
        read_image(image)
