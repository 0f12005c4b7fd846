"""Evaluate any model, with any domains, on a list of datasets.

python -m ovs_jax.main --config configs/evaluate.py --workdir DIR --config.data_root=DATA
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.experiment = "evaluate"

    # These are the options of `ovs_jax.load`. An empty value selects the default.
    config.model = "siglip"
    config.checkpoint = ""
    config.domains = ()  # Directories.
    config.routing = ""  # "paper", or weights such as "street=1,shop=0.5".
    config.source_file = ""  # From `ovs fit-source`.
    config.seen_classes = ""
    config.dtype = ""
    config.exact = False
    config.short_edge = 0
    config.long_edge = 0

    # Each dataset is a subdirectory of data_root, in any format. Its val split is evaluated.
    config.data_root = "data"
    config.sets = ("coco_panoptic", "voc2012", "camvid")
    config.tasks = ()  # Empty for each dataset's default. Without instances, only "semantic".
    config.predictions = False  # Also writes panoptic and instance results as COCO JSON.
    config.tile = 0
    config.images = 0  # The maximum number of images to evaluate per dataset; 0 uses all.
    config.batch_size = 0  # Images per call; 0 selects it by model and device.
    config.layout = ConfigDict({"shard_weights": False})
    return config
