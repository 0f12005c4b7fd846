"""`Segmenter.make_predict_fn`, against `segment_many`."""

import jax
import numpy as np
import pytest
import tiny
from jax.sharding import PartitionSpec as P
from tiny import CLASSES

import ovs_jax

pytestmark = pytest.mark.gpu


def create_batch(size=(150, 203)):
    rng = np.random.default_rng(0)
    return np.stack([tiny.draw_sample(name, rng, size)[0] for name in [*tiny.DATASETS, "day"]])


@pytest.mark.parametrize(
    ("task", "platform"), [("semantic", "cuda"), ("panoptic", "cuda"), ("instance", "cpu")]
)
def test_predict_equals_segment_many(model_with_domains, task, platform):
    images, options = create_batch(), {"task": task, "things": [1, 2, 3]}
    predict, params = model_with_domains.make_predict_fn(CLASSES, platform=platform, **options)
    output = jax.device_get(jax.jit(predict)(params, images))
    assert (output.labels.dtype, output.labels.shape) == (np.int32, (4, 150, 203))
    np.testing.assert_allclose(output.weights, [[0, 0], [1, 0], [0, 1], [0, 0]], atol=1e-3)
    for i, expected in enumerate(model_with_domains.segment_many(images, CLASSES, **options)):
        assert np.mean(output.labels[i] == expected.labels) > 0.999
        if task == "instance":
            rows = np.flatnonzero(output.segment_labels[i] >= 0)
            masks = np.unpackbits(output.masks[i, rows], axis=2, count=203)
        else:
            rows = np.setdiff1d(output.segment_ids[i], [-1])
            masks = output.segment_ids[i] == rows[:, None, None]
        for row, mask, segment in zip(rows, masks, expected.segments, strict=True):
            assert output.segment_labels[i, row] == segment.label
            assert output.segment_scores[i, row] == pytest.approx(segment.score, abs=0.01)
            assert np.mean(mask == segment.mask) > 0.999
    assert len(expected.segments) >= 2


def test_predict_runs_under_vmap_and_shard_map(base):
    images = create_batch((96, 128))
    predict, params = base.make_predict_fn(CLASSES, exhaustive=True, platform="cuda")
    expected = np.stack([x.labels for x in base.segment_many(images, CLASSES, exhaustive=True)])
    nested = jax.vmap(predict, in_axes=(None, 0))
    specs = {"in_specs": (P(), P("batch")), "out_specs": P("batch"), "check_vma": False}
    sharded = jax.shard_map(nested, mesh=base.engine.mesh, **specs)
    program = jax.jit(sharded, compiler_options=ovs_jax.get_compiler_options())
    labels = program(params, images.reshape(2, 2, 96, 128, 3)).labels
    assert np.mean(labels.reshape(expected.shape) == expected) > 0.9995


def test_predict_rejects_invalid_arguments(base):
    predict, params = base.make_predict_fn(CLASSES)
    for images in create_batch() / 255, create_batch()[0], create_batch()[:0]:
        with pytest.raises(ovs_jax.UserError, match=r"uint8 RGB array of shape \[batch, height"):
            predict(params, images)
    with pytest.raises(ovs_jax.UserError, match="Choose from: cpu, cuda, tpu"):
        base.make_predict_fn(CLASSES, platform="gpu")
