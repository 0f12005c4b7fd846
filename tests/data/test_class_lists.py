import numpy as np
import pytest
from drawn import LABELS, put, read_pixel_names
from format_support import CLASS_LIST, EXPECTED_NAMES, NAMES, format_yolo_rows, write_mask_dataset

from ovs_jax import UserError, open_dataset
from ovs_jax.data.checks import check_dataset
from ovs_jax.data.vocabulary import Vocabulary

ID_ROWS = (2, "dog"), (0, "background"), (1, "cat")


ID_TEMPLATES = (
    *("{0}: {1}", "{0}:{1}", "{0} {1}", "{0}\t{1}", "{0},{1}", "{0};{1}", "{0} = {1}", "{0}. {1}"),
    *("{0}) {1}", "{0} - {1}", "#{0} {1}", "{1}: {0}", "{1},{0}", "{1} {0}", "{1}\t{0}", "{1}={0}"),
    *("{1} ({0})", '"{0}","{1}"', "  {0}: '{1}',", "{0}.0,{1}", '"{1}": {0},'),
    *("[{0}] {1}", "({0}) {1}", "{0}.{1}", "{0}-{1}", "{0}_{1}", "{0} -> {1}", "class {0}: {1}"),
    *("{0}\xa0{1}", "{0}\uff1a{1}", "{1} -> {0}", "{1} [{0}]", "{1} (id {0})", "{1} # {0}"),
)


@pytest.mark.parametrize("template", ID_TEMPLATES)
def test_class_list_honours_ids(tmp_path, template):
    text = "\r\n".join(template.format(*row) for row in ID_ROWS)
    np.testing.assert_array_equal(
        read_pixel_names(open_dataset(write_mask_dataset(tmp_path, classes=text))), EXPECTED_NAMES
    )


@pytest.mark.parametrize(
    "text",
    [
        "# classes\nbackground\n// pets\ncat  # small\ndog",
        '"# one, two"\nClasses:\n- background\n- cat\n\n[large]\n* dog',
        "Pets\n====\nbackground\ncat\ndog",
        "id,name\n0,background\n2,dog\n1,cat\n1,cat",
        "Class Name\tPixel Value\ndog\t2\ncat\t1\nbackground\t0",
        "names:\n  0: background\n  1: cat\n  2: dog",
    ],
)
def test_class_list_skips_comments_and_headings(tmp_path, text):
    dataset = open_dataset(write_mask_dataset(tmp_path, classes=text))
    assert dataset.vocabulary.names == ("background", "cat", "dog")


@pytest.mark.parametrize(
    "names",
    [
        ("zone 1", "zone 2", "zone 3"),
        ("background", "1 euro coin", "2 euro coin"),
        ("boeing 747", "airbus 380", "cessna 172"),
        ("background", "16:9 screen", "bolt #3"),
    ],
)
def test_class_list_keeps_numbers_in_names(tmp_path, names):
    assert (
        open_dataset(write_mask_dataset(tmp_path, classes="\n".join(names))).vocabulary.names
        == names
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("background\n2: dog\n1: cat", "line 1, is 'background', which has no id"),
        ("background\n2 dog\n1 cat", "has no id"),
        ("0: background\n1: cat\n1: dog", "id 1 to 'cat' and to 'dog'"),
        ("1: cat\n2: dog\n3: fox", 'the value 0, .* List 0 as "background"'),
        ("Pet classes\nbackground\ncat\ndog", "heading"),
        ("Labels\nbackground\ncat\ndog", "heading"),
        ("background 0 0 0\ncat 255 0 1\ndog 0 9 2", "has a colour"),
        ("background #000000\ncat #ff0001\ndog #000902", "has a colour"),
        ("3\nbackground\ncat\ndog", "heading"),
        ("**Pets**\nbackground\ncat\ndog", "line 1"),
        ("['background',\n'cat',\n'dog']", "line 1"),
        ("0,0,background\n1,2,dog\n2,1,cat", "at most one id"),
    ],
)
def test_class_list_rejects_ambiguous_lines(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        check_dataset(open_dataset(write_mask_dataset(tmp_path, classes=text)))


def test_ids_are_honoured_by_yolo_voc_and_classes_file(tmp_path):
    text = "5: dog\n1: cat"
    put(tmp_path / "yolo/images/a.jpg")
    put(tmp_path / "yolo/classes.txt", text)
    put(tmp_path / "yolo/labels/a.txt", format_yolo_rows(1, 5))
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path / "yolo")), EXPECTED_NAMES)

    given = Vocabulary.read(put(tmp_path / "names.txt", f"0: background\n{text}"))
    mask = np.uint8([0, 1, 5])[LABELS]
    put(tmp_path / "voc/JPEGImages/a.jpg")
    put(tmp_path / "voc/SegmentationClass/a.png", mask)
    for directory in (
        tmp_path / "voc",
        write_mask_dataset(tmp_path / "masks", mask, table="notes.txt"),
    ):
        np.testing.assert_array_equal(
            read_pixel_names(open_dataset(directory, classes=given)), EXPECTED_NAMES
        )


@pytest.mark.parametrize(
    "heading",
    [
        "Classes (3):",
        "Classes, in order:",
        "classes = [",
        "=== Pets ===",
        "% pets",
        "; pets",
        "-- pets",
        "/* pets */",
        "<!-- pets -->",
    ],
)
def test_class_list_skips_any_heading_style(tmp_path, heading):
    dataset = open_dataset(write_mask_dataset(tmp_path, classes=f"{heading}\n{CLASS_LIST}"))
    assert dataset.vocabulary.names == NAMES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("background\n---\ncat\ndog", NAMES),
        ("background\n\ufeffcat\u200b\n\u201cdog\u201d", NAMES),
        ("0 background\n1 cat\n2 dog\n3 cat", NAMES),
        ("_background_\n1_cat\n2_dog", ("background", "1_cat", "2_dog")),
        ("0\n1\nx", ("0", "1", "x")),
    ],
)
def test_class_list_keeps_every_class(tmp_path, text, expected):
    assert open_dataset(write_mask_dataset(tmp_path, classes=text)).vocabulary.names == expected
