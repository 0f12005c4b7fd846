import numpy as np
import pytest
from drawn import LABELS, SIZE, create_exif_options, name_pixels, put, read_pixel_names
from format_support import (
    CAT,
    DOG,
    EXPECTED_NAMES,
    YOLO_TRIANGLE,
    assert_rejected,
    create_coco_index,
    open_cvat_dataset,
    write_yolo_dataset,
)

from ovs_jax import UserError, open_dataset

WHOLE = [0, 0, 16, 0, 16, 12, 0, 12]


def open_polygons(directory, format, polygons):
    """Writes (name, coordinates) pairs in `format`, each drawn over the earlier ones."""
    names = list(dict.fromkeys(name for name, _ in polygons))
    pairs = [(name, np.reshape(x, (-1, 2))) for name, x in polygons]
    if format == "yolo":
        rows = (" ".join(map(str, [names.index(n), *(x / SIZE[::-1]).ravel()])) for n, x in pairs)
        return open_dataset(
            write_yolo_dataset(directory, "\n".join(rows), f"train: train\nnames: {names}")
        )
    put(directory / "a.jpg")
    if format == "coco":
        annotations = [
            {"image_id": 7.0, "category_id": names.index(name), "segmentation": [list(x)]}
            for name, x in polygons
        ]
        categories = [{"id": i, "name": name} for i, name in enumerate(names)]
        put(directory / "a.json", create_coco_index(annotations=annotations, categories=categories))
    elif format == "labelme":  # It includes a polygon's right and bottom edges.
        shapes = [
            {"label": name, "points": np.minimum(x, x.max(axis=0) * 0.999).tolist()}
            for name, x in pairs
        ]
        put(directory / "a.json", {"shapes": shapes})
    else:
        labels = "".join(f"<label><name>{name}</name></label>" for name in names)
        shapes = "".join(
            f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in points)}"/>'
            for name, points in pairs
        )
        meta = f"<meta><task><labels>{labels}</labels></task></meta>"
        image = f'<image name="a.jpg" width="16" height="12">{shapes}</image>'
        put(directory / "a.xml", f"<annotations>{meta}{image}</annotations>")
    return open_dataset(directory)


def test_exports_without_outlines_are_rejected(tmp_path):
    box = {"image_id": 7, "category_id": 3, "bbox": [1, 1, 2, 2], "segmentation": [[]]}
    put(tmp_path / "a/a.jpg")
    assert_rejected(put(tmp_path / "a/a.json", create_coco_index(annotations=[box])), "only boxes")
    assert_rejected(put(tmp_path / "a/a.json", create_coco_index(annotations=[])), "no annotations")
    assert_rejected(
        write_yolo_dataset(
            tmp_path / "b", YOLO_TRIANGLE, "train: train\nkpt_shape: [1, 2]\nnames: [a]"
        ),
        "poses",
    )


def test_overlapping_instances_stay_whole_with_smaller_on_top(tmp_path):
    put(tmp_path / "a.jpg", **create_exif_options(6))
    put(
        tmp_path / "a.json", create_coco_index(cat={"segmentation": [[0, 0, 16, 0, 16, 12, 0, 12]]})
    )
    sample = open_dataset(tmp_path)[0]
    np.testing.assert_array_equal(sample.labels, np.rot90(LABELS != 2, -1))
    assert [x.shape.area for x in sample.instances()] == [192, 20]


@pytest.mark.parametrize("format", ["coco", "yolo", "labelme", "cvat"])
@pytest.mark.parametrize("ignore_name", ["__ignore__", "Ignore region"])
def test_background_and_ignore_shapes_are_holes(tmp_path, format, ignore_name):
    polygons = [("plate", WHOLE), ("_background_", CAT), (ignore_name, DOG)]
    dataset = open_polygons(tmp_path, format, polygons)
    np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels("plate", "background", ""))
    ((plate, _),) = dataset[0].instances()
    np.testing.assert_array_equal(plate.mask, LABELS == 0)


@pytest.mark.parametrize("format", ["coco", "yolo", "labelme", "cvat"])
def test_duplicate_shapes_are_one_object(tmp_path, format):
    dataset = open_polygons(tmp_path, format, [("cat", CAT), ("dog", DOG), ("cat", CAT)])
    assert sorted(x.shape.area for x in dataset[0].instances()) == [20, 24]


@pytest.mark.parametrize("format", ["coco", "labelme", "cvat"])
def test_normalized_coordinates_are_scaled(tmp_path, format):
    cat, dog = ((np.reshape(x, (-1, 2)) / SIZE[::-1] + 1e-9).ravel().tolist() for x in (CAT, DOG))
    dataset = open_polygons(tmp_path, format, [("cat", cat), ("dog", dog)])
    np.testing.assert_array_equal(read_pixel_names(dataset), EXPECTED_NAMES)
    with pytest.raises(UserError, match="others are pixels"):
        open_polygons(tmp_path, format, [("cat", cat), ("dog", DOG)])[0]


def test_labels_without_area_are_not_classes(tmp_path):
    lane = (
        '<polyline label="dog" points="1,1;9,9"/><box label="cat" xtl="3" ytl="2" xbr="9" ybr="6"/>'
    )
    put(tmp_path / "coco/a.jpg")
    pose = {"segmentation": [], "bbox": [1, 1, 5, 5], "keypoints": [2, 2, 2]}
    put(tmp_path / "coco/a.json", create_coco_index(cat=pose))
    assert open_cvat_dataset(tmp_path / "cvat", lane).vocabulary.names == ("cat", "background")
    dataset = open_dataset(tmp_path / "coco")
    np.testing.assert_array_equal(
        read_pixel_names(dataset), name_pixels("background", "background", "dog")
    )
    assert dataset.vocabulary.names == ("dog", "background")
