import contextlib
import os
from pathlib import Path

import filelock
import jax
import pytest
import tiny

import ovs_jax
from ovs_jax.core import device
from ovs_jax.core.compilation_cache import cache_compilations

ROOT = Path(__file__).parents[1]
FIRST_FILES = "test_oracle_fcclip", "test_scaling", "test_oracle_san", "test_oracle_xdecoder"
"""One worker runs the oracles, which need no tiny preset, while the other trains that preset."""

# On a GPU, the workers share its memory, and autotuning would take most of their time.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory, worker_id):
    """The directory that pytest's workers share. OVS_TEST_CACHE keeps it between runs."""
    if directory := os.environ.get("OVS_TEST_CACHE"):
        Path(directory).mkdir(parents=True, exist_ok=True)
        return Path(directory)
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture(scope="session", autouse=True)
def private_cache(shared_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVS_CACHE", str(shared_directory / "cache"))
        cache_compilations()
        yield Path(os.environ["OVS_CACHE"])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Most tests take longer to compile than to run. So do the processes that they start."""
    with contextlib.ExitStack() as stack:
        if not item.get_closest_marker("full_size"):
            stack.enter_context(device.disable_optimizations())
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
        return (yield)


def pytest_collection_modifyitems(items):
    """Starts the files of `FIRST_FILES` first, and keeps the order of the others."""
    ranks = {name: index for index, name in enumerate(FIRST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture
def compilations():
    """The names of the programs that any thread compiles, or loads from the disk cache."""
    names = []

    def record(event, duration, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture(params=["cpu", "cuda"])
def platform(request):
    """Traces each platform's forms of the operations. Both run on any device."""
    with device.target(request.param):
        yield request.param


@pytest.fixture(scope="session")
def real_data():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the labelled sets in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def samples():
    directory = ROOT.parent / "shared" / "formats"
    if not directory.is_dir():
        pytest.skip("needs the format samples in ../shared/formats")
    return directory


@pytest.fixture(scope="session")
def fixture_directory(shared_directory):
    """A directory with drawn datasets, and the preset `tiny`, trained on one of them."""
    tiny.register_preset(directory := shared_directory / "tiny")
    with filelock.FileLock(shared_directory / "tiny.lock"):
        if not directory.exists():
            tiny.create_fixtures(directory)
    return directory


@pytest.fixture(scope="session")
def base(fixture_directory):
    return ovs_jax.load("tiny", dtype="float32")


@pytest.fixture(scope="session")
def domains(fixture_directory, base):
    """The directories of two domains that `tiny` learned."""
    directories = [fixture_directory / "domains" / name for name in ("night", "snow")]
    with filelock.FileLock(fixture_directory / "domains.lock"):
        for directory in directories:
            if not directory.exists():
                base.finetune(fixture_directory / directory.name / "train", steps=150).save(
                    directory
                )
    return directories


@pytest.fixture(scope="session")
def model_with_domains(domains):
    return ovs_jax.load("tiny", domains=domains, dtype="float32")
