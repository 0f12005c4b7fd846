"""The MADA paper's table and analyses, reproduced with SAN's official weights and full datasets.

python -m ovs_jax.main --config configs/paper_mada.py:san_b16 --workdir DIR --config.data_root=DATA
"""

import runpy
from pathlib import Path

from ml_collections import ConfigDict

CONFIG_DIRECTORY = Path(__file__).parent
DATASETS = {  # The directory and the format.
    "a847": ("ADE20K_2021_17_01", "ade20k_847"),
    "pc459": ("pascal_ctx_d2", "pascal_context_459"),
    "a150": ("ADEChallengeData2016", "ade20k_150"),
    "pc59": ("pascal_ctx_d2", "pascal_context_59"),
    "voc": ("VOCdevkit", "voc20"),
}


def get_config(model: str = "san_b16") -> ConfigDict:
    config = runpy.run_path(str(CONFIG_DIRECTORY / "mada.py"))["get_config"]()
    config.update(model=model, exact=True)
    config.published = str(CONFIG_DIRECTORY / "published" / f"{model}.toml")
    config.update(domains=("a150", "voc"), others=("a847", "pc459", "pc59"))
    # The paper's 1 % is 100 images of VOC, and would be 202 of ADE20K.
    config.update(shots=(10, 20, 50, 100, 200), main_shots=100, seeds=(0,))
    for name, (directory, data_format) in DATASETS.items():
        config.options[name] = {"folder": directory, "format": data_format}
    return config
