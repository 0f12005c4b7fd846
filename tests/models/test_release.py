"""Downloading, validating and converting the published models' files."""

import collections
import dataclasses
import functools
import hashlib
import http.server
import os
import sys
import threading

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import small
import tiny
import torch
from oracle import SEEN

import ovs_jax
from ovs_jax import UserError
from ovs_jax.cli import main
from ovs_jax.data import fcclip_vocabularies
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.models.interface import Options
from ovs_jax.models.mask2former.conversion import read_tensors
from ovs_jax.models.presets import PRESETS
from ovs_jax.models.release import File

CLIP = "backbone.clip_model."


def save_and_load(name, state, path, **options):
    torch.save(state, path)
    return ovs_jax.load(name, checkpoint=path, dtype="float32", **options)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Returns a function that adds a file to an offline Hugging Face cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def add_file(file, state):
        directory = tmp_path / "hub" / f"models--{file.source.name.replace('/', '--')}"
        for part in ("refs", f"snapshots/{'a' * 40}"):
            (directory / part).mkdir(parents=True)
        (directory / "refs" / "main").write_text("a" * 40)
        torch.save(state, directory / "snapshots" / ("a" * 40) / file.name)

    return add_file


@pytest.fixture
def server(tmp_path):
    """Yields a served directory, its loopback URL, and the list of requested paths."""
    requested_paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    (directory := tmp_path / "served").mkdir()
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=directory)
    ) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield directory, f"http://127.0.0.1:{httpd.server_port}", requested_paths
        httpd.shutdown()


@pytest.mark.parametrize(
    ("name", "total", "trained"),
    [
        ("fcclip_l", 372_494_210, 20_721_601),
        ("san_b16", 157_840_307, 8_370_866 - 197 * 768),  # CLIP's position table stays frozen.
        ("san_l14", 436_674_995, 9_321_650 - 577 * 1024),
    ],
)
def test_parameter_counts_match_published(name, total, trained):
    release = PRESETS[name]
    parts = jax.eval_shape(
        release.family(release.config, Options()).init_model_params, jax.random.key(0)
    )
    sizes = [sum(x.size for x in jax.tree.leaves(tree)) for tree in (parts, parts.decoder)]
    assert sizes == [total, trained]


@pytest.mark.parametrize("name", small.RELEASES)
def test_fingerprint_ignores_wrappers_and_unused_keys(name, tmp_path):
    state = small.state_dict(name)
    extras = {
        "criterion.empty_weight": torch.ones(3),
        "ov_classifier.attn_mask": -torch.inf * torch.ones(2),
    }
    if "xdecoder" in name:
        heads = "caping_embed", "query_feat_caping.weight", "pos_embed_caping.weight"
        heads += "bbox_embed.layers.2.bias", "self_attn_mask"
        extras |= {f"sem_seg_head.predictor.{key}": torch.ones(2) for key in heads}
        extras |= {"backbone_proj": torch.ones(2)}
    wrapped = {"model": state | extras, "iteration": 7, "trainer": {"best": np.float64(0.5)}}
    plain, other = (
        save_and_load(name, state, tmp_path / "a"),
        save_and_load(name, wrapped, tmp_path / "b", exact=True),
    )
    assert plain.base.fingerprint == other.base.fingerprint
    encoder_key = next(key for key, x in state.items() if x.ndim == 4)
    changed = save_and_load(name, state | {encoder_key: state[encoder_key] + 1}, tmp_path / "a")
    assert changed.base.fingerprint != plain.base.fingerprint
    assert changed.engine.family.encoder_id != plain.engine.family.encoder_id


def save_legacy(state, path, **options):
    torch.save(state, path, _use_new_zipfile_serialization=False, **options)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.parametrize(
    ("wrapper", "prefix"), [(None, "module."), ("module", "module.model."), ("model", "_orig_mod.")]
)
def test_wrapper_prefixes_are_removed_in_both_formats(save, wrapper, prefix, tmp_path):
    state = small.state_dict("small_san")
    extras = {"criterion.empty_weight": torch.ones(3)}
    prefixed = {prefix + key: x for key, x in (state | extras).items()}
    save({wrapper: prefixed, "epoch": 3} if wrapper else prefixed, tmp_path / "prefixed")
    tensors = read_tensors(tmp_path / "prefixed", PRESETS["small_san"].family.unused_keys)
    np.testing.assert_equal(tensors, {key: x.numpy() for key, x in state.items()})


