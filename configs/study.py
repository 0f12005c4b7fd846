"""Every baseline and ablation of Hwang, Oh and Choe, on `siglip`. Requires `.[plots]`.

python -m ovs_jax.main --config configs/study.py --workdir DIR --config.data_root=DATA
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.experiment = "study"
    config.model = "siglip"
    config.checkpoint = ""  # Empty for the model's default weights.
    config.dtype = ""  # Empty selects the fastest dtype for the device.
    config.exact = False
    config.short_edge = 0
    config.long_edge = 0
    config.seen_classes = ""
    config.base_steps = 0  # If positive, the base decoder is retrained from scratch on the source.

    # Each dataset is a subdirectory of data_root, with a training and a validation split.
    config.data_root = "data"
    config.source = "coco_panoptic"
    config.domains = ("camvid", "clothing")
    config.unseen = ("voc2012", "stanford_background", "aerial_dubai")
    config.further = config.get_oneway_ref("unseen")  # Trained only for the table "crowd".
    # By dataset: its `folder`, `format`, `classes` file and `tasks`. Tables show the first task.
    config.options = ConfigDict()
    config.training_images = 120  # The maximum number of images per split; 0 uses all.
    config.images = 0

    # "main" is always built. "single" repeats it with one domain at a time.
    config.tables = ("ablations", "sweep", "compression", "crowd")
    config.published = ""  # A file in configs/published with scores to compare against.
    config.seeds = (0, 1, 2)

    # The training budget per method and domain. 0 selects the family's default.
    config.steps = 100
    config.training_batch = 0
    config.views = 1
    config.source_views = 1

    # Each method's strength is searched on a geometric grid: (initial value, factor).
    config.trials = 3
    config.strengths = ConfigDict(
        {"joint": (1, 2), "replay": (1, 3), "lwf": (1, 3), "ewc": (100, 10), "prompts": (10, 3)}
    )
    config.replayed = 10  # Replayed images per earlier class.
    config.fisher_samples = 100

    config.temperatures = (0.0001, 0.001, 0.1, 1.0)
    config.sweep = (0.0, 0.25, 0.5, 0.75, 1.0)
    config.factors = (10, 20)

    config.quick = False  # A smoke test: every row on a few images, with meaningless scores.
    config.when_quick = ConfigDict(
        {"seeds": (0,), "steps": 4, "views": 1, "trials": 1, "fisher_samples": 2, "images": 2}
        | {"training_images": 6, "training_batch": 1, "long_edge": 128}  # Few shapes to compile.
    )
    config.batch_size = 0  # Images per call; 0 selects it by model and device.
    config.layout = ConfigDict({"shard_weights": False, "micro_batch": 0, "remat": False})
    return config
