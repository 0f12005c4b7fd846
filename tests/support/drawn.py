"""Writing small labelled datasets."""

import json

import numpy as np
from PIL import Image

SIZE = 12, 16
LABELS = np.zeros(SIZE, np.uint8)
LABELS[2:6, 3:9], LABELS[7:11, 10:15] = 1, 2


def put(path, content=None, **options):
    """Writes text, JSON, an array or a PIL image; by default, a grey image of `SIZE`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content)
    if isinstance(content, str):
        path.write_bytes(content.encode())
        return path
    content = np.full((*SIZE, 3), 90, np.uint8) if content is None else content
    image = content if isinstance(content, Image.Image) else Image.fromarray(content)
    image.save(path, **options)
    return path


def create_exif_options(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def read_pixel_names(dataset, index=0):
    """Returns each pixel's class name, or "" where it is ignored."""
    return np.array([*dataset.vocabulary.names, ""])[dataset[index].labels]


def name_pixels(*names):
    """Returns `LABELS` with each value replaced by its entry of `names`."""
    return np.array(names)[LABELS]
