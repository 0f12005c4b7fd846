"""Overlays, and the previews that they are drawn on."""

import numpy as np
import tiny
from PIL import Image, ImageOps
from tiny import CLASSES

from ovs_jax.api import overlay


def draw_image(size=(96, 128)):
    return tiny.draw_sample("day", np.random.default_rng(0), size)[0]


def test_overlay_tints_only_segments_and_adds_legend(base):
    image = draw_image((240, 320))
    result = base.segment(image, CLASSES[1:])
    pixels = np.asarray(result.overlay())
    changed = (pixels[:240] != image).any(axis=-1)
    assert np.mean(changed == (result.labels >= 0)) > 0.98
    assert len(np.unique(pixels[240:].reshape(-1, 3), axis=0)) > 3


def test_overlay_is_drawn_lazily_after_source_is_deleted(base, tmp_path, monkeypatch):
    previews, make_preview = [], overlay.make_preview
    monkeypatch.setattr(overlay, "make_preview", lambda *x: previews.append(x) or make_preview(*x))
    Image.fromarray(image := draw_image()).save(path := tmp_path / "a.png")
    from_file, from_array = base.segment(path, CLASSES[1:]), base.segment(image, CLASSES[1:])
    assert not previews
    path.unlink()
    expected, image[:] = image.copy(), 0
    for result in from_file, from_array:
        unchanged = (np.asarray(result.overlay())[:96, :128] == expected).all(axis=-1)
        assert np.mean(unchanged == (result.labels < 0)) > 0.95


def test_preview_of_large_file_applies_exif_orientation_once(tmp_path, monkeypatch):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(draw_image()).save(path := tmp_path / "a.jpg", exif=exif)
    monkeypatch.setattr(overlay, "_MAX_RETAINED_BYTES", 0)
    preview = overlay.PreviewSource(path, (128, 96)).get_preview()
    np.testing.assert_array_equal(preview, ImageOps.exif_transpose(Image.open(path)))
