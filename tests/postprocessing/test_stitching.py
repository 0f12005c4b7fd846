"""Stitching of synthetic tile predictions, and tiled inference end to end."""

import numpy as np
import pytest
import tiny
from drawn import put
from postprocessing_support import create_config, postprocess

from ovs_jax import Segmenter, UserError
from ovs_jax.ops.tiling import Tiling
from ovs_jax.postprocessing.interface import Prediction
from ovs_jax.postprocessing.mask2former import MaskPostprocessor
from ovs_jax.postprocessing.stitching import Stitcher, get_tile_configs


def stitch_tiles(tiling, task, predict, exhaustive=False):
    config, postprocessor = create_config(task, "abc", {1, 2}, exhaustive), MaskPostprocessor()
    stitcher, configs = Stitcher(tiling, config), get_tile_configs(config)
    for prediction in map(predict, tiling):
        stitcher.add(postprocess(prediction, x, postprocessor, tiling.tile_size) for x in configs)
    result = stitcher.get_result()
    return result.labels, result.segments


@pytest.mark.parametrize("task", ["semantic", "panoptic", "instance"])
@pytest.mark.parametrize("side", [64, 90, 170])
def test_stitcher_reconstructs_segments(task, side):
    ids, classes = np.zeros((200, 310), int), np.array([0, 1, 1, 2, 3])
    ids[20:60, 10:300], ids[60:190, 100:140], ids[100:130, 200:220], ids[150:, 250:] = 1, 2, 3, 4

    def predict(box):
        logits = np.where(ids[box] == np.arange(5)[:, None, None], 9, -9).astype(np.float32)
        return Prediction(logits, np.eye(4, dtype=np.float32)[classes])

    labels, segments = stitch_tiles(Tiling.create(ids.shape, side), task, predict)
    expected = np.array([-1 if task == "instance" else 0, 1, 1, 2, -1])
    np.testing.assert_array_equal(labels, expected[ids])
    groups = {"semantic": [[0], [1, 2], [3]], "panoptic": [[0], [1], [2], [3]]}
    masks = [np.isin(ids, group) for group in groups.get(task, [[1], [2], [3]])]
    assert sorted(x.mask.tobytes() for x in segments) == sorted(x.tobytes() for x in masks)


def test_blending_leaves_no_seam():
    """Adjacent tiles predict boundaries 20 rows apart; the blended boundary is continuous."""
    tiling = Tiling.create((128, 500), 128)

    def predict(box):
        boundary_row = 54 + 20 * (tiling.cols.index(box[1]) % 2)
        logits = np.tile((np.arange(128, dtype=np.float32) - boundary_row)[:, None] / 12, 128)
        return Prediction(np.stack([logits, -logits]), np.eye(2, 4, dtype=np.float32))

    heights = stitch_tiles(tiling, "semantic", predict, exhaustive=True)[0].sum(axis=0)
    assert np.ptp(heights) >= 19
    assert np.abs(np.diff(heights)).max() <= 2


def test_tiling_recovers_objects_lost_by_downscaling(base, tmp_path):
    rng = np.random.default_rng(0)
    samples = [[tiny.draw_sample("day", rng) for _ in range(6)] for _ in range(8)]
    image, labels = (np.vstack([np.hstack([x[i] for x in row]) for row in samples]) for i in (0, 1))
    put(tmp_path / "images" / "a.png", image), put(tmp_path / "labels" / "a.png", labels)
    put(tmp_path / "classes.txt", "\n".join(tiny.CLASSES))
    untiled, tiled = (base.evaluate(tmp_path, tile=tile)["miou"] for tile in (None, 96))
    assert tiled > max(untiled + 15, 70)

    small_image = samples[0][0][0]
    results = list(
        base.segment_many([small_image, image, small_image], tiny.CLASSES, tile=96, exhaustive=True)
    )
    assert np.mean(results[1].labels == labels) > 0.85
    untiled_result = base.segment(small_image, tiny.CLASSES, exhaustive=True)
    np.testing.assert_array_equal(results[2].labels, untiled_result.labels)

    put(tmp_path / "labels" / "a.png", np.uint8([0, 2, 1, 3])[labels])
    domain = base.adapt(tmp_path, tile=96, strength=30)
    adapted = Segmenter(base.engine, base.base, [domain], None).evaluate(tmp_path, tile=96)
    assert domain.report["images"] == 36
    assert adapted["miou"] > base.evaluate(tmp_path, tile=96)["miou"] + 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": 8}, "from 64"),
        ({"tile": 64}, "limit is 5000"),
        ({"tile": 64, "output_size": (9, 9)}, "output_size"),
    ],
)
def test_segment_rejects_invalid_tile_options(base, options, message):
    with pytest.raises(UserError, match=message):
        base.segment(np.zeros((4000, 4000), np.uint8), "apple", **options)
