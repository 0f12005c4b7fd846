"""The Flax encoders against the transformers library's PyTorch models, with pretrained weights."""

import logging.handlers

import jax
import numpy as np
import pytest
import torch
import transformers
from conftest import ROOT
from PIL import Image

from ovs_jax import UserError
from ovs_jax.core.downloads import cap_timeouts
from ovs_jax.models.interface import Options
from ovs_jax.models.siglip import pretrained
from ovs_jax.models.siglip.encoders import PoolingHead, SiglipTextEncoder, VisionEncoder
from ovs_jax.models.siglip.family import Siglip, SiglipConfig
from ovs_jax.models.siglip.pretrained import DINO, SIGLIP

pytestmark = pytest.mark.full_size


@pytest.fixture(scope="module", autouse=True)
def capped_timeouts():
    cap_timeouts()


@pytest.fixture(scope="module")
def family():
    return Siglip(SiglipConfig(), Options("float32"))


@pytest.fixture(scope="module")
def frozen(family):
    return family.load_frozen({})


@pytest.fixture(scope="module")
def reference():
    return transformers.SiglipModel.from_pretrained(SIGLIP.name, revision=SIGLIP.revision)


def load_photo(height, width):
    image = Image.open(ROOT / "examples" / "astronaut.jpg").resize((width, height))
    pixels = np.asarray(image, np.float32) / 127.5 - 1
    return pixels, torch.from_numpy(pixels).permute(2, 0, 1)[None]


def apply_jitted(module, params, *inputs):
    return jax.jit(module.apply)({"params": params}, *inputs)


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=1e-4, rtol=1e-4)


def assert_tokens_close(actual, expected):
    """Some tokens amplify rounding errors: PyTorch's float32 and float64 differ by 4e-4 there."""
    expected = expected.detach().numpy()
    errors = np.abs(np.reshape(actual, expected.shape) - expected)
    assert np.quantile(errors, 0.99) < 1e-4
    assert errors.max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("size", [(224, 224), (288, 384)])
def test_siglip_image_encoder_matches_reference(frozen, reference, size):
    pixels, tensor = load_photo(*size)
    expected = reference.vision_model(tensor, interpolate_pos_encoding=True)
    tokens = apply_jitted(VisionEncoder(pretrained.SIGLIP_VISION), frozen["siglip"], pixels)[-1]
    pooled, _ = apply_jitted(
        PoolingHead(pretrained.SIGLIP_VISION.transformer), frozen["head"], tokens
    )
    assert_tokens_close(tokens, expected.last_hidden_state)
    assert_close(pooled, expected.pooler_output)


def test_embed_matches_pooling_of_single_patch(frozen, reference):
    tokens = np.random.default_rng(0).normal(size=(2, 3, 768)).astype(np.float32)
    head = PoolingHead(pretrained.SIGLIP_VISION.transformer)
    _, values = apply_jitted(head, frozen["head"], tokens)
    actual = head.apply({"params": frozen["head"]}, values, method="embed")
    assert_close(actual, reference.vision_model.head(torch.from_numpy(tokens).reshape(6, 1, 768)))


@pytest.mark.parametrize("size", [(224, 224), (336, 448)])
def test_dino_encoder_matches_reference(frozen, size):
    pixels, tensor = load_photo(*size)
    model = transformers.Dinov2Model.from_pretrained(DINO.name, revision=DINO.revision)
    expected = model(tensor, output_hidden_states=True)
    blocks = apply_jitted(
        VisionEncoder(pretrained.DINO_VISION, blocks=(3, 11)), frozen["dino"], pixels
    )
    assert_tokens_close(blocks[-1], expected.last_hidden_state[:, 1:])
    assert_tokens_close(blocks[0], model.layernorm(expected.hidden_states[4])[:, 1:])


def test_tokenizer_and_text_encoder_match_reference(family, reference):
    names = ["cat", "Women's Top!", "crème  brûlée"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SIGLIP.name, revision=SIGLIP.revision)
    prompts = [f"a photo of a {name}" for name in names]
    ids = tokenizer(prompts, padding="max_length", max_length=64, return_tensors="pt").input_ids
    tokens = np.stack(family.tokenize(names))[:, 0]
    np.testing.assert_array_equal(tokens, ids)
    params = family.load_text_tower()
    actual = [
        apply_jitted(SiglipTextEncoder(pretrained.SIGLIP_TEXT), params, row) for row in tokens
    ]
    assert_close(actual, reference.text_model(ids).pooler_output)


@pytest.mark.parametrize("name", ["traffic_light", "traffic-light"])
def test_tokenize_splits_words_at_punctuation(family, name):
    np.testing.assert_array_equal(*family.tokenize([name, "Traffic light"]))


@pytest.mark.parametrize(("name", "message"), [("word " * 80, "too long"), ("???", "no letters")])
def test_tokenize_rejects_long_or_empty_name(family, name, message):
    with pytest.raises(UserError, match=message):
        family.tokenize([name])


def test_download_suppresses_authentication_warning(tmp_path, monkeypatch):
    from huggingface_hub.utils import _http

    def download(*_, **__):
        _http.logger.warning("Warning: You are sending unauthenticated requests to the HF Hub.")
        _http.logger.warning("Retrying")
        (tmp_path / "file").touch()
        return tmp_path / "file"

    handler = logging.handlers.BufferingHandler(10)
    monkeypatch.setattr(_http.logger, "handlers", [handler])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert DINO.file("never fetched").name == "file"
    assert [record.getMessage() for record in handler.buffer] == ["Retrying"]


def test_download_accepts_very_large_timeout(tmp_path, monkeypatch):
    import huggingface_hub as hub

    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    hub.close_session()
    assert '"dinov2"' in DINO.file("config.json").read_text()


def test_ovs_models_directory_replaces_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("OVS_MODELS", str(tmp_path))
    path = tmp_path / DINO.name / "model.safetensors"
    with pytest.raises(UserError, match=r"model\.safetensors is missing\. Save https://hugging"):
        DINO.file("model.safetensors")
    path.parent.mkdir(parents=True)
    path.write_bytes(b"truncated")
    assert DINO.file("model.safetensors") == path
    with pytest.raises(UserError, match="damaged"):
        pretrained.load_text(path, "float32")
