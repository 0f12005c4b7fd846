import numpy as np
import pytest
from cityscapesscripts.helpers.labels import labels as cityscapes
from drawn import LABELS, SIZE, name_pixels, put, read_pixel_names
from format_support import (
    BINARY,
    EXPECTED_NAMES,
    assert_rejected,
    create_coco_index,
    write_mask_dataset,
)

from ovs_jax import UserError, inspect, open_dataset
from ovs_jax.data.checks import check_dataset
from ovs_jax.data.formats import FORMATS
from ovs_jax.data.formats.layouts import LAYOUTS
from ovs_jax.models.fcclip.family import LARGE, FcClip
from ovs_jax.models.interface import Options

# The image, the mask, its values for ignore and for the first and last class, and their number.
CASES = """
cityscapes leftImg8bit/val/ulm/a_leftImg8bit.png gtFine/val/ulm/a_gtFine_labelIds.png 4 7 33 19
gta5 GTA5/images/00001.png GTA5/labels/00001.png 34 7 33 19
dark_zurich rgb_anon/val/night/G/a_rgb_anon.png gt/val/night/G/a_gt_labelTrainIds.png 255 0 18 19
foggy_zurich RGB/G/1.0_frame.png gt_labelIds/G/1.0_frame.png 0 7 33 19
bdd100k images/10k/val/a.jpg labels/sem_seg/masks/val/a.png 255 0 18 19
ade20k_847 ADE20K_2021_17_01/images_detectron2/validation/a.jpg ADE20K_2021_17_01/annotations_detectron2/validation/a.tif 65535 0 846 847
ade20k_150 ADEChallengeData2016/images/validation/a.jpg ADEChallengeData2016/annotations/validation/a.png 0 1 150 150
pascal_context_59 images/validation/a.jpg annotations_ctx59/validation/a.png 255 0 58 59
pascal_context_459 images/validation/a.jpg annotations_ctx459/validation/a.tif 65535 0 458 459
voc images/validation/a.jpg annotations_pascal21/validation/a.png 255 0 20 21
voc20 images/validation/a.jpg annotations_pascal20/validation/a.png 255 0 19 20
coco_stuff val2017/a.jpg stuffthingmaps_detectron2/val2017/a.png 255 0 170 171
coco_stuff val2017/a.jpg stuffthingmaps/val2017/a.png 255 0 181 171
coco_stuff cocostuff/images/val2017/000000000139.jpg cocostuff/annotations/val2017/000000000139.png 255 0 181 171
mapillary validation/images/a.jpg validation/v1.2/labels/a.png 65 0 64 65
mapillary_v2 validation/images/a.jpg validation/v2.0/labels/a.png 123 0 122 116
"""  # noqa: E501


@pytest.mark.parametrize("case", CASES.strip().splitlines(), ids=lambda case: case.split()[0])
def test_benchmark_is_detected_with_classes_and_ignore_value(tmp_path, case):
    format, image, mask, *values, count = case.split()
    put(tmp_path / image)
    put(tmp_path / mask, np.array(values, np.uint16 if mask.endswith("tif") else np.uint8)[LABELS])
    for path in (tmp_path, (tmp_path / image).parent):
        dataset = check_dataset(open_dataset(path))
        assert (dataset.format, dataset.protocol.benchmark) == (format, format)
        assert len(dataset.vocabulary) == int(count)
        np.testing.assert_array_equal(dataset[0].labels, np.array([-1, 0, int(count) - 1])[LABELS])


def test_every_layout_is_in_formats():
    assert {layout.format for layout in LAYOUTS} < set(FORMATS)


def test_cityscapes_ids_and_crowds_match_official_scripts(tmp_path):
    ids = np.resize(np.arange(34), SIZE)
    objects = np.where((ids >= 24) & (np.arange(SIZE[0])[:, None] > 3), ids * 1000 + 1, ids)
    put(tmp_path / "leftImg8bit/val/ulm/a_leftImg8bit.png")
    put(tmp_path / "gtFine/val/ulm/a_gtFine_color.png")
    put(tmp_path / "gtFine/val/ulm/a_gtFine_labelIds.png", np.uint8(ids))
    put(tmp_path / "gtFine/val/ulm/a_gtFine_instanceIds.png", np.uint16(objects))
    dataset = open_dataset(tmp_path)
    sample = dataset[0]
    names = np.array(["" if x.ignoreInEval else x.name for x in cityscapes])
    np.testing.assert_array_equal(read_pixel_names(dataset), names[ids])
    np.testing.assert_array_equal(
        sample.labels % 256, np.array([x.trainId for x in cityscapes])[ids]
    )
    is_thing = np.array([x.hasInstances and not x.ignoreInEval for x in cityscapes])[ids]
    np.testing.assert_array_equal(sample.crowd[sample.segments], is_thing & (objects < 1000))
    assert dataset.protocol.tasks == ("semantic", "panoptic")


