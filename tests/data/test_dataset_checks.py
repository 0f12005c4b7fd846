import numpy as np
import pytest
from drawn import LABELS, SIZE, put, read_pixel_names
from format_support import EXPECTED_NAMES, FOREGROUND, WHITE, write_mask_dataset
from PIL import Image

from ovs_jax import UserError, inspect, open_dataset
from ovs_jax.data.checks import check_dataset, check_scorable_labels


@pytest.mark.parametrize(
    ("options", "subject"),
    [
        ({"mask": 0 * LABELS}, "only 'background'"),
        ({"mask": WHITE}, "only 'background'"),
        ({"mask": np.uint8(FOREGROUND), "classes": "0: void\n1: crack"}, "only 'crack'"),
        ({"mask": WHITE | 255}, "no class"),
    ],
)
def test_dataset_with_under_two_classes_cannot_be_scored(tmp_path, options, subject):
    dataset = check_dataset(open_dataset(write_mask_dataset(tmp_path, **options)))
    with pytest.raises(UserError, match=f"cannot be scored by mIoU: {subject} has"):
        check_scorable_labels(dataset)
    assert "cannot be scored" in inspect(tmp_path)[0].notes[-1]


def test_last_class_saved_as_255_is_reported(tmp_path, caplog):
    check_dataset(open_dataset(write_mask_dataset(tmp_path, np.uint8([0, 1, 255])[LABELS])))
    assert '"255: dog"' in caplog.text
    put(tmp_path / "classes.txt", "0: background\n1: cat\n255: dog")
    np.testing.assert_array_equal(read_pixel_names(open_dataset(tmp_path)), EXPECTED_NAMES)


def test_evaluate_rejects_one_remaining_class(base, tmp_path):
    with pytest.raises(UserError, match="only 'crack' has"):
        base.evaluate(write_mask_dataset(tmp_path, WHITE, "crack"), ignore="background")


def test_over_255_classes_round_trip(base, tmp_path):
    classes = [f"{a}{b}{c}" for a in "abcdefg" for b in "abcdefg" for c in "abcdefg"]
    directory = write_mask_dataset(
        tmp_path, np.uint16([255, 342, 65535])[LABELS], "\n".join(classes)
    )
    np.testing.assert_array_equal(
        open_dataset(directory)[0].labels, np.array([255, 342, -1])[LABELS]
    )
    # The predicted class is moved to the last index, and the saved result serves as labels.
    image = directory / "images" / "a.jpg"
    classes.append(classes.pop(base.segment(image, classes, exhaustive=True).labels[0, 0]))
    base.segment(image, classes, exhaustive=True).save(tmp_path / "out" / "a")
    saved = np.array(Image.open(tmp_path / "out" / "a.labels.png"))
    assert saved[0, 0] == 342
    area = np.sum(saved == 342)
    saved[0, 0] = 255  # mIoU requires a second class.
    scores = base.evaluate(write_mask_dataset(tmp_path, saved, "\n".join(classes)))
    assert scores["per_class"][classes[342]]["miou"] == pytest.approx(100 - 100 / area, abs=0.01)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_check_dataset_detects_truncated_image(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
    path = put(write_mask_dataset(tmp_path) / "images" / f"b.{suffix}", noise)
    put(tmp_path / "masks" / "b.png", LABELS)
    path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(UserError, match=f"b.{suffix}"):
        check_dataset(open_dataset(tmp_path))
    errors = []
    assert [x.name for x in check_dataset(open_dataset(tmp_path), errors.append).readers] == [
        "a.jpg"
    ]
    assert len(errors) == 1
