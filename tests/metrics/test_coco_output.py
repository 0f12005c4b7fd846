"""Written predictions, scored by the standard evaluators."""

import json

import numpy as np
import pytest
import tiny
from cityscapesscripts.evaluation.evalPanopticSemanticLabeling import pq_compute_single_core
from command_line import ovs
from drawn import put
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def write_instance_dataset(directory, federated):
    """Writes overlapping objects with sparse ids. If `federated`, some are relabelled as apples."""
    rng, index = np.random.default_rng(0), {"info": {}, "images": [], "annotations": []}
    names = zip((5, 11, 40), tiny.CLASSES[1:], "rcc", strict=True)
    index["categories"] = [
        {"id": i, "name": x, "synonyms": [], "frequency": f} for i, x, f in names
    ]
    for n in range(100, 108):
        image, labels, segments = tiny.draw_sample("day", rng)
        put(directory / "val" / f"{n}.png", image)
        entry = {"id": n, "file_name": f"{n}.png", "height": 72, "width": 96}
        masks = [segments == 2, segments == 3, np.roll(segments == 2, 9, axis=1)]
        categories = [(5, 11, 40)[labels[masks[i]][0] - 1] for i in (0, 1, 0)]
        if federated:
            # Shifted, since the reader drops exact duplicates and pycocotools does not.
            masks[1], categories[1] = np.roll(masks[0], 1, axis=0), 5
            entry["neg_category_ids"] = [11] * (11 not in categories and n % 2)
            entry["not_exhaustive_category_ids"] = [5] * (n % 3 == 0)
        index["images"].append(entry)
        for mask, category in zip(masks, categories, strict=True):
            runs = rle.encode(np.asfortranarray(mask, np.uint8))
            index["annotations"].append(
                {"id": len(index["annotations"]) + 1, "image_id": n, "category_id": category}
                | {"area": int(mask.sum()), "iscrowd": 0}
                | {"segmentation": runs | {"counts": runs["counts"].decode()}}
            )
    return put(directory / "annotations" / "instances_val.json", index)


@pytest.mark.parametrize("federated", [False, True])
def test_instance_predictions_match_pycocotools_ap(base, tmp_path, federated):
    """LVIS's rules are COCO's, after removing detections of classes that were not annotated."""
    truth = COCO(write_instance_dataset(tmp_path, federated))
    scores = base.evaluate(
        tmp_path, tasks=None if federated else "instance", predictions=tmp_path / "out"
    )
    predictions = json.loads((tmp_path / "out" / "instance_predictions.json").read_text())

    def is_annotated(x):
        present = [entry["category_id"] for entry in truth.imgToAnns[x["image_id"]]]
        return x["category_id"] in present + truth.imgs[x["image_id"]]["neg_category_ids"]

    predictions = [x for x in predictions if not federated or is_annotated(x)]
    evaluator = COCOeval(truth, truth.loadRes(predictions), "segm")
    evaluator.evaluate()
    for x in filter(None, evaluator.evalImgs if federated else ()):
        if x["category_id"] in truth.imgs[x["image_id"]]["not_exhaustive_category_ids"]:
            x["dtIgnore"] |= x["dtMatches"] == 0
    evaluator.accumulate()
    per_class = 100 * evaluator.eval["precision"][:, :, :, 0, -1].mean(axis=(0, 1))
    assert 5 < scores["ap"] == pytest.approx(per_class.mean())
    assert scores.get("ap_rare") == (pytest.approx(per_class[0]) if federated else None)


def test_panoptic_predictions_match_cityscapes_pq(base, fixture_directory, tmp_path):
    data = fixture_directory / "day" / "val"
    scores = base.evaluate(data, tasks="panoptic", predictions=tmp_path)
    predictions = json.loads((tmp_path / "panoptic_predictions.json").read_text())
    truth = json.loads((data / "panoptic.json").read_text())
    for entry in truth["annotations"]:
        ids = np.asarray(Image.open(data / "panoptic" / entry["file_name"]))[..., 0]
        for info in entry["segments_info"]:
            info |= {"iscrowd": 0, "area": np.sum(ids == info["id"])}
    assert [x["image_id"] for x in predictions["annotations"]] == list(range(6))
    pairs = list(zip(truth["annotations"], predictions["annotations"], strict=True))
    categories = {x["id"]: x for x in truth["categories"]}
    directories = data / "panoptic", tmp_path / "panoptic_predictions"
    overall, _ = pq_compute_single_core(0, pairs, *directories, categories).pq_average(
        categories, None
    )
    assert 30 < scores["pq"] == pytest.approx(100 * overall["pq"])


def test_segment_command_writes_loadable_coco_results(base, fixture_directory, tmp_path):
    image_directory = fixture_directory / "day" / "val" / "images"
    command = [
        "segment",
        image_directory,
        "--classes",
        "apple,leaf,plum",
        "--task",
        "instance",
        "--coco",
    ]
    assert ovs(*command, "--out", tmp_path) == 0
    predictions = COCO(tmp_path / "images_of_predictions.json").loadRes(
        str(tmp_path / "instance_predictions.json")
    )
    expected = base.segment(image_directory / "03.png", tiny.CLASSES[1:], task="instance").segments
    assert len(expected) >= 2
    for entry, segment in zip(predictions.imgToAnns[3], expected, strict=True):
        assert predictions.cats[entry["category_id"]]["name"] == segment.name
        np.testing.assert_array_equal(predictions.annToMask(entry), segment.mask)