def test_read_tensors_keeps_partial_prefix(tmp_path):
    torch.save({"module.a": torch.ones(1), "a": torch.zeros(1)}, tmp_path / "mixed")
    np.testing.assert_equal(read_tensors(tmp_path / "mixed", ""), {"module.a": [1], "a": [0]})


@pytest.mark.parametrize("protocol", [2, 4])
def test_legacy_format_preserves_views_and_dtypes(protocol, tmp_path):
    matrix = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.BatchNorm1d(2).state_dict()  # An OrderedDict with attributes, and a scalar.
    state |= {"matrix": matrix, "view": matrix[1:, ::2].T, "empty": torch.zeros(0, 3)}
    state |= {"parameter": torch.nn.Parameter(matrix + 1)}
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.bool):
        state[str(dtype)] = matrix.to(dtype)
    trainer = {"best": np.float64(0.5), "milestones": collections.Counter([3]), "seen": {1}}
    save_legacy({"model": state, "trainer": trainer}, tmp_path / "old", pickle_protocol=protocol)
    expected = {key: x.detach().float().numpy() for key, x in state.items()}
    np.testing.assert_equal(read_tensors(tmp_path / "old", ""), expected)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_read_tensors_rejects_pickled_call(save, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    save({"model": {"a": torch.ones(2)}, "hook": DirectoryCreator()}, tmp_path / "weights")
    with pytest.raises(UserError, match="could run code"):
        read_tensors(tmp_path / "weights", "")
    assert not (tmp_path / "created").exists()


def test_read_tensors_rejects_truncated_file_and_html(tmp_path):
    save_legacy({"a": torch.ones(2)}, path := tmp_path / "weights")
    content = path.read_bytes()
    for damaged in (b"<!DOCTYPE html>", *(content[:size] for size in range(len(content)))):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="not a complete PyTorch file"):
            read_tensors(path, "")


def test_cached_conversion_does_not_require_pytorch(tmp_path, monkeypatch):
    options = small.options("small_san", tmp_path)
    image = tiny.draw_sample("day", np.random.default_rng(0))[0]
    expected = ovs_jax.load("small_san", **options).segment(image, tiny.CLASSES, exhaustive=True)
    monkeypatch.setitem(sys.modules, "torch", None)
    again = ovs_jax.load("small_san", **options).segment(image, tiny.CLASSES, exhaustive=True)
    np.testing.assert_array_equal(again.labels, expected.labels)
    os.utime(options["checkpoint"], (0, 0))
    with pytest.raises(UserError, match="requires PyTorch"):
        ovs_jax.load("small_san", **options)


KEY = "sem_seg_head.predictor.decoder_norm.bias"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop(KEY), f"{KEY} is missing"),
        (
            lambda state: state.update({KEY: torch.zeros(5)}),
            rf"{KEY} is \(5,\) and should be \(32,\)",
        ),
        (
            lambda state: state.update({"head.extra": torch.zeros(5)}),
            r"head\.extra .* should be absent",
        ),
        (lambda state: state.update({KEY: torch.full((32,), torch.nan)}), f"{KEY} in .* finite"),
        (lambda state: state.update(hook=print), "could run code"),
    ],
)
@pytest.mark.parametrize("name", ["small_fcclip", "small_xdecoder"])
def test_load_error_names_invalid_tensor(name, tmp_path, edit, message):
    edit(state := small.state_dict(name))
    with pytest.raises(UserError, match=message):
        save_and_load(name, state, tmp_path / "weights.pth")


def test_load_rejects_mismatched_or_truncated_checkpoint(tmp_path):
    path = small.options("small_san", tmp_path)["checkpoint"]
    with pytest.raises(UserError, match="--model"):
        ovs_jax.load(checkpoint=path)
    with pytest.raises(UserError, match="does not fit"):
        ovs_jax.load("small_fcclip", checkpoint=path)
    with pytest.raises(UserError, match="Unknown task"):
        ovs_jax.load("small_san", checkpoint=path).segment(
            np.zeros((9, 9, 3), np.uint8), "a", task="panoptic"
        )
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="not a complete PyTorch file"):
        ovs_jax.load("small_san", checkpoint=path)


