"""The package's layers, checked on the syntax tree of every module."""

import ast
import re

import pytest
from conftest import ROOT

PACKAGE = ROOT / "ovs_jax"
LAYERS = [
    {"core"},
    {"ops"},
    {"data", "postprocessing"},
    {"models", "adaptation", "metrics"},
    {"inference"},
    {"training"},
    {"api"},
    {"__init__", "processes", "experiments"},
    {"cli"},
    {"main"},
]
LAYER_INDEX = {name: index for index, names in enumerate(LAYERS) for name in names}
FAMILIES = {path.parent.name for path in PACKAGE.glob("models/*/family.py")} - {"mask2former"}
BACKEND_WORDS = re.compile(
    r"(?i)barrier|chunk|row_major|back[ _-]?end|accelerator|get_platform|cublas|cudnn|cuda"
    r"|(?<![a-z])(cpu|gpu|tpu|xla)s?(?![a-z])"
)


def list_imports(source, package):
    """Yields the components after "ovs_jax" of each module or name that `source` imports."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            names = [".".join(filter(None, (*base, node.module, x.name))) for x in node.names]
        elif isinstance(node, ast.Call) and re.search(
            "import_module|__import__", ast.unparse(node.func)
        ):
            names = [x.value for x in node.args[:1] if isinstance(x, ast.Constant)]
        for root, *parts in (name.split(".") for name in names):
            if root == "ovs_jax":
                yield tuple(parts) if parts and parts[0] in LAYER_INDEX else ("__init__",)


def find_violations(parts, source):
    """Returns the imports that the module at the path `parts` may not make."""

    def is_allowed(target):
        if target[:2] == ("ops", "cpu") and parts[0] != "ops":
            return False
        is_family = target[0] == "models" and not FAMILIES.isdisjoint(target[1:2])
        if is_family and parts[:2] not in (target[:2], ("models", "presets")):
            return False
        return target[0] == parts[0] or LAYER_INDEX[target[0]] < LAYER_INDEX[parts[0]]

    return [x for x in list_imports(source, ("ovs_jax", *parts[:-1])) if not is_allowed(x)]


def test_modules_import_only_from_lower_layers():
    violations = {
        str(path): find_violations(
            path.relative_to(PACKAGE).with_suffix("").parts, path.read_bytes()
        )
        for path in PACKAGE.rglob("*.py")
    }
    assert {path: imports for path, imports in violations.items() if imports} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import ovs_jax",
        "import ovs_jax.training.trainer",
        "from ovs_jax import api",
        "from ..api import result",
        "def run(): importlib.import_module('ovs_jax.cli')",
        "from ovs_jax.ops.cpu import winograd",
        *(f"from ovs_jax.models import {family}" for family in sorted(FAMILIES)),
    ],
)
def test_every_kind_of_import_is_checked(source):
    assert find_violations(("inference", "engine"), source)


def test_models_mention_no_backend_barrier_or_chunking():
    lines = [
        f"{path}: {line}"
        for path in PACKAGE.glob("models/**/*.py")
        for line in path.read_text("utf-8").splitlines()
        if BACKEND_WORDS.search(line)
    ]
    assert lines == []


@pytest.mark.parametrize(
    "text", ["optimization_barrier", "map_chunks", "to_row_major", "is_cpu()", "GPUs", "back end"]
)
def test_backend_words_match_code_and_prose(text):
    assert BACKEND_WORDS.search(text)


def test_package_root_has_at_most_five_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 5
