"""Small annotation files in each dataset format, all of which describe `drawn.LABELS`."""

import numpy as np
import pytest
from drawn import LABELS, SIZE, name_pixels, put
from PIL import Image

from ovs_jax import UserError, open_dataset
from ovs_jax.data.checks import check_dataset

CLASS_LIST = "background\ncat\ndog"
BINARY = np.uint8(LABELS > 0)
YOLO_TRIANGLE = "0 0 0 1 0 1 1"
FOREGROUND = LABELS > 0
WHITE = np.uint8(255) * FOREGROUND
COLOUR_TABLE = {
    "classes": "name,r,g,b\nbackground,0,0,0\ncat,200,10,30\ndog,10,90,250",
    "table": "classes.csv",
}
COLOURS = np.array([(0, 0, 0), (200, 10, 30), (10, 90, 250)], np.uint8)
NAMES = "background", "cat", "dog"
CAT, DOG = [3, 2, 9, 2, 9, 6, 3, 6], [10, 7, 15, 7, 15, 11, 10, 11]
EXPECTED_NAMES = name_pixels("background", "cat", "dog")


def format_yolo_rows(*class_ids):
    polygons = (np.reshape(x, (-1, 2)) / (16, 12) for x in (CAT, DOG))
    rows = zip(class_ids, polygons, strict=False)
    return "\n".join(" ".join(map(str, [i, *x.ravel()])) for i, x in rows)


def write_files(root, files):
    for name, content in files.items():
        put(root / name, content)
    return root


def assert_rejected(data, message, **options):
    with pytest.raises(UserError, match=message):
        check_dataset(open_dataset(data, **options))


def add_alpha(colours, alpha):
    return np.dstack([np.broadcast_to(colours, (*SIZE, 3)), alpha]).astype(np.uint8)


def write_mask_dataset(
    directory, mask=LABELS, classes="background\ncat\ndog", table="classes.txt", name="a.png"
):
    put(directory / "images" / "a.jpg")
    put(directory / "masks" / name, mask)
    put(directory / table, classes)
    return directory


def create_palette_image(indices, colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.ravel(colours).tolist())
    return image


def create_coco_index(name="a.jpg", cat=None, **changes):
    cat = {"image_id": 7, "category_id": 90, "segmentation": [CAT]} | (cat or {})
    return {
        "images": [{"id": 7, "file_name": name, "height": SIZE[0], "width": SIZE[1]}],
        "categories": [{"id": 3, "name": "dog"}, {"id": 90, "name": "cat"}],
        "annotations": [cat, {"image_id": 7, "category_id": 3, "segmentation": [DOG]}],
    } | changes


def open_cvat_dataset(directory, shapes, subset=""):
    labels = "".join(f"<label><name>{x}</name></label>" for x in ("cat", "dog"))
    image = f'<image id="0" name="a.jpg" {subset} width="16" height="12">{shapes}</image>'
    text = f"<annotations><meta><task><labels>{labels}</labels></task></meta>{image}</annotations>"
    put(directory / "images" / subset[8:-1] / "a.jpg")
    put(directory / "annotations.xml", text)
    return open_dataset(directory)


def write_yolo_dataset(directory, text, index="train: ../train/images\nnames: ['cat', no]"):
    put(directory / "train" / "images" / "a.jpg")
    put(directory / "train" / "images" / "empty.jpg")
    put(directory / "train" / "labels" / "a.txt", text)
    put(directory / "data.yaml", index)
    return directory


YOLO_ROWS = format_yolo_rows(0, 1)
