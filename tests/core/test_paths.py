"""URLs are rejected wherever a path is expected."""

from pathlib import Path, PureWindowsPath

import pytest
import tiny

import ovs_jax
from ovs_jax import Segmenter, UserError
from ovs_jax.cli import main
from ovs_jax.core import workdir
from ovs_jax.core.files import get_cache_directory
from ovs_jax.core.paths import reject_urls
from ovs_jax.experiments import continual
from ovs_jax.main import _reject_url_arguments
from ovs_jax.models.siglip.pretrained import DINO

URL = "gs://bucket/run"
MESSAGE = "is the URL gs://bucket.run, .*gcsfuse"


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("value", [URL, Path(URL), PureWindowsPath(URL), [URL], {"a": (URL,)}])
def test_reject_urls_finds_collapsed_and_nested_urls(value):
    with pytest.raises(UserError, match=MESSAGE):
        reject_urls(value, "path")


def test_reject_urls_accepts_local_paths_and_named_sources():
    for value in "C:/data", r"C:\data", "tfds:voc", "fcclip:lvis_1203", "a/gs://b", "12:30/a":
        assert reject_urls(value, "path") is None


@pytest.mark.parametrize(
    "command",
    [
        "segment --classes a --out out {}",
        "segment a.jpg --classes a --out {}",
        *(
            f"evaluate data --{option} {{}}"
            for option in "json predictions workdir checkpoint domain source classes-file".split()  # noqa: SIM905
        ),
        "evaluate data --seen-classes {}",
        "inspect {}",
        "finetune data --out out --on {}",
        "compress --out out {}",
        "export --classes a --out {}",
        "fit-source data --out {}",
    ],
)
def test_commands_reject_urls(command, capsys):
    assert main(command.format(URL).split()) == 1
    assert f"is the URL {URL}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        lambda: ovs_jax.load(checkpoint=URL),
        lambda: ovs_jax.load(domains=[URL]),
        lambda: ovs_jax.load(source=URL),
        lambda: ovs_jax.load(seen_classes=URL),
        lambda: ovs_jax.find_images(URL),
        lambda: ovs_jax.Domain.save(None, URL),
        lambda: ovs_jax.Result.save(None, URL),
        lambda: Segmenter.fit_source(None, "data", URL),
        lambda: workdir.lock_workdir(Path(URL), {}).__enter__(),
        lambda: continual.run(tiny.read_config("continual", data_root=URL), Path("run")),
        lambda: _reject_url_arguments(["main", "--config", URL]),
        lambda: _reject_url_arguments(["main", f"--workdir={URL}"]),
    ],
)
def test_python_interface_and_config_runner_reject_urls(call):
    with pytest.raises(UserError, match=MESSAGE):
        call()


def test_segmenter_methods_reject_urls(base):
    for call in (
        lambda: base.segment(URL, "apple"),
        lambda: list(base.segment_many(iter([URL]), "apple")),
        lambda: base.evaluate("data", workdir=URL),
        lambda: base.evaluate("data", predictions=URL),
        lambda: base.finetune("data", workdir=URL),
        lambda: base.export(URL, "apple"),
    ):
        with pytest.raises(UserError, match=MESSAGE):
            call()


@pytest.mark.parametrize(
    ("variable", "call"),
    [
        ("OVS_CACHE", lambda: get_cache_directory("text")),
        ("OVS_MODELS", lambda: DINO.file("config.json")),
        ("OVS_DATA_ROOT", lambda: ovs_jax.example_set()),
    ],
)
def test_environment_variables_reject_urls(monkeypatch, variable, call):
    monkeypatch.setenv(variable, URL)
    with pytest.raises(UserError, match=f"{variable} {MESSAGE}"):
        call()
