import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from ovs_jax.data.formats import labelme, rasterizing


def test_box_rotation_is_clockwise():
    box = rasterizing.create_box(10, 18, 30, 22)
    mask = rasterizing.fill_polygons([box], (40, 40), degrees=45).to_segment(0, (40, 40)).mask
    assert (mask[25, 25], mask[14, 14], mask[14, 25]) == (True, True, False)


@pytest.mark.parametrize("seed", range(20))
def test_windows_equal_whole_image_rasterizers(seed):
    rng, size = np.random.default_rng(seed), (150, 211)
    points = rng.uniform(0, 200, 2) + rng.normal(size=(7, 2)) * rng.choice([1, 10, 150])
    expected = rle.decode(rle.frPyObjects([points.ravel().tolist()], *size))[..., 0]
    actual = rasterizing.fill_polygons([points], size).to_segment(0, size).mask
    np.testing.assert_array_equal(actual, expected)

    noise = rng.random(size) < rng.choice([0, 1e-4, 0.5, 1])
    window = rasterizing.decode_coco_rle(rle.encode(np.asfortranarray(noise, np.uint8)), size)
    np.testing.assert_array_equal(window.to_segment(0, size).mask, noise)

    image = Image.new("L", size[::-1])
    ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=1, outline=1)
    actual = labelme._draw_shape("polygon", [points], size).to_segment(0, size).mask
    assert np.sum(actual != np.asarray(image)) <= 2  # Pillow rounds edges in float32.


def test_rasterizing_allocates_only_the_box():
    box, size = rasterizing.create_box(1000, 2000, 1020, 2020), (3000, 4000)
    rasterizing.fill_polygons([box], size)
    tracemalloc.start()
    windows = rasterizing.fill_polygons([box], size), labelme._draw_shape("polygon", [box], size)
    areas = [window.to_segment(0, size).area for window in windows]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert areas == [400, 441]
    assert peak < 200_000
