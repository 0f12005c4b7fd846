"""Full-size models with seeded weights, and synthetic images and datasets. Needs no downloads."""

import dataclasses
import os
import shutil
import string
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import ovs_jax
from ovs_jax.adaptation.routing.density import Densities, Embeddings
from ovs_jax.adaptation.routing.support import SupportEstimator
from ovs_jax.core.files import write_text
from ovs_jax.models.interface import Options
from ovs_jax.models.mask2former.conversion import flatten_by_key
from ovs_jax.models.presets import PRESETS, Release
from ovs_jax.models.text.encoder import TextEncoder
from ovs_jax.models.text.prompts import COCO_CLASSES

IMAGE_PATHS = sorted((Path(__file__).parents[1] / "examples").glob("*.jpg"))
_DISTINCT_IMAGE_COUNT = 16


def make_class_names(count: int) -> list[str]:
    letters = string.ascii_lowercase
    return [
        f"thing {letters[i // 676]}{letters[i // 26 % 26]}{letters[i % 26]}" for i in range(count)
    ]


def create_image(size: tuple[int, int], seed: int = 0) -> np.ndarray:
    """Returns a random crop of an example image, resized to `size`."""
    image, rng = Image.open(IMAGE_PATHS[seed % len(IMAGE_PATHS)]), np.random.default_rng(seed)
    box = np.append(rng.uniform(0, 0.2, 2), rng.uniform(0.8, 1, 2)) * np.tile(image.size, 2)
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, tuple(box)))


def write_dataset(directory: Path, count: int, size: tuple[int, int], class_count: int) -> Path:
    """Writes `count` images whose labels are quantized brightness."""
    for part in ("images", "labels"):
        (directory / part).mkdir(parents=True, exist_ok=True)
    (directory / "classes.txt").write_text("\n".join(make_class_names(class_count)))
    for i in range(count):
        if i >= _DISTINCT_IMAGE_COUNT:
            for part, suffix in ("images", "jpg"), ("labels", "png"):
                original = directory / part / f"{i % _DISTINCT_IMAGE_COUNT}.{suffix}"
                shutil.copyfile(original, original.with_stem(str(i)))
            continue
        image = Image.fromarray(create_image(size, i))
        image.save(directory / "images" / f"{i}.jpg", quality=90)
        coarse = image.convert("L").resize((16, 12)).point(lambda x: x * min(class_count, 8) // 256)
        coarse.resize(image.size, Image.Resampling.NEAREST).save(directory / "labels" / f"{i}.png")
    return directory


def _write_official_checkpoint(model: str, path: Path) -> None:
    import torch

    preset, rng = PRESETS[model], np.random.default_rng(0)
    parts = jax.eval_shape(
        preset.family(preset.config, Options()).init_model_params, jax.random.key(0)
    )

    def sample_weights(key: str, shape: tuple[int, ...]) -> np.ndarray:
        noise = rng.standard_normal(shape, np.float32)
        if len(shape) > 1:
            return noise if "query" in key else noise * float(np.prod(shape[1:])) ** -0.5
        return 0.1 * noise + (4 if "logit_scale" in key else key.endswith("weight"))

    shapes = {key: x.shape for part in parts for key, x in flatten_by_key(part).items()}
    torch.save(
        {k: torch.tensor(sample_weights(k, x), dtype=torch.float32) for k, x in shapes.items()},
        path,
    )


def _write_encoders(directory: Path) -> None:
    import tokenizers
    import torch
    import transformers
    from baselines import DINO

    torch.manual_seed(0)
    siglip = directory / "google" / "siglip-base-patch16-224"
    transformers.SiglipModel(transformers.SiglipConfig()).save_pretrained(siglip)
    transformers.Dinov2Model(DINO).save_pretrained(directory / "facebook" / "dinov2-small")
    letters = {chr(code): code for code in range(2, 128)} | {"<unk>": 0, "</s>": 1}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="<unk>"))
    tokenizer.save(str(siglip / "tokenizer.json"))


def get_load_options(model: str) -> dict[str, Path]:
    """Returns the `load` options for the seeded files of `model`, written on first use."""
    directory = Path(os.environ["OVS_MODELS"])
    if not isinstance(PRESETS.get(model), Release):
        if not (directory / "google").exists():
            _write_encoders(directory)
        return {}
    if not (path := directory / f"{model}.pth").exists():
        _write_official_checkpoint(model, path)
    write_text(seen_path := directory / "seen.txt", "\n".join(make_class_names(75)))
    is_fcclip = model.startswith("fcclip")
    return {"checkpoint": path} | ({"seen_classes": seen_path} if is_fcclip else {})


def load_model(model: str, **overrides: object) -> ovs_jax.Segmenter:
    """Loads `model`, and fills its text cache with seeded class embeddings."""
    segmenter = ovs_jax.load(model, **get_load_options(model), **overrides)
    family, rng = segmenter.engine.family, np.random.default_rng(0)
    encoder, dim = TextEncoder(family), getattr(family.config.text, "dim", 768)
    for name in (*make_class_names(847), *COCO_CLASSES, "something else", "background"):
        vector = rng.standard_normal(dim, np.float32)
        encoder.store_embedding(name, vector / np.linalg.norm(vector))
    return segmenter


def add_domains(model: ovs_jax.Segmenter, count: int, images: list) -> ovs_jax.Segmenter:
    """Adds `count` domains, each supported on one of `images`, so that λ differs by image."""
    engine, rng = model.engine, np.random.default_rng(0)
    centers = [x.embedding for x in engine.encode([*map(engine.family.prepare, images)], 2)]
    domains = []
    for i in range(count):
        center = centers[i % len(centers)]
        samples = center + 1e-3 * rng.standard_normal((4, len(center)), np.float32)
        embeddings = Embeddings(samples, samples)
        delta = jax.tree.map(
            lambda x: 1e-3 * rng.standard_normal(x.shape, np.float32), model.base.decoder
        )
        densities, support = Densities.fit(embeddings), SupportEstimator.fit(samples, 0.2)
        routing_statistics = embeddings, densities, support
        domain = ovs_jax.Domain(
            str(i), model.base.model, model.base.fingerprint, (("a",),), {}, *routing_statistics
        )
        domains.append(dataclasses.replace(domain, delta=delta))
    return ovs_jax.Segmenter(engine, model.base, domains, None)
