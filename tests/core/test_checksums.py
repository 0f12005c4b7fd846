"""Each kind of damaged cache entry is detected and rebuilt."""

import functools
import hashlib
import http.server
import io
import os
import subprocess
import sys
import threading
import types

import huggingface_hub
import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models

from ovs_jax import UserError, open_dataset
from ovs_jax.core import checksums
from ovs_jax.core.downloads import Download, Repository
from ovs_jax.core.files import create_temporary_directory, hash_values
from ovs_jax.data import example
from ovs_jax.models.mask2former.conversion import convert_checkpoint
from ovs_jax.models.text import clip_tokenizer
from ovs_jax.models.text.encoder import TextEncoder
from ovs_jax.training.inputs.feature_cache import FeatureCache

CONTENT = bytes(range(1, 256))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OVS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zero_bytes(path):
    """Zeroes bytes near the end of the file, and keeps its size and modification time."""
    stat_result, content = path.stat(), bytearray(path.read_bytes())
    content[-24:-8] = bytes(16)
    path.write_bytes(content)
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))


@pytest.mark.parametrize("content", [b"", bytes(32), bytes(99), CONTENT])
def test_read_entry_rejects_content_without_checksum(tmp_path, content):
    (tmp_path / "entry").write_bytes(content)
    assert checksums.read_entry(tmp_path / "entry") is None


def test_is_intact_hashes_only_changed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_WRITEBACK_SECONDS", -1)
    (path := tmp_path / "file").write_bytes(CONTENT)
    assert not checksums.is_intact(path)
    checksums.record_checksum(path)
    with monkeypatch.context() as patch:
        patch.setattr(checksums, "_hash_file", lambda _: pytest.fail("hashed"))
        assert checksums.is_intact(path)
    changed_at = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed_at:
        zero_bytes(path)
    assert not checksums.is_intact(path)


def test_temporary_directory_removes_only_stale_temporary_directories(cache):
    for name in "a" * 32, "resnet":
        (cache / "features" / name).mkdir(parents=True)
    with create_temporary_directory("features"):
        pass
    assert [path.name for path in cache.glob("features/*/")] == ["resnet"]


def test_damaged_text_embedding_is_recomputed(cache):
    family = types.SimpleNamespace(
        encoder_id="mock",
        options=types.SimpleNamespace(dtype="float32"),
        load_text_tower=dict,
        tokenize=lambda names: [np.ones(16, np.float32) for _ in names],
        encode_text=lambda _, tokens: tokens,
        create_text_embeddings=lambda names, embed, exhaustive: embed(names),
    )
    TextEncoder(family)(["cat"], exhaustive=True)
    (path,) = (cache / "text").iterdir()
    zero_bytes(path)
    np.testing.assert_array_equal(TextEncoder(family)(["cat"], exhaustive=True), np.ones((1, 16)))
    assert checksums.read_entry(path)


def test_damaged_tokenizer_is_rebuilt(cache, monkeypatch):
    monkeypatch.setattr(
        clip_tokenizer, "_build_tokenizer", lambda: Tokenizer(models.BPE({"a": 7}, []))
    )
    load_tokenizer = clip_tokenizer._load_tokenizer.__wrapped__
    load_tokenizer()
    (path,) = (cache / "tokenizers").iterdir()
    path.write_bytes(path.read_bytes().replace(b'"a":7', b'"a":0'))
    assert load_tokenizer().encode("a").ids == [7]


@pytest.mark.parametrize("part", ["image", "text", "decoder"])
def test_damaged_conversion_is_repeated(cache, tmp_path, part):
    (path := tmp_path / "weights.pth").touch()
    tensors, reads = {name: np.ones(16, np.float32) for name in "abc"}, []

    def load_weights():
        decoder, encoders = convert_checkpoint(
            "mock",
            path,
            lambda path: reads.append(path) or tensors,
            lambda tensors: [{name: x} for name, x in tensors.items()],
        )
        parts = decoder | encoders.load("image", "float32") | encoders.load("text", "float32")
        return sum(x.sum() for x in parts.values()), len(reads)

    assert load_weights() == load_weights() == (48, 1)
    zero_bytes(next(cache.glob(f"converted/*.{part}.safetensors")))
    assert load_weights() == load_weights() == (48, 2)


