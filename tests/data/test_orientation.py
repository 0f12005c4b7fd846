import numpy as np
import pytest
from drawn import LABELS, create_exif_options, put
from format_support import COLOURS, create_coco_index, write_mask_dataset
from PIL import Image, ImageOps

from ovs_jax import UserError, open_dataset
from ovs_jax.data.checks import check_dataset


@pytest.mark.parametrize("orientation", range(2, 9))
def test_outlines_of_stored_pixels_are_rotated_with_the_photo(tmp_path, orientation):
    photo = put(tmp_path / "a.png", COLOURS[LABELS], **create_exif_options(orientation))
    put(tmp_path / "a.json", create_coco_index("a.png"))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(photo)))
    sample = check_dataset(open_dataset(tmp_path))[0]
    np.testing.assert_array_equal(COLOURS[::-1][sample.labels], upright)
    for shape, _ in sample.instances():
        np.testing.assert_array_equal(shape.mask, sample.labels == shape.label)


def test_undecidable_rotation_is_reported(tmp_path, caplog):
    put(write_mask_dataset(tmp_path) / "images/a.jpg", **create_exif_options(3))
    np.testing.assert_array_equal(check_dataset(open_dataset(tmp_path))[0].labels, LABELS)
    assert "a.jpg are assumed to fit the image as displayed" in caplog.text


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("drawn_on", ["the upright view", "a tagged copy", "the stored pixels"])
def test_masks_align_with_rotated_photo(tmp_path, orientation, drawn_on):
    write_mask_dataset(tmp_path)
    (tmp_path / "images" / "a.jpg").unlink()
    photo = put(
        tmp_path / "images" / "a.png",
        np.dstack([LABELS * 99] * 3),
        **create_exif_options(orientation),
    )
    upright = np.asarray(ImageOps.exif_transpose(Image.open(photo)))[..., 0] // 99
    tags = create_exif_options(orientation) if drawn_on == "a tagged copy" else {}
    put(tmp_path / "masks" / "a.png", upright if drawn_on == "the upright view" else LABELS, **tags)
    sample = check_dataset(open_dataset(tmp_path))[0]
    np.testing.assert_array_equal(sample.labels, upright)
    np.testing.assert_array_equal(sample.image[..., 0] // 99, upright)


def test_undecidable_rotation_among_stored_frame_masks_is_rejected(tmp_path):
    for name, orientation in (("a", 6), ("b", 3)):
        put(
            write_mask_dataset(tmp_path, name=f"{name}.png") / "images" / f"{name}.jpg",
            **create_exif_options(orientation),
        )
    put(tmp_path / "images" / "a.jpg", **create_exif_options(6))
    with pytest.raises(UserError, match=r"b\.jpg has an EXIF rotation"):
        check_dataset(open_dataset(tmp_path))
