"""The class lists of FC-CLIP's authors: its training classes, and its benchmarks' synonyms."""

import os
from pathlib import Path

from ovs_jax.core.downloads import Download
from ovs_jax.core.errors import create_unknown_name_error
from ovs_jax.core.paths import to_local_path
from ovs_jax.data.vocabulary import Vocabulary

BASE_URL = (
    "https://raw.githubusercontent.com/bytedance/fc-clip/"
    "2b0bbe213070d44da9182530fa2e826fef03f974/fcclip/data/datasets"
)

CHECKSUMS = {
    "ade20k_150": "3204c154e2c524ce2575f873838893fc25d68c5c4f7973f2d4ee76d7e24bb781",
    "ade20k_847": "173d44806d8b3ca94cfb8947f459e6ecdb90770387b3a4116fdd78e8e111d732",
    "cityscapes": "e4afc7fb7776a05213822333a48ad708448a0fd25eb819b2ea7ef253af164b43",
    "coco_panoptic": "560169ea22202460c3b9427df387f8d1778e94dadecd38554da683e2097cda9f",
    "coco_stuff": "af860dc8362af7c7fed556b79014cfbf775b7ece2279b11317a16260cdca9bcb",
    "lvis_1203": "7108477b1bdfca7c95d17f7b9e992250be9a6bd6dc704fcb4592484ac626dffd",
    "mapillary_vistas": "67d04273ba43538b4ae8c5c809951422982e3abd6eb2ee6ab2a2d063916e9c10",
    "pascal_ctx_459": "574ae7e3dc9decff20366696309c36d40502cda90204f7e94c96251559be5197",
    "pascal_ctx_59": "0bf48d67f93b15d331cbf36e112777cc3a407084e94e395b98fad8c67e50149a",
    "pascal_voc_21": "9acddc0dc82ebb9167e23ac93b197c91794603ec320f5e30053f983d4fa23c21",
}


def download_vocabulary(name: str) -> Path:
    """Returns the path of the list `name`, which is downloaded unless it is cached."""
    if name not in CHECKSUMS:
        raise create_unknown_name_error("FC-CLIP vocabulary", name, CHECKSUMS)
    filename = f"{name}_with_prompt_eng.txt"
    return Download("bytedance/fc-clip", f"{BASE_URL}/{filename}", CHECKSUMS[name]).file(filename)


def read_classes(source: str | os.PathLike[str], *, allow_one_line: bool = False) -> Vocabulary:
    """Reads the class list at the path `source`, or FC-CLIP's list if it is "fcclip:NAME"."""
    if os.fspath(source).startswith("fcclip:"):
        path = download_vocabulary(os.fspath(source).removeprefix("fcclip:"))
    else:
        path = to_local_path(source, "The class list")
    return Vocabulary.read(path, allow_one_line=allow_one_line)