def test_damaged_download_is_fetched_again(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OVS_MODELS", raising=False)
    (tmp_path / "a.txt").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.txt"
        source = Download("owner/name", url, hashlib.sha256(CONTENT).hexdigest())
        zero_bytes(source.file("a.txt"))
        assert source.file("a.txt").read_bytes() == CONTENT
        server.shutdown()


@pytest.mark.parametrize("is_recorded", [False, True])
@pytest.mark.parametrize(
    "blob_name",
    [hashlib.sha256(CONTENT).hexdigest(), hashlib.sha1(b"blob 255\0" + CONTENT).hexdigest()],
    ids=["large", "small"],
)
def test_damaged_hub_file_is_fetched_again(cache, tmp_path, monkeypatch, blob_name, is_recorded):
    (blob := tmp_path / blob_name).write_bytes(CONTENT)
    (path := tmp_path / "weights").symlink_to(blob)
    downloads = []

    def download(*_, force_download, **__):
        downloads.append(force_download)
        blob.write_bytes(CONTENT)
        return str(path)

    monkeypatch.delenv("OVS_MODELS", raising=False)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: str(path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    source = Repository("owner/name", "main")
    zero_bytes(source.file("weights") if is_recorded else blob)
    assert [source.file("weights").read_bytes() for _ in range(2)] == [CONTENT] * 2
    assert downloads == [True]


def test_damaged_example_dataset_is_fetched_again_and_keeps_other_files(cache, monkeypatch):
    Image.new("L", (8, 8), 3).save(buffer := io.BytesIO(), "PNG")
    files, downloads = (buffer.getvalue(),) * 2, []
    monkeypatch.delenv("OVS_DATA_ROOT", raising=False)
    monkeypatch.setattr(example, "_FRAMES", [("val", "a")])
    monkeypatch.setattr(example, "_CHECKSUM", hash_values(*files))
    monkeypatch.setattr(example, "_download_frame", lambda frame: downloads.append(frame) or files)
    (notes := example.example_set() / "notes.txt").write_text("mine")
    zero_bytes(path := example.example_set() / "val" / "images" / "a.png")
    example.example_set()
    assert (path.read_bytes(), notes.read_text(), len(downloads)) == (files[0], "mine", 2)


def test_damaged_features_are_encoded_again(base, fixture_directory, tmp_path):
    dataset = open_dataset(fixture_directory / "day" / "val").select([0])
    features = FeatureCache(base.engine, tmp_path)
    (sample,) = features.add(dataset)
    (path,) = tmp_path.rglob("*.features")
    expected = path.read_bytes()
    zero_bytes(path)
    with pytest.raises(UserError, match="damaged"):
        sample.read(None)
    features.add(dataset)
    assert path.read_bytes() == expected


_COMPILATION_PROGRAM = """
import sys, jax, numpy as np
from pathlib import Path
from ovs_jax.core.compilation_cache import cache_compilations

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def run_program():
    jax.clear_caches()
    events.clear()
    cache_compilations()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    assert float(jax.jit(lambda x: 2 * x)(np.float32(3))) == 6
    print("hit" if "/jax/compilation_cache/cache_hits" in events else "miss")

run_program(), run_program()
(path,) = Path(sys.argv[1]).glob("*-cache")
path.write_bytes(path.read_bytes()[:-40] + bytes(40))
run_program(), run_program()
"""


def test_damaged_compilation_is_replaced(cache, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    command = [sys.executable, "-c", _COMPILATION_PROGRAM, cache / "compiled"]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.stdout.split() == ["miss", "hit", "miss", "hit"], completed.stderr
    assert "Error reading" not in completed.stderr