def test_bdd100k_bitmasks_give_classes_and_crowds(tmp_path):
    put(tmp_path / "images/10k/val/a.jpg")
    colours = np.uint8([(7, 0, 0, 1), (35, 4, 1, 0), (35, 2, 0, 9)])
    put(tmp_path / "labels/pan_seg/bitmasks/val/a.png", colours[LABELS])
    dataset = open_dataset(tmp_path)
    np.testing.assert_array_equal(read_pixel_names(dataset), name_pixels("road", "car", "car"))
    assert {x.shape.area: x.crowd for x in dataset[0].instances()} == {148: 0, 24: 0, 20: 1}


def test_ambiguous_layout_requires_format(tmp_path):
    put(tmp_path / "a/images/1.png", np.zeros((120, 160, 3), np.uint8))
    put(tmp_path / "a/labels/1.png", np.full((119, 160), 26, np.uint8))
    with pytest.raises(UserError, match=r"No classes\.txt"):
        open_dataset(tmp_path / "a")
    assert (read_pixel_names(open_dataset(tmp_path / "a", format="gta5")) == "car").all()
    put(tmp_path / "b/images/validation/a.jpg")
    for name in ("59", "459"):
        put(tmp_path / f"b/annotations_ctx{name}/validation/a.png", LABELS)
    with pytest.raises(UserError, match="could be pascal_context_459 or pascal_context_59"):
        open_dataset(tmp_path / "b")


def test_family_uses_published_image_size_of_benchmark():
    def size(benchmark, **options):
        family = FcClip(LARGE, Options(exact=True, **options))
        return family.adapt_to_benchmark(benchmark).size_for(1024, 2048)

    assert (size("cityscapes"), size("voc")) == ((1024, 2048), (667, 1333))
    assert size("cityscapes", short_edge=512) == (512, 1024)


def test_benchmark_classes_are_assumed_with_note_and_not_from_file_name(tmp_path):
    put(tmp_path / "voc/JPEGImages/a.jpg")
    put(tmp_path / "voc/SegmentationClass/a.png", LABELS)
    assert any("Pascal VOC are assumed" in x for x in open_dataset(tmp_path / "voc").notes)

    put(tmp_path / "toys/a.jpg")
    put(tmp_path / "toys/stuff_val.json", create_coco_index())
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path / "toys")), EXPECTED_NAMES)

    root = tmp_path / "my_coco_stuff"
    put(root / "images/val/a.jpg")
    put(root / "annotations/val/a.png", LABELS)
    with pytest.raises(UserError, match=r"No classes\.txt"):
        open_dataset(root)
    assert "assumed to be those of coco_stuff" in inspect(root, format="coco_stuff")[0].notes[0]


def test_bdd100k_reports_unpaired_files(tmp_path):
    for index in range(8):
        put(tmp_path / f"images/10k/train/{index}.jpg")
        put(tmp_path / f"labels/sem_seg/masks/train/{index + 6}.png", LABELS)
    dataset = open_dataset(tmp_path, purpose="train")
    assert [x.name for x in dataset.readers] == ["6.jpg", "7.jpg"]
    assert "no mask are skipped: 0.jpg, 1.jpg" in dataset.notes[1]
    assert "no image are skipped: 10.png" in dataset.notes[2]
    put(tmp_path / "images/10k/train/extra.jpg")
    with pytest.raises(UserError, match="has no labels"):
        open_dataset(tmp_path)


def test_custom_dataset_does_not_get_benchmark_classes(tmp_path):
    put(tmp_path / "a/VOC2007/JPEGImages/a.jpg")
    put(tmp_path / "a/VOC2007/SegmentationClass/a.png", LABELS)
    expected = name_pixels("background", "cat", "dog")
    np.testing.assert_array_equal(
        read_pixel_names(open_dataset(tmp_path / "a", classes=["cat", "dog"])), expected
    )
    put(tmp_path / "a/classes.txt", "cat\ndog")
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path / "a")), expected)
    assert_rejected(write_mask_dataset(tmp_path / "SegTask", table="notes.txt"), r"No classes\.txt")


def test_benchmark_split_is_detected_from_parent_directory(tmp_path):
    put(tmp_path / "validation/images/a.jpg")
    put(tmp_path / "validation/labels/a.png", BINARY)
    rows = [
        {"readable": x, "evaluate": x != "Unlabeled", "instances": True}
        for x in ("Unlabeled", "Bird")
    ]
    put(tmp_path / "config.json", {"labels": rows})
    np.testing.assert_array_equal(
        read_pixel_names(open_dataset(tmp_path / "validation")), name_pixels("", "Bird", "Bird")
    )
