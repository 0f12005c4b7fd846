import numpy as np
import pytest
from drawn import LABELS, name_pixels, put, read_pixel_names
from format_support import write_files
from PIL import Image

from ovs_jax import UserError, open_dataset
from ovs_jax.data.checks import check_dataset


def test_tfds_reads_prepared_dataset(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    class Boxes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.2.0")

        def _info(self):
            mask = tfds.features.LabeledImage(labels=["background", "cat", "dog"])
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "truth": mask})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            return {"train": self._generate_examples(3), "validation": self._generate_examples(2)}

        def _generate_examples(self, count):
            image, mask = put(tmp_path / "a.png", np.dstack([LABELS] * 3)), tmp_path / "b.png"
            Image.fromarray(LABELS).save(mask)
            return ((i, {"image": str(image), "truth": str(mask)}) for i in range(count))

    builder = Boxes(data_dir=tmp_path / "data", file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data"))
    dataset = check_dataset(open_dataset("tfds:boxes"))
    assert (len(dataset), len(open_dataset("tfds:boxes:1.2.0", purpose="train"))) == (2, 3)
    np.testing.assert_array_equal(
        read_pixel_names(dataset, 1), name_pixels("background", "cat", "dog")
    )
    np.testing.assert_array_equal(dataset[1].image[..., 0], LABELS)
    with pytest.raises(UserError, match="tfds build other"):
        open_dataset("tfds:other")


def test_tfds_scene_parse150_is_rejected(tmp_path):
    info = {"name": "scene_parse150", "fileFormat": "array_record", "splits": [{"name": "test"}]}
    with pytest.raises(UserError, match="instance masks"):
        open_dataset(write_files(tmp_path, {"dataset_info.json": info, "features.json": {}}))
