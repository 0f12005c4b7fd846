"""The analyses of the MADA paper, for MADA and ridge regression. Requires `.[plots]`.

python -m ovs_jax.main --config configs/mada.py --workdir DIR --config.data_root=DATA
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.experiment = "mada"
    config.model = "siglip"
    config.checkpoint = ""  # Empty for the model's default weights.
    config.dtype = ""  # Empty selects the fastest dtype for the device.
    config.exact = False
    config.short_edge = 0
    config.published = ""  # A file in configs/published with scores to compare against.

    # Each dataset is a subdirectory of data_root, with a training and a validation split.
    config.data_root = "data"
    config.options = ConfigDict()  # By dataset: its `folder`, `format` and `classes` file.
    config.domains = ("camvid", "clothing", "aerial_dubai")
    config.others = ("coco_panoptic", "voc2012")  # Only evaluated, to measure forgetting.

    config.shots = (1, 5, 10, 20, 50, 100, 200)
    config.seeds = (0, 1, 2)

    # The other analyses use these shots, and the first seed.
    config.main_shots = 50
    config.mu1 = (20, 50, 100, 200, 500, 1000, 2000)
    config.strength = (1, 2, 4, 8, 16, 32)

    config.images = 0  # The maximum number of images to evaluate per dataset; 0 uses all.
    config.batch_size = 0  # Images per call; 0 selects it by model and device.
    config.layout = ConfigDict({"shard_weights": False})
    return config
