"""FC-CLIP against the official code, at full size with seeded weights, with training."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from oracle import SEEN, capture_outputs, match_instances, open_case, to_chw, to_panoptic
from PIL import Image

from ovs_jax.core import device
from ovs_jax.data.sample import IGNORE, Sample
from ovs_jax.models.fcclip.family import PROJECTOR, VOID
from ovs_jax.models.interface import PaddedImage
from ovs_jax.models.layers import apply_module
from ovs_jax.models.mask2former import classifier, criterion
from ovs_jax.models.mask2former.conversion import flatten_by_key
from ovs_jax.models.mask2former.pyramid import PIXEL_DECODER, PREDICTOR, Features
from ovs_jax.ops.blocks import pool_by_mask
from ovs_jax.ops.linear import normalize
from ovs_jax.ops.resize import resize

SIZE = (135, 202)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    with open_case("fcclip_l", "fcclip", tmp_path_factory, seen_classes=SEEN) as case:
        case.classes = [x["name"].replace(", ", ",").split(",") for x in case.metadata["classes"]]
        case.things = [i for i, x in enumerate(case.metadata["classes"]) if x["isthing"]]
        yield case


def assert_errors(case, arrays, statistic, limit):
    errors = {name: float(statistic(case.compute_errors(name, x))) for name, x in arrays.items()}
    assert not {name: error for name, error in errors.items() if not error <= limit}


def compute_percentile_99(x):
    return np.percentile(x, 99)


def check_text(case):
    family, text = case.family, case.embed_classes(case.classes)
    names = [name for group in case.classes for name in group]
    tokens = np.concatenate([family.tokenize_prompts(name) for name in names])
    assert_errors(case, {"text/tokens": tokens}, np.sum, 0)
    assert text.extra.seen.tolist() == [x["seen"] for x in case.metadata["classes"]]
    rows = text.embeddings[np.array([sorted(names).index(name) for name in names])]
    arrays = {
        "text/prompt_features": device.jit(family.encode_prompts)(
            family.load_text_tower(), tokens[:, :20]
        ),
        "text/classifier": np.vstack([rows, normalize(case.weights.decoder[VOID])]),
    }
    assert_errors(case, arrays, np.max, 1e-4)


def check_pixels(case):
    family = case.family

    @device.jit
    def forward(weights, canvas):
        captured = {}

        def capture_inputs(call, args, kwargs, context):
            if context.module.name == "transformer.encoder.layers.0.self_attn":
                captured["pixel/tokens_in"], captured["pixel/position"] = args
            return call(*args, **kwargs)

        pixels = family.standardize_pixels(canvas)
        maps, encoder_outputs = capture_outputs(
            family.encoder, weights.frozen[family.encoder_prefix], pixels
        )
        with nn.intercept_methods(capture_inputs):
            (levels, fine), decoder_outputs = capture_outputs(
                family.pixel_decoder, weights.decoder[PIXEL_DECODER], maps
            )
        named = {f"backbone/res{i}": x for i, x in enumerate(maps, start=2)}
        named |= {f"pixel/stride{32 >> i}": x for i, x in enumerate(levels)}
        named |= {
            "input": pixels,
            "backbone/stem": encoder_outputs["stem.1"],
            "pixel/mask_features": fine,
        }
        layers = [decoder_outputs[f"transformer.encoder.layers.{i}.norm2"] for i in range(6)]
        captured["pixel/encoder_layers"] = jnp.stack(layers)
        return captured | {name: to_chw(x) for name, x in named.items()}, (maps, levels, fine)

    photo = np.asarray(Image.open(case.directory / "photo.png").convert("RGB"))
    np.testing.assert_array_equal(family.prepare(photo).pixels[:203, :304], case.image)
    arrays, decoder_inputs = forward(case.weights, case.canvas)
    assert_errors(case, arrays, np.max, 1e-4)
    return decoder_inputs


def decode(case, maps, levels, fine, *, stored):
    """Returns the arrays from the query decoder on. `stored` uses the reference attention masks."""
    family, text, blocked = case.family, case.embed_classes(case.classes), []

    def replace_mask(call, args, kwargs, context):
        result = call(*args, **kwargs)
        if context.method_name != "get_cross_attention_mask":
            return result
        blocked.append(result)
        return (
            jnp.asarray(case.expected[f"decoder/blocked_{len(blocked) - 1}"]) if stored else result
        )

    @device.jit
    def forward(weights, last, levels, fine):
        with nn.intercept_methods(replace_mask):
            outputs = apply_module(family.predictor, weights.decoder[PREDICTOR], levels, fine)
        masks = jnp.stack([x.mask_logits for x in outputs])
        pool_mask = to_chw(resize(masks[-1].transpose(1, 2, 0), last.shape[:2])) > 0
        clip = apply_module(
            family.projector, weights.frozen[PROJECTOR], pool_by_mask(pool_mask, last, "float32")
        )
        embeddings = jnp.stack([outputs[-1].embeddings, clip], axis=1)
        return {
            **{f"decoder/blocked_{i}": x for i, x in enumerate(blocked)},
            "decoder/queries": jnp.stack([x.queries for x in outputs[1:]]),
            "decoder/mask_logits": masks,
            "decoder/final_mask_logits": masks[-1],
            "decoder/mask_mean": masks.mean(axis=(2, 3)),
            "decoder/mask_area": (masks > 0).sum(axis=(2, 3)),
            "decoder/class_logits": jnp.stack(
                [family.compute_logits(weights, x.embeddings, text) for x in outputs]
            ),
            "clip/pool_mask": pool_mask.reshape(250, -1),
            "clip/embedding": clip,
            "clip/logits": family.compute_logits(weights, clip, text, view=1),
        }, family.classify(weights, embeddings, text)

    arrays, probabilities = jax.device_get(forward(case.weights, maps[-1], levels, fine))
    masks, frame = arrays["decoder/final_mask_logits"], np.array([[224, 320], [203, 304]])
    arrays["output/mask_logits"], arrays["semantic/scores"] = case.upsample_outputs(
        masks, probabilities, frame, SIZE
    )
    # The official semantic-only path computes scores on the canvas, then crops and resizes them.
    scores = torch.tensor(
        case.upsample_outputs(masks, probabilities, None, (224, 320))[1][None, :, :203, :304]
    )
    arrays["semantic_only/scores"] = torch.nn.functional.interpolate(scores, SIZE, mode="bilinear")[
        0
    ].numpy()

    with_void = np.c_[probabilities[:, :-1], 1 - probabilities.sum(axis=1)]
    # The official ResNet variants use only the decoder's scores for masks that pool no pixel.
    decoder_only = np.asarray(jax.nn.softmax(arrays["decoder/class_logits"][-1]))
    valid_only = np.where(
        arrays["clip/pool_mask"].any(axis=1, keepdims=True), with_void, decoder_only
    )
    for name, actual in (
        ("ensemble/log_probs", with_void),
        ("ensemble/log_probs_valid_only", valid_only),
    ):
        actual, expected = case.align(name, actual)
        assert (compute_percentile_99 if stored else np.median)(
            np.abs(actual - np.exp(expected))
        ) <= 1e-4
    return arrays


def check_decoder(case, *inputs):
    def select_arrays(arrays, *parts):
        return {name: x for name, x in arrays.items() if any(part in name for part in parts)}

    arrays = decode(case, *inputs, stored=True)
    assert_errors(
        case,
        select_arrays(arrays, "queries", "mask_logits", "mean", "embedding", "clip/logits"),
        np.max,
        1e-4,
    )
    assert_errors(
        case, select_arrays(arrays, "class_logits", "scores"), compute_percentile_99, 1e-4
    )

    arrays = decode(case, *inputs, stored=False)
    assert_errors(
        case, {name: x for name, x in arrays.items() if x.dtype.kind == "f"}, np.median, 1e-4
    )
    assert (
        sum(
            case.compute_errors(*x).sum()
            for x in select_arrays(arrays, "blocked", "pool_mask").items()
        )
        <= 10
    )
    assert_errors(case, select_arrays(arrays, "area"), np.mean, 0.03)
    assert_errors(
        case, {"semantic_only/labels": arrays["semantic_only/scores"].argmax(axis=0)}, np.sum, 27
    )


def check_results(case):
    def segment(task):
        photo = case.directory / "photo.png"
        return case.model.segment(
            photo, case.classes, task=task, things=case.things, exhaustive=True
        )

    ids, rows = to_panoptic(segment("panoptic"), case.things)
    assert_errors(
        case, {"semantic/labels": segment("semantic").labels, "panoptic/ids": ids}, np.sum, 27
    )
    stored = (case.expected[f"instance/{part}"] for part in ("classes", "masks", "scores"))
    scores, classes, masks = match_instances(segment("instance"), *stored)
    assert_errors(case, {"panoptic/segments": rows, "instance/classes": classes}, np.sum, 0)
    assert_errors(case, {"instance/masks": masks}, lambda x: x.sum(axis=(1, 2)).max(), 27)
    np.testing.assert_allclose(*case.align("instance/scores", scores), atol=5e-3)


def iterate_training_samples(case):
    """Yields each image's features and targets, with segment ids in the reference order."""
    for b, image in enumerate([case.image, case.image[:150, :263][:, ::-1]]):
        names = f"train/target_labels_{b}", f"train/target_masks_{b}"
        classes, masks = (case.expected[name] for name in names)
        case.unchecked -= set(names)
        padding = [(0, 224 - image.shape[0]), (0, 320 - image.shape[1])]
        segments = np.pad(np.tensordot(np.arange(1, len(masks) + 1), masks, 1), padding)
        labels = np.array([IGNORE, *classes])[segments]
        sample = Sample(None, labels, segments, np.zeros(len(masks) + 1, bool))
        canvas = PaddedImage(np.pad(image, [*padding, (0, 0)]), np.array(image.shape[:2]))
        features = case.model.engine.encode([canvas], 1)[0].features
        yield Features(*features), case.family.targets(sample, 12)


