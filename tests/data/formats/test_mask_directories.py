import unicodedata

import numpy as np
import pytest
from drawn import LABELS, put
from format_support import COLOURS, write_mask_dataset

from ovs_jax import UserError, open_dataset
from ovs_jax.data.checks import check_dataset


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("val/a.png", "val_labels/a_L.png"),
        ("valid/1_sat.jpg", "valid/1_mask.png"),
        ("images/val/a.jpg", "masks/val/a.png"),
    ],
)
def test_common_mask_layouts_are_detected(tmp_path, image, mask):
    put(tmp_path / image), put(tmp_path / mask, LABELS)
    put(tmp_path / "classes.txt", "a\nb\nc")
    put(tmp_path / "masks/test_hard/b.png", LABELS)
    dataset = open_dataset(tmp_path)
    assert len(dataset) == 1
    np.testing.assert_array_equal(dataset[0].labels, LABELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": LABELS * 7}, r"a\.png holds the value 7, 14, but .* has ids 0 to 2"),
        ({"mask": LABELS / np.float32(2), "name": "a.tif"}, "fractions"),
        ({"mask": LABELS[:5]}, r"a\.png is 5 x 16 pixels, but its image .*a\.jpg is 12 x 16"),
        ({"mask": LABELS.T}, "same size"),
        ({"name": "a.jpg"}, "is a JPEG"),
        ({"name": "b.png"}, r"(?s)a\.jpg has no labels.*b\.png has no image"),
        ({"mask": COLOURS[LABELS]}, r"colours, such as \(10, 90, 250\)"),
        ({"mask": np.uint8(255) * (LABELS > 0), "classes": "road\nsky"}, "only 0 and 255"),
        ({"classes": "cat\ncat "}, "given twice"),
        ({"classes": "\n"}, "not 0"),
        ({"classes": "cat,1\ndog,2", "table": "classes.csv"}, "must begin with a header"),
        ({"classes": "id,name\n0,a\n0,b", "table": "classes.csv"}, "value 0 to two"),
        ({"classes": "id,name\n0,a\nx,b", "table": "classes.csv"}, "row 'x,b'"),
        (
            {
                "mask": COLOURS[LABELS],
                "classes": "a:0,0,0::\nb:200,10,30::",
                "table": "labelmap.txt",
            },
            r"the colour \(10, 90, 250\)",
        ),
    ],
)
def test_invalid_mask_dataset_error_names_file_and_value(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        check_dataset(open_dataset(write_mask_dataset(tmp_path, **options)))


def test_unicode_names_pair_and_equal_stems_need_separate_masks(tmp_path):
    write_mask_dataset(tmp_path)
    put(tmp_path / "images" / unicodedata.normalize("NFD", "café 1.JPG"))
    put(tmp_path / "masks" / "café 1.png", LABELS)
    for stray in ("images/.DS_Store", "masks/._a.png", "images/Thumbs.db", "masks/.cache/x.png"):
        put(tmp_path / stray, "")
    assert len(check_dataset(open_dataset(tmp_path))) == 2
    put(tmp_path / "images" / "a.webp")
    with pytest.raises(UserError, match=r"a\.jpg and .*a\.webp"):
        open_dataset(tmp_path)
    put(tmp_path / "masks" / "a.webp.png", 0 * LABELS)
    actual = {x.name: x.labels().max() for x in open_dataset(tmp_path).readers[:2]}
    assert actual == {"a.jpg": 2, "a.webp": 0}


def test_voc_reads_cvat_export(tmp_path):
    put(tmp_path / "JPEGImages" / "a b.jpg")
    put(tmp_path / "SegmentationClass" / "a b.png", COLOURS[np.minimum(LABELS, 1)])
    put(tmp_path / "SegmentationObject" / "a b.png", COLOURS[LABELS])
    put(tmp_path / "ImageSets" / "Segmentation" / "default.txt", "a b\r\n")
    put(tmp_path / "labelmap.txt", "background:0,0,0::\ncat:200,10,30::")
    dataset = open_dataset(tmp_path)
    assert [(x.shape.label, x.shape.area) for x in dataset[0].instances()] == [
        (0, 148),
        (1, 20),
        (1, 24),
    ]
    put(tmp_path / "ImageSets" / "Segmentation" / "default.txt", "a b\nlost")
    with pytest.raises(UserError, match="names lost"):
        open_dataset(tmp_path)
