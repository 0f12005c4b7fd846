"""Real exports and downloads, checked against each format's reference library if possible."""

import json

import numpy as np
import pytest
from drawn import read_pixel_names
from PIL import Image
from pycocotools.coco import COCO

from ovs_jax import inspect, open_dataset
from ovs_jax.data.formats.tables import Table
from ovs_jax.data.vocabulary import Vocabulary, normalize_name

FORMATS = {
    "ade20k_full": "ade20k_847",
    "cvat_coco": "coco_instances",
    "cvat_xml": "cvat",
    "mapillary_vistas": "mapillary",
    "mapillary_vistas_crop": "mapillary",
    "roboflow_coco": "coco_instances",
    "roboflow_png_mask": "masks",
    "voc2012": "voc",
    "yolo_seg": "yolo",
}


def test_every_sample_is_detected_and_valid(samples):
    for directory in samples.glob("*/"):
        for report in inspect(directory):
            assert (report.format, report.problems) == (
                FORMATS.get(directory.name, directory.name),
                (),
            )
            assert report.images


@pytest.mark.parametrize(
    "index",
    [
        "coco_instances/annotations/instances_val2017.json",
        "cvat_coco/annotations/instances_default.json",
        "roboflow_coco/train/_annotations.coco.json",
        "lvis/lvis_val_100.json",
    ],
)
def test_instances_match_pycocotools(samples, index):
    dataset, coco = open_dataset(samples / index), COCO(samples / index)
    for reader in dataset.readers:
        sample, entries = reader.sample(), coco.imgToAnns[reader.id]
        masks = np.array([coco.annToMask(entry) for entry in entries], bool)
        expected = [(x["category_id"], m.tobytes()) for x, m in zip(entries, masks, strict=True)]
        actual = [(dataset.category_ids[x.label], x.mask.tobytes()) for x, _ in sample.instances()]
        assert sorted(actual) == sorted(expected)
        ids = np.array([x or -1 for x in dataset.category_ids] + [-2])[sample.labels]
        alone = masks.sum(axis=0) == 1
        categories = np.array([x["category_id"] for x in entries])[masks.argmax(axis=0)]
        np.testing.assert_array_equal(ids[alone], categories[alone])
        assert (ids[~masks.any(axis=0)] == (-2 if "lvis" in index else -1)).all()


def test_coco_stuff_includes_thing_annotations(samples):
    dataset = open_dataset(samples / "coco_instances", format="coco_stuff")
    assert (len(dataset.vocabulary), len(dataset.vocabulary.things)) == (171, 80)
    stuff = COCO(samples / "coco_instances/annotations/stuff_val2017.json")
    for entry in stuff.imgToAnns[dataset.readers[0].id]:
        if (name := stuff.cats[entry["category_id"]]["name"]) != "other":
            assert np.mean(read_pixel_names(dataset)[stuff.annToMask(entry) > 0] == name) > 0.97


def test_panoptic_areas_match_index(samples):
    dataset = open_dataset(samples / "coco_panoptic")
    index = json.loads((samples / "coco_panoptic/panoptic_examples.json").read_text())
    for reader, entry in zip(dataset.readers, index["annotations"], strict=True):
        actual = [
            (dataset.category_ids[x.label], x.area, c) for x, c in reader.sample().instances()
        ]
        expected = [(x["category_id"], x["area"], x["iscrowd"]) for x in entry["segments_info"]]
        assert sorted(actual) == sorted(expected)


@pytest.mark.parametrize(
    ("directory", "format", "shift"),
    [
        ("ade20k_150", None, 1),
        ("bdd100k", None, 0),
        ("mapillary_vistas/v2.0", None, 0),
        ("mapillary_vistas_crop", None, 0),
        ("roboflow_png_mask", None, 0),
        ("voc2012", None, 0),
        ("voc2012", "voc20", 1),
    ],
)
def test_labels_match_mask_files(samples, directory, format, shift):
    reader = open_dataset(samples / directory, format=format).readers[0]
    raw = np.asarray(Image.open(reader.origin)).astype(int)
    np.testing.assert_array_equal(reader.labels(), np.where(raw == 255, -1, raw - shift))


def test_full_ade20k_labels_match_instance_masks(samples):
    dataset = open_dataset(samples / "ade20k_full")
    image, labels = dataset.readers[0].image, dataset[0].labels
    objects = json.loads(image.with_suffix(".json").read_bytes())["annotation"]["object"]
    whole = [
        x for x in objects if x["name_ndx"] in dataset.category_ids and not x["parts"]["part_level"]
    ]
    assert len(whole) > 10
    for entry in whole:
        visible = np.asarray(Image.open(image.parent / entry["instance_mask"])) == 255
        (label,) = np.unique(labels[visible])
        assert ", ".join(dataset.vocabulary.classes[label]) == entry["name"]


def test_shipped_classes_match_fcclip_order(samples):
    for shipped_name, fcclip_name in {
        **{x: x for x in ("ade20k_150", "ade20k_847", "cityscapes", "coco_stuff")},
        **{f"pascal_context_{n}": f"pascal_ctx_{n}" for n in (59, 459)},
        "mapillary": "mapillary_vistas",
    }.items():
        path = samples.parent / f"vocabularies/fcclip/{fcclip_name}_with_prompt_eng.txt"
        shipped = Table.load_shipped(shipped_name).vocabulary
        pairs = zip(shipped.classes, Vocabulary.read(path).classes, strict=True)
        matches = [bool({*map(normalize_name, a)} & {*map(normalize_name, b)}) for a, b in pairs]
        assert np.mean(matches) > 0.8