def test_query_count_is_read_from_checkpoint(tmp_path):
    state = {
        k: x[:9] if "query_" in k else x for k, x in small.state_dict("small_xdecoder").items()
    }
    assert (
        save_and_load("small_xdecoder", state, tmp_path / "nine.pt").engine.family.query_count == 9
    )


def test_load_uses_hub_cache_or_reports_url(hub_cache, tmp_path):
    with pytest.raises(
        UserError, match=r"Mendel192/san/resolve/main/san_vit_b_16\.pth.*--checkpoint"
    ):
        ovs_jax.load("small_san")
    state = small.state_dict("small_san")
    hub_cache(PRESETS["small_san"].file, {"model": state})
    assert (
        ovs_jax.load("small_san").base.fingerprint
        == save_and_load("small_san", state, tmp_path / "a").base.fingerprint
    )


def test_fcclip_loads_from_three_downloads(server, hub_cache, tmp_path, monkeypatch):
    (directory, url, requested_paths), release = server, PRESETS["small_fcclip"]
    state = small.state_dict("small_fcclip")
    hub_cache(
        release.clip, {k.removeprefix(CLIP): x for k, x in state.items() if k.startswith(CLIP)}
    )
    torch.save(
        {"model": {k: x for k, x in state.items() if not k.startswith(CLIP)}}, directory / "w"
    )
    (seen := directory / "coco_panoptic_with_prompt_eng.txt").write_text(
        "0:invalid_class_id\n1:cat,cats"
    )

    def compute_checksum(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def serve(digest):
        source = dataclasses.replace(release.file.source, url=f"{url}/w", checksum=digest)
        monkeypatch.setitem(
            PRESETS, "small_fcclip", dataclasses.replace(release, file=File(source, "w.pth"))
        )

    monkeypatch.setattr(fcclip_vocabularies, "BASE_URL", url)
    monkeypatch.setitem(fcclip_vocabularies.CHECKSUMS, "coco_panoptic", compute_checksum(seen))
    serve("0" * 64)
    with pytest.raises(UserError, match="wrong checksum"):
        ovs_jax.load("small_fcclip")
    serve(compute_checksum(directory / "w"))
    names = Vocabulary.of(["Cats", "dog"])
    for exact, expected in ((False, [True, False]), (True, [False, False])):
        model = ovs_jax.load("small_fcclip", exact=exact)
        assert (
            model.engine.encode_vocabulary(names, exhaustive=True).text.extra.seen.tolist()
            == expected
        )
    assert requested_paths == ["/w", "/w", f"/{seen.name}"]
    assert (
        model.base.fingerprint
        == save_and_load("small_fcclip", state, tmp_path / "whole").base.fingerprint
    )


def test_evaluate_uses_official_synonyms(tmp_path, monkeypatch, capsys):
    directory = tiny.write_split(tmp_path / "day" / "val", "day", 2)
    (vocabulary_directory := tmp_path / "bytedance" / "fc-clip").mkdir(parents=True)
    (vocabulary_directory / "cityscapes_with_prompt_eng.txt").write_text(
        "0:road,railroad\n1:b\n2:c\n3:d"
    )
    monkeypatch.setenv("OVS_MODELS", str(tmp_path))
    path = small.options("small_san", tmp_path)["checkpoint"]
    command = [
        "evaluate",
        str(directory),
        "--model",
        "small_san",
        "--checkpoint",
        str(path),
        "--exact",
    ]
    assert main([*command, "--classes-file", "fcclip:cityscapes"]) == 0
    assert "road" in capsys.readouterr().out
    assert main([*command, "--classes-file", "fcclip:ade20k_150"]) == 1
    assert "raw.githubusercontent.com/bytedance/fc-clip/2b0bbe2" in capsys.readouterr().err


def test_official_vocabularies_match_checksums_and_counts():
    if not SEEN.exists():
        pytest.skip("needs the copies in ../shared/vocabularies")
    paths = {
        name: SEEN.with_name(f"{name}_with_prompt_eng.txt")
        for name in fcclip_vocabularies.CHECKSUMS
    }
    assert {
        k: hashlib.sha256(x.read_bytes()).hexdigest() for k, x in paths.items()
    } == fcclip_vocabularies.CHECKSUMS
    for name, counts in {
        "coco_panoptic": (133, 254),
        "ade20k_150": (150, 403),
        "cityscapes": (19, 60),
    }.items():
        classes = Vocabulary.read(paths[name]).classes
        assert (len(classes), sum(map(len, classes))) == counts
