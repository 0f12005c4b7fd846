"""Prints each model's device memory, computed from array shapes by abstract evaluation.

python benchmarks/memory.py
"""

import tempfile
from pathlib import Path

import jax
import numpy as np

import ovs_jax
from ovs_jax.core import device
from ovs_jax.data.sample import Sample
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.experiments.markdown import format_table
from ovs_jax.models.interface import Family, Options, PaddedImage, StepContext, Weights
from ovs_jax.models.presets import PRESETS, Release

COLUMNS = ["Encoders", "A decoder or delta", "A training view", "With `remat`"]


def count_megabytes(tree: object) -> float:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / 1e6


def open_shapes(name: str, directory: Path, **options: object) -> tuple[Family, Weights, int]:
    """Returns the family, its weights or their shapes, and its text embedding dimension."""
    if not isinstance(preset := PRESETS[name], Release):
        model = ovs_jax.load(name, dtype="bfloat16", **options)
        return model.engine.family, Weights(model.engine.frozen, model.base.decoder), 768
    (directory / "seen.txt").write_text("cat\ndog")
    seen = directory / "seen.txt" if preset.family.takes_seen_classes else None
    family = preset.family(preset.config, Options("bfloat16", seen_classes=seen, **options))
    parts = jax.eval_shape(family.init_model_params, jax.random.key(0))
    frozen = jax.tree.map(lambda x: x.update(dtype="bfloat16") if x.ndim == 2 else x, parts.image)
    return family, Weights(frozen, parts.decoder), preset.config.text.dim


def residuals(family: Family, weights: Weights, dim: int, *, remat: bool) -> float:
    """Returns the megabytes of forward-pass values that the gradient of one view retains."""
    sample = Sample(np.zeros((480, 640, 3), np.uint8), np.zeros((480, 640), np.int32))
    if family.recipe(1).views:
        image = family.prepare(sample.image)
    else:
        sample = family.augment_sample(sample, np.random.default_rng(0))
        image = PaddedImage.from_image(sample.image)
    text = family.create_text_embeddings(
        Vocabulary.of(["a", "b"]), lambda x: np.eye(len(x), dim, dtype="f"), exhaustive=False
    )
    features = jax.eval_shape(family.encode_image, weights.frozen, image).features

    def create_vjp(weights: Weights, features: object, targets: object) -> object:
        def compute_loss(decoder: dict) -> dict:
            step = StepContext(jax.random.key(0), np.float32(1))
            return family.loss(weights._replace(decoder=decoder), features, targets, text, step)

        return jax.vjp(compute_loss, weights.decoder)[1]

    with device.target("cuda"), device.rematerializing(remat):
        return count_megabytes(
            jax.eval_shape(create_vjp, weights, features, family.targets(sample, 2))
        )


if __name__ == "__main__":
    rows = {}
    for name in PRESETS:
        with tempfile.TemporaryDirectory() as directory, device.target("cuda"):
            family, weights, dim = open_shapes(name, Path(directory))
            residual_sizes = (residuals(family, weights, dim, remat=x) for x in (False, True))
            rows[f"`{name}`"] = [*map(count_megabytes, weights), *residual_sizes]
    print(format_table("MB", COLUMNS, rows, digits=0))
