"""Tests the notebooks in a real kernel, their example dataset, and HTML score tables."""

import functools
import html
import http.server
import re
import shlex
import shutil
import threading
from importlib import metadata

import numpy as np
import pytest
import tiny
from drawn import LABELS, put
from notebook_support import ROOT, check_segment_notebook, execute_notebook, read_notebook

import ovs_jax
from ovs_jax.core.files import hash_values
from ovs_jax.data import example
from ovs_jax.metrics.score_table import ScoreTable


@pytest.fixture
def data_root(tmp_path):
    for split, count in (("train", 4), ("val", 2)):
        tiny.write_split(tmp_path / "camvid" / split, "snow", count, seed=count)
    return tmp_path


@pytest.fixture(
    params=["tiny", pytest.param("siglip", marks=[pytest.mark.slow, pytest.mark.full_size])]
)
def model_name(request):
    return request.param


@pytest.fixture
def setup_code(model_name, fixture_directory):
    """Code that makes `model_name` the kernel's default model."""
    if model_name == "siglip":
        return ""
    return f"""
import pathlib, sys
sys.path += [{str(ROOT)!r}, {str(ROOT / "tests" / "support")!r}]
import tiny
from ovs_jax.models import presets
tiny.register_preset(pathlib.Path({str(fixture_directory)!r}))
presets.DEFAULT = "tiny"
tiny.Siglip.aspects = ((384, 512),)  # Compiles a single input shape.
"""


@pytest.mark.slow  # .ci/run runs this check with the install cell.
@pytest.mark.full_size
def test_segment_notebook_finds_person(tmp_path):
    check_segment_notebook(tmp_path)


def test_teach_notebook_improves_only_in_domain_images(data_root, setup_code):
    text, images, (before, after) = execute_notebook("teach", data_root, setup_code=setup_code)
    assert after > before + 5
    assert (re.findall(r"λ = (.*)", text), len(images)) == (["1.00", "0.00", "0.00"], 5)


def test_evaluate_notebook_matches_api(data_root, model_name, setup_code):
    text, _, (miou,) = execute_notebook("evaluate", data_root, setup_code=setup_code)
    assert text.endswith(f"mIoU {miou:.1f}\n")
    assert miou == round(ovs_jax.load(model_name).evaluate(data_root / "camvid")["miou"], 1)


@pytest.fixture(params=["segment", "teach", "evaluate"])
def run_install_cell(request, monkeypatch):
    """Runs a notebook's install cell with pip mocked. Returns the project's requirement."""
    (cell,) = (cell for cell in read_notebook(request.param).cells if "%pip" in cell.source)
    before, arguments, after = re.split(r"%pip(.*)", cell.source)

    def run(directory=ROOT, source="", packages=(), has_gpu=False, exit_code=0):
        monkeypatch.chdir(directory)
        scope = {"_exit_code": exit_code}
        with monkeypatch.context() as patch:
            patch.setattr(metadata, "distributions", lambda name: {name} & set(packages))
            patch.setattr(shutil, "which", lambda name: has_gpu and name == "nvidia-smi")
            exec(before.replace('""', f'"{source}"', 1), scope)
        exec(after, scope)
        _, _, project, *other_packages = shlex.split(arguments.format(**scope))
        assert other_packages in ([], ["scikit-image"])
        return project

    return run


def test_install_cell_uses_checkout_or_url(run_install_cell, tmp_path):
    assert run_install_cell(ROOT / "colab") == f"ovs_jax @ {ROOT.as_uri()}"
    url = "https://example.org/it's.git"
    assert run_install_cell(tmp_path, url) == f"ovs_jax @ git+{url}"
    with pytest.raises(AssertionError, match="upload a checkout"):
        run_install_cell(tmp_path)
    put(tmp_path / "my copy" / "ovs_jax" / "__init__.py", "")
    assert run_install_cell(tmp_path) == f"ovs_jax @ {(tmp_path / 'my copy').as_uri()}"


@pytest.mark.parametrize(
    ("packages", "has_gpu", "expected"),
    [
        (["jax-cuda13-plugin"], True, "cuda13"),  # Colab's GPU runtime.
        (["libtpu"], False, "tpu"),  # Colab's TPU runtime.
        (["jax-cuda12-plugin"], True, "cuda"),
        (["jax-cuda13-plugin"], False, "cuda13"),
        ([], True, "cuda"),
    ],
)
def test_install_cell_selects_plugin_extra(run_install_cell, packages, has_gpu, expected):
    assert run_install_cell(packages=packages, has_gpu=has_gpu).startswith(f"ovs_jax[{expected}] ")


def test_install_cell_raises_on_pip_failure_or_imported_upgrade(run_install_cell, monkeypatch):
    with pytest.raises(AssertionError, match="pip failed"):
        run_install_cell(exit_code=1)
    monkeypatch.setattr(np, "__version__", "2.1.3")
    with pytest.raises(RuntimeError, match=r"upgraded numpy\. Restart"):
        run_install_cell()


def test_example_set_downloads_once_and_verifies_checksum(tmp_path, monkeypatch):
    mask = np.where(LABELS == 2, 11, 8 * LABELS).astype(np.uint8)
    files = [put(tmp_path / "val" / "a.png"), put(tmp_path / "valannot" / "a.png", mask)]
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("OVS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OVS_DATA_ROOT", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(example, "_URL", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(ovs_jax.UserError, match=r"404.*OVS_DATA_ROOT"):
            ovs_jax.example_set()
        monkeypatch.setattr(example, "_FRAMES", [("val", "a")])
        with pytest.raises(ovs_jax.UserError, match="wrong checksum"):
            ovs_jax.example_set()
        monkeypatch.setattr(example, "_CHECKSUM", hash_values(*(x.read_bytes() for x in files)))
        ovs_jax.example_set()
        server.shutdown()
    dataset = ovs_jax.open_dataset(ovs_jax.example_set())
    np.testing.assert_array_equal(dataset[0].labels, np.array([0, 8, -1])[LABELS])
    assert dataset.vocabulary.names[8] == "car"
    monkeypatch.setenv("OVS_DATA_ROOT", str(tmp_path))
    with pytest.raises(ovs_jax.UserError, match="camvid is missing"):
        ovs_jax.example_set()


def test_score_table_escapes_html():
    name = '<img src=x onerror="alert(1)"> & co'
    scores = {"miou": 50.0, "pq": 4.0, "per_class": {name: {"miou": 12.34}}, "images": 2}
    page = ScoreTable(scores, weights={name: 0.5})._repr_html_()
    assert set(re.findall(r"</?(\w+)", page)) == {"div", "table", "tr", "th", "td", "p"}
    assert list(map(html.unescape, re.findall(r">([^<]+)<", page))) == [
        *("class", "mIoU", "PQ", name, "12.3", "-", "mean (2 images)", "50.0", "4.0"),
        f"mean weight of {name}: 0.50",
    ]
