"""Train the decoder of `siglip` on COCO. These settings produced the shipped `siglip_v1`.

python -m ovs_jax.main --config configs/train_source.py --workdir DIR --config.data_root=DATA
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.experiment = "train_source"
    config.model = "siglip"
    config.dtype = ""  # Of the frozen encoders; empty selects the fastest for the device.
    config.seed = 0
    config.layout = ConfigDict({"shard_weights": False, "micro_batch": 0, "remat": False})

    # Classes are merged by name. Only the first dataset labels stuff, so it is sampled more often.
    config.data_root = "data"
    config.sets = ("coco_panoptic/train", "coco_instances/train")
    config.views = (6, 3)  # Cached augmentations per image, 2.8 MB each.
    config.repeats = (2, 1)

    config.recipe = ConfigDict()
    config.recipe.steps = 4000
    config.recipe.batch_size = 4
    config.recipe.learning_rate = 1.5e-3
    config.recipe.weight_decay = 0.05
    config.recipe.clip_norm = 2.0
    config.recipe.zoom = 1.8

    # Parameters that are set after training. "leniency" is the logit margin of the requested
    # classes over the negative classes: a higher value raises recall and false positives.
    config.final_values = ConfigDict({"classes": {"leniency": 1.0}})
    return config
