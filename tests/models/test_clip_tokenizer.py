"""CLIP's tokenizer, against OpenCLIP's."""

import importlib.metadata

import numpy as np
import open_clip
import pytest

from ovs_jax.core.errors import UserError
from ovs_jax.models.text import clip_tokenizer


def test_tokenize_matches_open_clip():
    rng = np.random.default_rng(0)
    pieces = [*"abcdeST 019.,-'!/\té߷ñ猫🙂²", "'s", "'ll", " photo", "traffic light", "&amp;"]
    prompts = ["".join(rng.choice(pieces, rng.integers(0, 30))) for _ in range(500)]
    prompts += ["a photo of a cat.", "very " * 100]
    expected = open_clip.SimpleTokenizer()(prompts)
    np.testing.assert_array_equal(clip_tokenizer.tokenize(prompts, 0), expected)


def test_cached_tokenizer_does_not_require_open_clip(tmp_path, monkeypatch):
    def raise_not_found(name):
        raise importlib.metadata.PackageNotFoundError(name)

    load = clip_tokenizer._load_tokenizer.__wrapped__
    monkeypatch.setenv("OVS_CACHE", str(tmp_path / "used"))
    load()
    monkeypatch.setattr(importlib.metadata, "distribution", raise_not_found)
    assert load().encode("a cat").ids == [320, 2368]
    monkeypatch.setenv("OVS_CACHE", str(tmp_path / "new"))
    with pytest.raises(UserError, match="convert"):
        load()
