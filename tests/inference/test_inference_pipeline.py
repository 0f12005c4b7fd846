"""The host side of inference: device calls, compilations, batching and image decoding."""

import collections
import pickle

import jax
import numpy as np
import pytest
import tiny
from conftest import ROOT
from PIL import Image, ImageOps
from tiny import CLASSES

import ovs_jax
from ovs_jax.core import device
from ovs_jax.data.batching import group_batches
from ovs_jax.data.images import decode_image
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.inference.pipeline import PreparedImage


def draw_image(size=(96, 128), seed=0):
    return tiny.draw_sample("day", np.random.default_rng(seed), size)[0]


def count_device_events(job, directory):
    """Counts the program calls and transfers in JAX's profile of `job`, across all threads."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(directory, profiler_options=options):
        job()
    planes = jax.profiler.ProfileData.from_file(str(*directory.rglob("*.xplane.pb"))).planes
    names = (event.name for plane in planes for line in plane.lines for event in line.events)
    prefixes = "PjitFunction", "DevicePut", "np.asarray(jax.Array)", "ArrayImpl.copy_to_host"
    return collections.Counter(name for name in names if name.startswith(prefixes))


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["semantic", "instance"])
def test_device_calls_and_transfers_per_batch_are_independent_of_batch_size(base, task, tmp_path):
    counts = []
    for batch_size in 2, 8:
        images = [draw_image((90 - i, 120 - i), i) for i in range(3 * batch_size)]

        def segment_all(images=images, batch_size=batch_size):
            results = base.segment_many(images, CLASSES, task=task, batch_size=batch_size)
            return [(x.labels, x.segments) for x in results]

        with device.target("cuda"):
            segment_all()
            counts.append(count_device_events(segment_all, tmp_path / str(batch_size)))
    assert counts[0] == counts[1]
    programs = {name for name in counts[0] if name.startswith("Pjit")}
    assert programs == {f"PjitFunction({x}_step)" for x in ("propose", "select", "render")}
    assert len({counts[0][name] for name in programs}) == 1
    assert counts[0].total() < 3 * 30


@pytest.mark.gpu
def test_twelve_class_counts_and_sizes_compile_at_most_twice(base, platform, compilations):
    names = [f"name {i}" for i in range(200)]
    counts = [1, 2, 3, 5, 8, 17, 33, 70, 150, 159, 160, 200]
    base.engine.encode_vocabulary(Vocabulary.of(names), exhaustive=False)
    base.segment(draw_image(), CLASSES)
    compilations.clear()
    for index, count in enumerate(counts):
        size = 3 * (index + 2) ** 2 + index, 4 * (index + 2) ** 2
        assert base.segment(draw_image(size), names[:count]).labels.shape == size
    assert len(compilations) <= 2


@pytest.mark.gpu
def test_batches_of_whole_and_tiled_images_do_not_depend_on_platform(model_with_domains):
    images, results = tiny.draw_mixed_images(), []
    for platform in "cpu", "cuda":
        with device.target(platform):
            results.append(model_with_domains.segment_many(images, CLASSES, tile=140, batch_size=3))
    for expected, actual in zip(*results, strict=True):
        assert actual.weights == pytest.approx(expected.weights, abs=1e-3)
        assert np.mean(pickle.loads(pickle.dumps(actual)).labels == expected.labels) > 0.9995


def test_mixed_shapes_fill_batches_within_memory_limit():
    keys = np.random.default_rng(0).choice(5, 5000, p=[0.6, 0.22, 0.1, 0.07, 0.01])

    def create_batches(byte_count):
        options = {
            "key": keys.__getitem__,
            "batch_size": 32,
            "get_byte_count": lambda _: byte_count,
        }
        return list(group_batches(range(len(keys)), **options))

    assert len(keys) / (32 * len(create_batches(2**20))) > 0.95
    assert max(np.ptp(x.indices) for x in create_batches(2**26)) <= 32


@pytest.mark.parametrize("orientation", [1, 6])
def test_large_jpeg_is_decoded_at_reduced_scale(base, tmp_path, orientation):
    photo = Image.open(ROOT / "examples" / "cat.jpg").resize((1003, 752))
    (exif := Image.Exif())[0x0112] = orientation
    photo.save(path := tmp_path / "a.jpg", exif=exif, quality=95)
    family, full_image = base.engine.family, np.asarray(ImageOps.exif_transpose(Image.open(path)))
    pixels, size = decode_image(path, family.size_for)
    assert (size, sorted(pixels.size)) == (full_image.shape[:2], [188, 251])
    (canvas,), expected = PreparedImage.read(family, path).canvases, family.prepare(full_image)
    assert np.abs(canvas.pixels - expected.pixels.astype(int)).mean() < 2.5
    assert base.segment(path, CLASSES).labels.shape == size

    exact_family = ovs_jax.load("tiny", dtype="float32", exact=True).engine.family
    (canvas,) = PreparedImage.read(exact_family, path).canvases
    np.testing.assert_array_equal(canvas.pixels, expected.pixels)
