"""Small presets of the published families, which run the real code on random weights."""

import functools
from dataclasses import replace

import jax
import numpy as np
import torch

from ovs_jax.models.interface import Options
from ovs_jax.models.mask2former.conversion import flatten_by_key
from ovs_jax.models.mask2former.criterion import SetCriterion
from ovs_jax.models.mask2former.pyramid import PixelDecoderConfig
from ovs_jax.models.presets import PRESETS
from ovs_jax.models.text.clip_tokenizer import START


def _shrink_transformer(config, depth=1, heads=2):
    return replace(config, width=32, depth=depth, heads=heads, hidden=64)


def _shrink_release(name, get_changes):
    config = PRESETS[name].config
    changes = get_changes(config) | {
        "text": replace(
            config.text, transformer=_shrink_transformer(config.text.transformer), dim=32
        ),
        "templates": ("{}",),
        "edges": (64, 128),
        "crop": 96,
        "recipe": replace(config.recipe, learning_rate=3e-3, batch_size=2, clip_norm=1),
        "loss": SetCriterion(points=256),
        "negative_classes": ("zebra", "spoon", "kite"),
    }
    if name != "san_b16":
        changes["pixel_decoder"] = PixelDecoderConfig(32, hidden=64, layers=1, heads=2, groups=4)
        changes["predictor"] = replace(
            config.predictor, queries=12, dim=32, hidden=64, layers=2, heads=2
        )
    return replace(PRESETS[name], config=replace(config, **changes))


def _shrink_san(config):
    clip = _shrink_transformer(config.clip.transformer, depth=4, heads=16)
    side = _shrink_transformer(config.side.transformer, depth=3)
    return {
        "clip": replace(
            config.clip, transformer=clip, head_depth=1, patch=8, grid=4, input_scale=1
        ),
        "side": replace(config.side, transformer=side, queries=12, grid=4, head_width=32),
    }


RELEASES = {
    "small_fcclip": _shrink_release("fcclip_l", lambda _: {"width": 16, "depths": (1, 1, 1, 1)}),
    "small_san": _shrink_release("san_b16", _shrink_san),
    "small_xdecoder": _shrink_release(
        "xdecoder_t",
        lambda x: {"encoder": replace(x.encoder, width=16, depths=(1, 1, 1, 1), kernels=(3,))},
    ),
}
PRESETS.update(RELEASES)


@functools.cache
def _create_tensors(name):
    release = RELEASES[name]
    initialize = release.family(release.config, Options()).init_model_params
    initialize = jax.jit(initialize, compiler_options={"xla_backend_optimization_level": 0})
    parts = initialize(jax.random.key(0))
    tensors = {key: np.array(x) for part in parts for key, x in flatten_by_key(part).items()}
    for key in tensors:
        if key.endswith("logit_scale"):
            is_noise = "clip_model" in key  # FC-CLIP's second view comes from a random CLIP.
            tensors[key] = np.array(1 if is_noise else 3.5, np.float32)
        elif key.endswith("token_embedding.weight"):  # Separates the embeddings of names.
            tensors[key][START:] = 0
        elif key.endswith("positional_embedding"):
            tensors[key] *= 200 * ("visual" in key)
        elif key.endswith("rec_head.resblocks.0.attn.out_proj.weight"):  # Separates those of masks.
            tensors[key] *= 5
    return tensors


def state_dict(name):
    return {key: torch.from_numpy(x) for key, x in _create_tensors(name).items()}


def options(name, directory):
    """Writes a checkpoint to `directory`, and returns the keyword arguments of `load` for it."""
    torch.save(state_dict(name), directory / f"{name}.pth")
    (directory / "seen.txt").write_text("0:invalid_class_id\n1:apple,apples\n2:sky")
    seen = {"seen_classes": directory / "seen.txt"} if "fcclip" in name else {}
    return {"checkpoint": directory / f"{name}.pth", "dtype": "float32", **seen}
