"""The reference cases of ../shared/oracle, loaded through the public interface."""

import contextlib
import json
import os
import runpy
import shutil
from typing import NamedTuple

import jax
import numpy as np
import pytest
import torch
from conftest import ROOT
from PIL import Image

import ovs_jax
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.models.interface import Weights
from ovs_jax.postprocessing.windows import WindowLayout, render_windows

SHARED = ROOT.parent / "shared"
SEEN = SHARED / "vocabularies" / "fcclip" / "coco_panoptic_with_prompt_eng.txt"


class UpsampledMaps(NamedTuple):
    """Candidates that are rendered as they are, to expose the post-processor's resizing."""

    maps: jax.Array
    valid_size: jax.Array | None

    def render(self, window):
        return window.upsample(self.maps, slice(None)), np.zeros((1, 1), np.float32)


class Case:
    """The reference arrays of one case, and the model loaded from its seeded weights."""

    def __init__(self, name, directory, scratch, **options):
        self.directory = SHARED / "oracle" / directory
        self.metadata = json.loads((self.directory / "case.json").read_text("utf-8"))
        self.manifest = json.loads((self.directory / "manifest.json").read_text())
        self.expected = dict(np.load(self.directory / "expected.npz"))
        self.image = np.asarray(Image.open(self.directory / "image.png").convert("RGB"))
        self.seeded = runpy.run_path(SHARED / "oracle" / "seeded.py")
        self.unchecked = set(self.expected)

        state = self.seeded["seeded_state_dict"](self.manifest)
        if (self.directory / "buffers.npz").exists():
            state |= np.load(self.directory / "buffers.npz")
        state = {key: torch.from_numpy(np.asarray(x)) for key, x in state.items()}
        torch.save(state if "xdecoder" in name else {"model": state}, scratch / "weights.pth")
        del state
        self.options = {"checkpoint": scratch / "weights.pth", "exact": True, **options}
        self.model = ovs_jax.load(name, dtype="float32", short_edge=len(self.image), **self.options)
        self.family = self.model.engine.family
        self.weights = Weights(self.model.engine.frozen, self.model.mixture.decoder)
        self.canvas = self.family.prepare(self.image)

    def embed_classes(self, classes):
        return self.model.engine.encode_vocabulary(Vocabulary.of(classes), exhaustive=True).text

    def align(self, name, actual):
        """Returns `actual` subsampled like the reference array `name`, and that array."""
        entry, actual = self.metadata["arrays"][name], np.asarray(actual)
        assert list(actual.shape) == entry["full_shape"], name
        self.unchecked.discard(name)
        steps = entry.get("step", entry.get("steps"))
        return actual[tuple(slice(None, None, step) for step in steps)], self.expected[name]

    def compute_errors(self, name, actual):
        actual, expected = self.align(name, actual)
        if expected.dtype.kind != "f":
            return actual != expected
        return np.abs(actual - expected) / np.sqrt(np.mean(np.square(expected, dtype=np.float64)))

    def check(self, arrays):
        """Asserts that `arrays` are within the tolerances in case.json."""
        failed = {}
        for name, actual in arrays.items():
            errors = self.compute_errors(name, actual)
            error = errors.mean() if errors.dtype == bool else errors.max()
            if not error <= self.metadata["arrays"][name]["tolerance"]:
                failed[name] = float(error)
        assert not failed

    def upsample_outputs(self, logits, probabilities, frame, size):
        """Returns the mask logits and the semantic scores at `size`."""
        canvas, valid_size = (4 * np.array(logits.shape[1:]), None) if frame is None else frame
        layout = WindowLayout.create(tuple(canvas.tolist()), self.family.rules.kernel).fit_to(size)
        render = jax.jit(render_windows, static_argnums=3)
        windows, _ = render(UpsampledMaps(logits, valid_size), np.array(size), 0, layout)
        masks = layout.join_windows(np.asarray(windows), size)
        sigmoids = torch.tensor(masks).sigmoid().numpy()
        return masks, np.tensordot(np.asarray(probabilities)[:, :-1].T, sigmoids, 1)


@contextlib.contextmanager
def open_case(name, directory, tmp_path_factory, **options):
    """Yields a `Case`, and then deletes its files, which take up to 3.5 GB."""
    if not (SHARED / "oracle").is_dir():
        pytest.skip("needs the reference outputs in ../shared/oracle")
    scratch = tmp_path_factory.mktemp(name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVS_CACHE", os.fspath(scratch))
        patch.setenv("OVS_MODELS", os.fspath(scratch))  # Makes any download an error.
        yield Case(name, directory, scratch, **options)
    shutil.rmtree(scratch)
    jax.clear_caches()


def to_chw(x):
    return x.transpose(2, 0, 1)


def capture_outputs(module, params, *inputs):
    """Returns a module's output, and each submodule's first output by name."""
    output, state = module.apply({"params": params}, *inputs, capture_intermediates=True)
    intermediates = {
        name: x["__call__"][0] for name, x in state["intermediates"].items() if name != "__call__"
    }
    return output, intermediates


def to_panoptic(result, things):
    """Returns a map of segment ids, and rows of (id, class, is_thing)."""
    ids = np.zeros(result.labels.shape, int)
    for i, segment in enumerate(result.segments, start=1):
        ids[segment.mask] = i
    return ids, [[i, x.label, x.label in things] for i, x in enumerate(result.segments, start=1)]


def match_instances(result, classes, masks, scores):
    """Returns a result's scores, classes and masks in the order of the reference segments."""
    assert len(result.segments) == len(classes)
    unmatched, matched = list(result.segments), []
    for label, mask, score in zip(classes, masks, scores, strict=True):
        best = min(
            unmatched,
            key=lambda x: (x.label != label, np.sum(x.mask != mask), abs(x.score - score)),
        )
        matched.append(unmatched.pop(unmatched.index(best)))
    return [np.array([getattr(x, part) for x in matched]) for part in ("score", "label", "mask")]
