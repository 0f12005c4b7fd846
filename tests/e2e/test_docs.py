"""Runs the manual's examples on the tiny preset, and checks its links and names."""

import argparse
import dataclasses
import functools
import importlib
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import tiny
from conftest import ROOT
from drawn import put
from PIL import Image

import ovs_jax
from ovs_jax import cli
from ovs_jax.api import loading
from ovs_jax.cli.parser import create_parser
from ovs_jax.models import presets
from ovs_jax.models.siglip.family import Siglip

PACKAGE = ROOT / "ovs_jax"
PAGES = {
    x.name: x
    for x in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
}
REQUIRES_DOWNLOAD = re.compile(r"--model (fcclip|san|xdecoder)|tfds:")


def read_page(page):
    return PAGES[page].read_text("utf-8")


def list_code_blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", read_page(page), re.M | re.S)


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Contains the images and datasets that the examples name."""
    directory, rng = tmp_path_factory.mktemp("docs"), np.random.default_rng(0)
    data = directory / "data"
    kinds = {"street": "night", "shop": "snow", "coco_panoptic": "day", "voc2012": "day"}
    for name, kind in kinds.items():
        for seed, split in enumerate(("train", "val")):
            tiny.write_split(data / name / split, kind, 3, seed)
    tiny.write_split(data / "shop" / "more", "snow", 2, 2)
    put(data / "voc2012" / "classes.txt", "background\napple\nleaf\nplum")
    shutil.copytree(data / "shop", directory / "export", ignore=lambda *_: ["more"])
    image_names = "photo.jpg", "street.jpg", "survey.tif", "photos/a.jpg", "coco/a.jpg"
    for name in (*image_names, "examples/cat.jpg", "examples/astronaut.jpg"):
        put(directory / name, tiny.draw_sample("night", rng)[0])
    polygon = {"id": 1, "image_id": 1, "category_id": 1, "segmentation": [[5, 5, 40, 5, 40, 40]]}
    index = {"images": [{"id": 1, "file_name": "a.jpg", "height": 72, "width": 96}]}
    index |= {"annotations": [polygon], "categories": [{"id": 1, "name": "apple"}]}
    put(directory / "coco" / "instances.json", index)
    return directory


@pytest.fixture(scope="module")
def tiny_default(domains):
    """Makes `tiny` the default model, with one input shape and a short training schedule."""
    create_engine, get_recipe, engines = loading.InferenceEngine, Siglip.recipe, {}

    def get_engine(family, frozen, mesh, layout):
        """Shares compiled programs between the examples' calls to `load`."""
        key = family.options, layout
        if key not in engines:
            engines[key] = create_engine(family, frozen, mesh, layout)
        return engines[key]

    def get_short_recipe(family, image_count):
        return dataclasses.replace(get_recipe(family, image_count), steps=2, views=1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(presets, "DEFAULT", "tiny")
        patch.setattr(presets, "PRESETS", dict(presets.PRESETS))
        patch.setattr(loading, "InferenceEngine", get_engine)
        patch.setattr(Siglip, "aspects", ((384, 512),))
        patch.setattr(Siglip, "recipe", get_short_recipe)
        yield


def run_command(line):
    words = shlex.split(line, comments=True)
    variables = dict(x.split("=") for x in words if re.match(r"[A-Z_]+=", x))
    match words[len(variables) :]:
        case ["ovs", *arguments] if REQUIRES_DOWNLOAD.search(line):
            assert create_parser().parse_args(arguments).run
        case ["ovs", *arguments]:
            assert cli.main(arguments) == 0, line
        case ["pip", *_, target]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert target.startswith(".")
            assert set(re.findall(r"\w+", target)) <= set(project["optional-dependencies"])
        case ["python", "-m", "ovs_jax.main", "--config", config, "--workdir", _, *overrides]:
            check_config(config, overrides)
        case [launcher, config, workdir, *overrides] if launcher.startswith("launch/"):
            check_config(config, overrides)
            command = [ROOT / launcher, "--dry-run", config, workdir, *overrides]
            assert b"ovs_jax.main" in subprocess.check_output(command, env=os.environ | variables)
        case ["python", script, *options]:
            assert all(f'"{option}"' in (ROOT / script).read_text() for option in options)
        case [program, *_]:
            assert program in ("pytest", "tfds"), line


def check_config(config, overrides):
    name, *variant = config.removeprefix("configs/").replace(".py", "").split(":")
    keys = {override.removeprefix("--config.").partition("=")[0] for override in overrides}
    assert name == "NAME" or keys <= set(tiny.read_config(name, *variant))


@pytest.mark.usefixtures("tiny_default")
@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page)])
def test_examples_run(page, input_directory, domains, tmp_path, monkeypatch):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Image.Image, "show", lambda _: None)
    for language, code in list_code_blocks(page):
        code = code.replace('"siglip"', '"tiny"').replace("\\\n", "")
        for name, domain_directory in zip(("street", "shop"), domains, strict=True):
            shutil.rmtree(path := f"domains/{name}", ignore_errors=True)
            if not re.search(rf'(--out |save\("){path}\b', code):
                shutil.copytree(domain_directory, path)
        if language == "python":
            exec(compile(code, page, "exec"), {})
        else:
            for line in code.replace(" && ", "\n").splitlines():
                run_command(line)
    sys.modules.pop("served.serve", None)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for name, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', read_page(page)):
        path = PAGES[page].parent / (name or page)
        assert path.exists(), name
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", ["architecture.md", "CONTRIBUTING.md"])
def test_cited_source_paths_exist(page):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", read_page(page))
    assert [x for x in paths if not (ROOT / x).exists() and not any(PACKAGE.rglob(x))] == []


def test_architecture_trace_names_exist_in_their_modules():
    steps = re.findall(r"^\| \d \| `(\S+\.py)` \| `(\S+)`", read_page("architecture.md"), re.M)
    assert steps
    for path, name in steps:
        module = importlib.import_module(f"ovs_jax.{path.removesuffix('.py').replace('/', '.')}")
        assert functools.reduce(getattr, name.split("."), module)


def test_interface_page_lists_every_public_name():
    methods = [x for x, _ in inspect.getmembers(ovs_jax.Segmenter, callable) if x[0] != "_"]
    (commands,) = (x for x in create_parser()._actions if x.nargs == argparse.PARSER)
    names = *ovs_jax.__all__, *methods, *(f"ovs {name}" for name in commands.choices)
    assert [name for name in names if f"`{name}`" not in read_page("interface.md")] == []
