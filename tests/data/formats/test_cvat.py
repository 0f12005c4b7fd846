import numpy as np
import pytest
from drawn import LABELS, read_pixel_names
from format_support import EXPECTED_NAMES, open_cvat_dataset


@pytest.mark.parametrize(
    "cat",
    [
        '<polygon label="cat" points="3,2;9,2;9,6;3,6"/>',
        '<box label="cat" xtl="4" ytl="1" xbr="8" ybr="7" rotation="90"/>',
        '<mask label="cat" rle="1, 6, 1, 6, 1, 6, 1, 6" left="2" top="2" width="7" height="4"/>',
    ],
)
def test_cvat_reads_polygons_boxes_and_masks(tmp_path, cat):
    dog = '<box label="dog" xtl="10" ytl="7" xbr="15" ybr="11"/><points label="cat" points="1,1"/>'
    np.testing.assert_array_equal(
        read_pixel_names(open_cvat_dataset(tmp_path, cat + dog)), EXPECTED_NAMES
    )


def test_cvat_reads_layers_groups_ellipses_and_subsets(tmp_path):
    top = '<ellipse label="dog" cx="8" cy="6" rx="5" ry="3" z_order="1"/>'
    half = '<box label="cat" xtl="{}" ytl="0" xbr="{}" ybr="12" group_id="4"/>'
    dataset = open_cvat_dataset(
        tmp_path, top + half.format(0, 8) + half.format(8, 16), 'subset="Train"'
    )
    cat, dog = (x.shape.area for x in dataset[0].instances())
    assert (dataset.split, cat, np.sum(read_pixel_names(dataset) == "dog")) == ("Train", 192, dog)
    assert dog == pytest.approx(np.pi * 15, abs=3)


def test_cvat_label_matches_in_any_spelling(tmp_path):
    dataset = open_cvat_dataset(tmp_path, '<polygon label=" CAT" points="3,2;9,2;9,6;3,6"/>')
    np.testing.assert_array_equal(read_pixel_names(dataset) == "cat", LABELS == 1)
