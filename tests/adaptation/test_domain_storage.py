"""Saving and loading fine-tuned domains."""

import json
import shutil
import types

import jax
import numpy as np
import pytest

from ovs_jax import Domain, UserError
from ovs_jax.adaptation import domain_io


def test_load_restores_all_fields_and_uses_directory_name(domains, tmp_path):
    domain = Domain.load(domains[0])
    copy = Domain.load(domain.save(tmp_path / "new" / "rue café"))
    assert (copy.name, copy.classes, copy.report) == ("rue café", domain.classes, domain.report)
    for field in ("delta", "embeddings", "densities", "support"):
        jax.tree.map(np.testing.assert_array_equal, getattr(copy, field), getattr(domain, field))


def test_save_requires_overwrite_and_keeps_other_files(domains, tmp_path):
    night, snow = map(Domain.load, domains)
    directory = night.save(tmp_path / "domain")
    with pytest.raises(UserError, match="already holds a domain"):
        snow.save(directory)
    (directory / "notes.txt").write_text("user data")
    assert Domain.load(snow.save(directory, overwrite=True)).classes == snow.classes
    assert (directory / "notes.txt").read_text() == "user data"
    assert len(list(directory.iterdir())) == 3
    with pytest.raises(UserError, match="is not a domain"):
        snow.save(tmp_path, overwrite=True)


def test_failed_save_leaves_previous_domain_intact(domains, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    night, snow = map(Domain.load, domains)
    night.save(tmp_path / "old")
    monkeypatch.setattr(domain_io, "write_json", raise_disk_full)
    for name in ("old", "new"):
        with pytest.raises(OSError, match="No space"):
            snow.save(tmp_path / name, overwrite=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=4096))
    with pytest.raises(OSError, match="is full"):
        snow.save(tmp_path / "old", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert len(list((tmp_path / "old").iterdir())) == 2
    jax.tree.map(np.testing.assert_array_equal, Domain.load(tmp_path / "old").delta, night.delta)


def truncate_arrays(directory):
    largest = max(directory.rglob("*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])


def edit_index(**changes):
    def edit(directory):
        path = directory / "domain.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (truncate_arrays, "checksums"),
        (edit_index(checksums={"lost": "0"}), "checksums"),
        (edit_index(arrays="../elsewhere"), "damaged"),
        (edit_index(format_version=99), "Upgrade"),
        (lambda directory: (directory / "domain.json").unlink(), r"has no domain\.json"),
    ],
)
def test_load_rejects_damaged_domain(domains, tmp_path, corrupt, message):
    corrupt(directory := shutil.copytree(domains[0], tmp_path / "copied"))
    with pytest.raises(UserError, match=f"copied.*{message}"):
        Domain.load(directory)
