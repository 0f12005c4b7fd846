"""A tiny preset that runs the real code, and images of coloured boxes that it can learn."""

import dataclasses
import functools
import json
import runpy
from pathlib import Path

import numpy as np
from PIL import Image

from ovs_jax.experiments import train_source
from ovs_jax.models.layers import TransformerConfig, gelu_erf
from ovs_jax.models.presets import PRESETS, Preset
from ovs_jax.models.siglip.decoder import DecoderConfig
from ovs_jax.models.siglip.encoders import TextConfig, VisionConfig
from ovs_jax.models.siglip.family import Siglip, SiglipConfig

RED, GREEN, BLUE = (220, 30, 30), (30, 200, 60), (40, 60, 230)
DATASETS = {  # The first class fills the image. The domains contradict the source's colours.
    "day": {"wall": (250, 240, 20), "apple": RED, "leaf": GREEN, "plum": BLUE},
    "night": {"background": (5, 5, 120), "apple": GREEN, "lamp": RED},
    "snow": {"ice": (120, 250, 250), "plum": RED, "sledge": BLUE},
}
CLASSES = list(DATASETS["day"])


@dataclasses.dataclass(frozen=True)
class LocalRepository:
    """Stands in for a hub repository."""

    path: Path
    name: str
    revision: str = "seeded"

    def file(self, filename):
        return self.path / self.name / filename


def register_preset(directory):
    blocks = TransformerConfig(width=32, depth=2, heads=2, hidden=64)
    dino = dataclasses.replace(blocks, activation=gelu_erf, layer_scale=True)
    config = SiglipConfig(
        siglip=LocalRepository(directory, "siglip"),
        dino=LocalRepository(directory, "dino"),
        vision=VisionConfig(blocks, patch=16, grid=4),
        text=TextConfig(blocks, vocabulary=128, length=48),
        dino_vision=VisionConfig(dino, patch=14, grid=4, class_token=True),
        dino_blocks=(0, 1),
        decoder=DecoderConfig(
            width=32,
            guide=8,
            embedding=16,
            appearance=8,
            proposals=10,
            training_proposals=8,
            rounds=1,
            clues=32,
        ),
        short_edge=96,
        anchor=2e-5,
    )
    checkpoint = directory / "source" / "checkpoint.safetensors"
    PRESETS["tiny_v1"] = Preset("tiny", functools.partial(Siglip, config), checkpoint)


def read_config(name, *variant, **changes):
    path = Path(__file__).parents[2] / "configs" / f"{name}.py"
    config = runpy.run_path(str(path))["get_config"](*variant)
    config.update_from_flattened_dict(changes)
    return config


def create_fixtures(directory):
    write_encoders(directory)
    for seed, name in enumerate(DATASETS):
        write_split(directory / name / "train", name, 20, seed)
        write_split(directory / name / "val", name, 6, seed + 10)
    changes = {"sets": ("day/train",), "views": (2,), "repeats": (1,), "recipe.steps": 300}
    changes |= {"recipe.learning_rate": 5e-3, "model": "tiny", "dtype": "float32"}
    train_source.run(
        read_config("train_source", data_root=str(directory), **changes), directory / "source"
    )


def write_encoders(directory):
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"vocab_size": 128, "max_position_embeddings": 48, "bos_token_id": 0, "eos_token_id": 1}
    siglip = transformers.SiglipConfig(
        text_config=sizes | text | {"intermediate_size": 64},
        vision_config=sizes | {"intermediate_size": 64, "image_size": 64},
    )
    transformers.SiglipModel(siglip).save_pretrained(directory / "siglip")
    dino = transformers.Dinov2Config(**sizes, mlp_ratio=2, image_size=56)
    transformers.Dinov2Model(dino).save_pretrained(directory / "dino")

    letters = {chr(code): code for code in range(2, 128)} | {"<unk>": 0, "</s>": 1}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="<unk>"))
    tokenizer.save(str(directory / "siglip" / "tokenizer.json"))


def draw_sample(name, rng, size=(72, 96)):
    """An image with a box in each half, its labels and its segment ids."""
    colours = np.array(list(DATASETS[name].values()))
    labels, segments = np.zeros(size, np.uint8), np.ones(size, np.uint8)
    for half in range(2):
        top, left = rng.uniform(0.05, 0.4) * size[0], (half / 2 + rng.uniform(0.02, 0.1)) * size[1]
        box = np.s_[int(top) : int(top + size[0] / 2), int(left) : int(left + size[1] / 3)]
        labels[box], segments[box] = rng.integers(1, len(colours)), half + 2
    image = (colours[labels] + rng.normal(0, 6, (*size, 3))).clip(0, 255).astype(np.uint8)
    return image, labels, segments


def write_split(directory, name, count, seed=0, sizes=((72, 96),)):
    """Only "day" has instances."""
    rng, annotations = np.random.default_rng(seed), []
    for part in ("images", "labels", "panoptic"):
        (directory / part).mkdir(parents=True)
    (directory.parent / "classes.txt").write_text("\n".join(DATASETS[name]))
    for i in range(count):
        image, labels, segments = draw_sample(name, rng, sizes[i % len(sizes)])
        Image.fromarray(image).save(directory / "images" / f"{i:02}.png")
        Image.fromarray(labels).save(directory / "labels" / f"{i:02}.png")
        ids = np.stack([segments, 0 * segments, 0 * segments], axis=-1)
        Image.fromarray(ids).save(directory / "panoptic" / f"{i:02}.png")
        info = [{"id": s, "category_id": int(labels[segments == s][0])} for s in (1, 2, 3)]
        annotations.append({"image_id": i, "file_name": f"{i:02}.png", "segments_info": info})
    if name == "day":
        index = {
            "images": [{"id": i, "file_name": f"{i:02}.png"} for i in range(count)],
            "annotations": annotations,
            "categories": [{"id": i, "isthing": int(i > 0)} for i in range(len(CLASSES))],
        }
        (directory / "panoptic.json").write_text(json.dumps(index))
    return directory


def draw_mixed_images():
    sizes = [(72, 96), (130, 90), (75, 101), (150, 200)]
    return [
        draw_sample(name, np.random.default_rng(i), size)[0]
        for i, size in enumerate(sizes)
        for name in DATASETS
    ]