def check_training(case):
    family, text = case.family, case.embed_classes(case.classes)

    def draw_points(name, count):
        tensor = case.seeded["seeded_tensor"]
        seed = case.manifest["seed"]
        return np.stack(
            [tensor(seed, f"points/{h}/{name}", [count, 2], 0.5, 12**-0.5) for h in range(10)]
        )

    @device.jit
    def step(weights, features, targets, points):
        def loss(decoder):
            current = weights._replace(decoder=decoder)
            terms = family.compute_loss_per_layer(
                current,
                features,
                targets,
                text,
                9 / 2,
                lambda purpose, layer, *_: points[purpose][layer],
            )
            return terms.sum(), terms

        outputs = family.decode_layers(weights, features)
        logits = jnp.stack([family.compute_logits(weights, x.embeddings, text) for x in outputs])
        masks = jnp.stack([x.mask_logits for x in outputs])
        costs = jax.lax.map(
            lambda x: family.config.loss.compute_costs(
                classifier.compute_log_probabilities(x[0], 12), x[1], targets, x[2]
            ),
            (logits, masks, points[0]),
        )
        outputs = logits[-1], masks[-1], costs, jax.lax.map(criterion.match_targets, costs)
        return *jax.grad(loss, has_aux=True)(weights.decoder), outputs

    shared, steps = (draw_points("candidates", 37632), draw_points("uniform", 3136)), []
    for b, (features, targets) in enumerate(iterate_training_samples(case)):
        steps.append(
            jax.device_get(
                step(case.weights, features, targets, (draw_points(f"match_{b}", 12544), *shared))
            )
        )
        count, (*_, costs, matched) = int(family.count_targets(targets)), steps[-1][2]
        assert_errors(case, {f"train/cost_{b}": costs[..., :count]}, np.median, 1e-4)
        assert_errors(case, {f"train/assignment_{b}": matched[:, :count]}, np.sum, 0)
    for i, name in enumerate(("train/class_logits", "train/mask_logits")):
        assert_errors(case, {name: np.stack([x[2][i] for x in steps])}, np.median, 1e-4)

    grads, losses = jax.tree.map(lambda a, b: (a + b) / 2, steps[0][:2], steps[1][:2])
    grads = flatten_by_key(grads)
    np.testing.assert_allclose(*case.align("train/losses", losses), rtol=1e-3)
    np.testing.assert_allclose(*case.align("train/total", losses.sum()), rtol=1e-3)
    norms = [np.linalg.norm(grads[key]) for key in sorted(grads)]
    np.testing.assert_allclose(*case.align("train/grad_norms", norms), rtol=2e-2)
    for name in [name for name in case.expected if name.startswith("train/grad/")]:
        actual, expected = case.align(name, grads[name.removeprefix("train/grad/")])
        assert np.linalg.norm(actual - expected) <= 2e-2 * np.linalg.norm(expected), name


@pytest.mark.gpu
@pytest.mark.full_size
def test_all_arrays_match_reference(case):
    check_text(case)
    check_decoder(case, *check_pixels(case))
    check_results(case)
    check_training(case)
    assert not case.unchecked
