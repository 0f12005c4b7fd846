"""Fine-tune on two domains, then compare the base, plain fine-tuning and interpolation.

python -m ovs_jax.main --config configs/continual.py --workdir DIR --config.data_root=DATA
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.experiment = "continual"
    config.model = "siglip"
    config.checkpoint = ""  # Empty for the shipped weights.
    config.dtype = ""  # Empty selects the fastest dtype for the device.

    # Each dataset is a subdirectory of data_root, with classes.txt, train/ and val/.
    config.data_root = "data"
    config.source = "coco_panoptic"
    config.domains = ("camvid", "clothing")
    config.unseen = ("voc2012", "stanford_background", "aerial_dubai")

    config.steps = 0  # Per fine-tuning run; 0 derives it from the number of images.
    config.images = 0  # The maximum number of images per split; 0 uses all.
    config.seed = 0
    config.batch_size = 0  # Images per call; 0 selects it by model and device.
    config.layout = ConfigDict({"shard_weights": False, "micro_batch": 0, "remat": False})
    return config
