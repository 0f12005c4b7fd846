"""The tables of Hwang, Oh and Choe, reproduced with the official weights and full datasets.

python -m ovs_jax.main --config configs/paper_interpolation.py:VARIANT --workdir DIR \\
    --config.data_root=DATA
"""

import runpy
from pathlib import Path

from ml_collections import ConfigDict

CONFIG_DIRECTORY = Path(__file__).parent
ALL_TASKS = "panoptic", "instance", "semantic"
DATASETS = {  # The directory, the format, FC-CLIP's list of synonyms, and the tasks.
    "coco": ("coco", "coco_panoptic", "coco_panoptic", ALL_TASKS),
    "cityscapes": ("cityscapes", "cityscapes", "cityscapes", ALL_TASKS),
    "ade20k": ("ADEChallengeData2016", "ade20k_150", "ade20k_150", ALL_TASKS),
    "lvis": ("lvis", "lvis", "lvis_1203", ("instance",)),
    "bdd100k": ("bdd100k", "bdd100k_panoptic", "", ("panoptic",)),
    "mapillary": ("mapillary_vistas", "mapillary", "mapillary_vistas", ("semantic",)),
    "pc59": ("pascal_ctx_d2", "pascal_context_59", "pascal_ctx_59", ("semantic",)),
    "pc459": ("pascal_ctx_d2", "pascal_context_459", "pascal_ctx_459", ("semantic",)),
    "pas20": ("VOCdevkit", "voc20", "", ("semantic",)),
    "pas21": ("VOCdevkit", "voc", "pascal_voc_21", ("semantic",)),
    "a847": ("ADE20K_2021_17_01", "ade20k_847", "ade20k_847", ("semantic",)),
    "gta5": ("GTA5", "gta5", "cityscapes", ("semantic",)),
    "dark_zurich": ("Dark_Zurich", "dark_zurich", "cityscapes", ("semantic",)),
    "foggy_zurich": ("Foggy_Zurich", "foggy_zurich", "cityscapes", ("semantic",)),
}
UNSEEN_DATASETS = tuple(DATASETS)[3:11]
VARIANTS = {
    "fcclip": {
        "unseen": UNSEEN_DATASETS,
        "tables": ("single", "ablations", "sweep", "compression"),
    },
    "cityscapes": {
        "domains": ("cityscapes",),
        "unseen": ("ade20k", *UNSEEN_DATASETS),
        "tables": ("ablations",),
    },
    "ade20k": {
        "domains": ("ade20k",),
        "unseen": ("cityscapes", *tuple(DATASETS)[11:]),
        "tables": ("ablations",),
    },
    "xdecoder": {"model": "xdecoder_l", "tables": ("single",)},
    "ade20k_source": {
        "source": "ade20k",
        "domains": ("coco", "cityscapes"),
        "tables": ("single",),
        "base_steps": 160_000,
        "seen_classes": "fcclip:ade20k_150",
    },
}


def get_config(variant: str = "fcclip") -> ConfigDict:
    if variant not in VARIANTS:
        raise KeyError(f"Unknown variant {variant!r}. Choose from: {', '.join(VARIANTS)}.")
    config = runpy.run_path(str(CONFIG_DIRECTORY / "study.py"))["get_config"]()
    config.update(model="fcclip_l", exact=True, source="coco", domains=("cityscapes", "ade20k"))
    # The paper gives no schedule. The batch size is FC-CLIP's; the step count is an estimate.
    config.update(steps=10_000, training_batch=16)
    config.update(unseen=(), further=(), seeds=(0,), training_images=0, trials=4)
    config.update(VARIANTS[variant])
    config.published = str(CONFIG_DIRECTORY / "published" / f"{variant}.toml")
    for name, (directory, data_format, vocabulary, tasks) in DATASETS.items():
        vocabulary = vocabulary and config.model == "fcclip_l" and f"fcclip:{vocabulary}"
        config.options[name] = {
            "folder": directory,
            "format": data_format,
            "classes": vocabulary or "",
            "tasks": tasks,
        }
    config.when_quick.base_steps = min(config.base_steps, 2)
    config.layout.update(micro_batch=2, remat=True)
    return config
