import numpy as np
import pytest
from drawn import LABELS, name_pixels, put, read_pixel_names
from format_support import (
    COLOURS,
    EXPECTED_NAMES,
    NAMES,
    assert_rejected,
    create_coco_index,
    create_palette_image,
    format_yolo_rows,
    write_mask_dataset,
    write_yolo_dataset,
)

from ovs_jax import open_dataset


@pytest.mark.parametrize(
    "text",
    [
        "Pet survey,,\n,,\nindex,name,category_id\n0,dog,2\n# small,,\n1,cat,1\n2,background,0",
        "sep=;\nclass;name\n2;dog\n1;cat\n0;background",
    ],
)
def test_class_table_finds_header_and_id_column(tmp_path, text):
    dataset = open_dataset(write_mask_dataset(tmp_path, classes=text, table="Classes.CSV"))
    np.testing.assert_array_equal(read_pixel_names(dataset), EXPECTED_NAMES)


def test_names_that_differ_in_case_are_one_class_in_every_format(tmp_path):
    write_mask_dataset(tmp_path / "list", classes="background\nCat\ncat")
    write_mask_dataset(
        tmp_path / "table", classes="id,name\n0,background\n1,Cat\n2,CAT", table="classes.csv"
    )
    write_yolo_dataset(tmp_path / "yolo", format_yolo_rows(0, 1), "train: train\nnames: [Cat, cat]")
    categories = [{"id": 3, "name": "Cat"}, {"id": 90, "name": "cat"}]
    put(tmp_path / "coco/a.jpg")
    put(tmp_path / "coco/a.json", create_coco_index(categories=categories))
    polygons = (
        '<polygon label="Cat" points="3,2;9,2;9,6;3,6"/>'
        '<box label="cat" xtl="10" ytl="7" xbr="15" ybr="11"/>'
    )
    labels = "<labels><label><name>Cat</name></label><label><name>cat</name></label></labels>"
    image = f'<image name="a.jpg" width="16" height="12">{polygons}</image>'
    put(
        tmp_path / "cvat/a.xml",
        f"<annotations><meta><task>{labels}</task></meta>{image}</annotations>",
    )
    put(tmp_path / "cvat/a.jpg")
    for directory in tmp_path.iterdir():
        dataset = open_dataset(directory)
        np.testing.assert_array_equal(
            read_pixel_names(dataset), name_pixels("background", "Cat", "Cat")
        )
        assert "read as one class" in dataset.notes[0]


def test_heading_and_conflicting_table_are_rejected(tmp_path):
    assert_rejected(write_mask_dataset(tmp_path, classes="name\nbackground\ncat\ndog"), "heading")
    put(write_mask_dataset(tmp_path) / "classes.csv", "id,name\n0,background\n1,dog\n2,cat")
    assert_rejected(tmp_path, "other ids")


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("class_dict.csv", "name,r,g,b\ndog,10,90,250\ncat, 200, 10, 30\nbackground,0,0,0"),
        (
            "class_dict.csv",
            'name,r,g,b\n"dog\n",10.0,90,250\n\ncat,200.0,10,30\nbackground,0.0,0,0',
        ),
        (
            "classes.csv",
            "\ufeffColor;Name\r\n#000000;background\r\n\r\n#C80A1E;cat\r\n0a5afa;dog\r\n;",
        ),
        ("labelmap.txt", "# label:color_rgb\nbackground:0,0,0::\ndog:10,90,250::\ncat:200,10,30::"),
        ("label_colors.txt", "200 10 30\tcat\n0 0 0\t\tbackground\n10 90 250 dog\n9 9 9 Void"),
    ],
)
@pytest.mark.parametrize(
    "mask",
    [
        COLOURS[LABELS],
        create_palette_image(2 - LABELS, COLOURS[::-1]),
        np.dstack([np.where(LABELS[..., None], COLOURS[LABELS], 255), 255 * (LABELS > 0)]).astype(
            "u1"
        ),
    ],
)
def test_colour_table_maps_colours_to_classes(tmp_path, table, text, mask):
    dataset = open_dataset(write_mask_dataset(tmp_path, mask, text, table))
    np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels(*NAMES))


def test_table_accepts_sparse_ids_and_void(tmp_path):
    text = 'Pixel Value, Class\n0, unlabeled\n255, "cat, kitten"\n40, dog'
    dataset = open_dataset(
        write_mask_dataset(tmp_path, np.uint8([0, 255, 40])[LABELS], text, "_classes.csv")
    )
    np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels("", "cat", "dog"))
    assert dataset.vocabulary.classes[0] == ("cat", "kitten")


@pytest.mark.parametrize("heading", ["No.", "train id", ""])
def test_colour_table_honours_ids_under_any_heading(tmp_path, heading):
    text = f"{heading},name,r,g,b\n0,background,0,0,0\n2,dog,1,2,3\n1,cat,4,5,6"
    dataset = open_dataset(write_mask_dataset(tmp_path, classes=text, table="classes.csv"))
    np.testing.assert_array_equal(read_pixel_names(dataset), EXPECTED_NAMES)


def test_table_with_unclosed_quote_is_rejected(tmp_path):
    text = 'id,name\n0,"background\n' + "1,cat\n" * 30_000
    assert_rejected(write_mask_dataset(tmp_path, classes=text, table="classes.csv"), "CSV format")
