"""The sources of the pretrained encoders, and the conversion of their tensors."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ovs_jax.core.downloads import Repository, build_params
from ovs_jax.core.tensors import open_tensors
from ovs_jax.core.types import DTypeLike, Params, ndarray
from ovs_jax.models.layers import TransformerConfig, gelu_erf
from ovs_jax.models.siglip.encoders import TextConfig, VisionConfig

SIGLIP = Repository("google/siglip-base-patch16-224", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed")
DINO = Repository("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056")

_BASE = TransformerConfig(width=768, depth=12, heads=12, hidden=3072)
SIGLIP_VISION = VisionConfig(_BASE, patch=16, grid=14)
SIGLIP_TEXT = TextConfig(_BASE, vocabulary=32000, length=64)
DINO_VISION = VisionConfig(
    TransformerConfig(384, depth=12, heads=6, hidden=1536, activation=gelu_erf, layer_scale=True),
    patch=14,
    grid=37,
    class_token=True,
)

# Regex substitutions from the transformers library's keys to parameter paths, applied in order.
_RENAMES = {
    r"encoder\.layers?\.": "blocks.block_",
    r"self_attn\.q_proj|attention\.attention\.query": "attention.query",
    r"self_attn\.k_proj|attention\.attention\.key": "attention.key",
    r"self_attn\.v_proj|attention\.attention\.value": "attention.value",
    r"self_attn\.out_proj|attention\.output\.dense": "attention.out",
    r"head\.attention\.out_proj": "head.out",
    r"(layer_)?norm1": "attention_norm",
    r"(layer_)?norm2": "mlp_norm",
    r"post_layernorm|final_layer_norm|layernorm": "norm",
    r"norm\.weight": "norm.scale",
    r"layer_scale1\.lambda1": "attention_scale",
    r"layer_scale2\.lambda1": "mlp_scale",
    r"fc1": "up",
    r"fc2": "down",
    r"embeddings\.patch_embedding(s\.projection)?": "patches",
    r"embeddings\.position_embedding(s|\.weight)": "positions",
    r"embeddings\.token_embedding\.weight": "tokens",
    r"embeddings\.cls_token": "class_token",
    r"\.": "/",
}


def _read_tensors(path: Path, prefix: str) -> Iterator[tuple[str, ndarray]]:
    """Yields the tensors whose keys start with `prefix`, renamed by `_RENAMES`."""
    with open_tensors(path, "Delete it and download it again.") as file:
        for key in file.keys():  # noqa: SIM118 (not a mapping)
            if key.startswith(prefix):
                name = key.removeprefix(prefix)
                for pattern, replacement in _RENAMES.items():
                    name = re.sub(pattern, replacement, name)
                yield name, file.get_tensor(key)


def _read_vision_tensors(path: Path, prefix: str) -> Iterator[tuple[str, ndarray]]:
    for name, tensor in _read_tensors(path, prefix):
        if name == "patches/weight":
            yield name, tensor.transpose(0, 2, 3, 1).reshape(len(tensor), -1)
        elif name.startswith("head/attention/in_proj_"):
            for part, matrix in zip(("query", "key", "value"), np.split(tensor, 3), strict=True):
                yield f"head/{part}/{name.rpartition('_')[2]}", matrix
        elif name in ("head/probe", "class_token", "positions"):
            yield name, tensor.reshape(-1, tensor.shape[-1])
        elif name != "embeddings/mask_token":
            yield name, tensor


def _load_vision_encoder(path: Path, prefix: str, dtype: DTypeLike) -> Params:
    params = build_params(_read_vision_tensors(path, prefix), dtype)
    positions = params["positions"]
    if "class_token" in params:  # Its position embedding is constant, so it is folded in.
        params["class_token"], positions = params["class_token"] + positions[:1], positions[1:]
    side = round(len(positions) ** 0.5)
    params["positions"] = positions.reshape(side, side, -1)
    return params


def load_vision(siglip: Path, dino: Path, dtype: DTypeLike) -> Params:
    """Reads both image encoders and SigLIP's pooling head from `model.safetensors` files."""
    params = _load_vision_encoder(siglip, "vision_model.", dtype)
    head = params.pop("head")
    return {"head": head, "siglip": params, "dino": _load_vision_encoder(dino, "", dtype)}


def load_text(siglip: Path, dtype: DTypeLike) -> Params:
    """Reads SigLIP's text encoder from its `model.safetensors`."""
    return build_params(_read_tensors(siglip, "text_model."), dtype)
