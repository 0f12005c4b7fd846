"""SAN against the official code, at full size with seeded weights."""

import numpy as np
import pytest
from oracle import open_case, to_chw

import ovs_jax
from ovs_jax.core import device
from ovs_jax.models.layers import apply_module
from ovs_jax.models.san.family import EXTRACTOR, SIDE, VOID
from ovs_jax.ops.linear import normalize
from ovs_jax.ops.resize import max_pool, resize


@pytest.fixture(scope="module", params=["san_b16", pytest.param("san_l14", marks=pytest.mark.slow)])
def case(request, tmp_path_factory):
    with open_case(request.param, request.param, tmp_path_factory) as case:
        yield case


def run_forward(case, canvas):
    family, text = case.family, case.embed_classes(case.metadata["vocabulary"])

    @device.jit
    def compute_arrays(weights, canvas):
        pixels, factor = family.standardize_pixels(canvas), family.config.clip.input_scale
        clip_input = resize(pixels, [int(x * factor) for x in pixels.shape[:2]], step=1 / factor)
        grid, clip = apply_module(family.extractor, weights.frozen[EXTRACTOR], pixels)
        features = family.encode_image(weights.frozen, canvas).features
        heads, side = apply_module(family.side, weights.decoder[SIDE], pixels, features.fused)
        aux, proposals = (
            family.decode_layers(weights, features)[0],
            family.decode(weights, features),
        )
        return {
            "pixel_values": to_chw(pixels),
            "clip_input": to_chw(clip_input),
            **{f"clip_tokens_{i}": x for i, x in enumerate(clip)},
            **{f"side_tokens_{i}": x for i, x in enumerate(side)},
            "mask_logits": proposals.mask_logits,
            "attn_bias": heads[-1].bias.transpose(2, 3, 0, 1),
            "attn_bias_pooled": max_pool(heads[-1].bias, grid).transpose(2, 3, 0, 1),
            "mask_embeddings": proposals.embeddings[:, 0],
            "class_logits": family.compute_logits(weights, proposals.embeddings[:, 0], text),
            "aux_mask_logits": aux.mask_logits,
            "aux_class_logits": family.compute_logits(weights, aux.embeddings, text),
        }, (
            proposals.mask_logits,
            family.classify(weights, proposals.embeddings, text),
            proposals.frame,
        )

    return compute_arrays(case.weights, canvas)


def check_text(case):
    family, names = case.family, case.metadata["vocabulary"]
    tokens = np.stack([family.tokenize_prompts(name) for name in names])
    np.testing.assert_array_equal(tokens, np.load(case.directory / "tokens.npz")["token_ids"])
    text, void = case.embed_classes(names), normalize(case.weights.decoder[VOID])
    prompts = device.jit(family.encode_prompts)(family.load_text_tower(), tokens[:, 0])
    embeddings = np.vstack([text.embeddings[text.synonyms[:, 0]], void])
    case.check({"text_embeddings": embeddings, "prompt_embeddings": normalize(prompts)})


def check_benchmark_protocol(case):
    model = ovs_jax.load("san_b16", dtype="float32", **case.options)
    canvas = model.engine.family.prepare(case.image)
    arrays, proposals = run_forward(case, canvas)
    case.check(
        {
            "eval_resized_image": canvas.pixels[: canvas.valid_size[0], : canvas.valid_size[1]],
            "eval_mask_logits": arrays["mask_logits"],
            "eval_class_logits": arrays["class_logits"],
            "eval_sem_seg": case.upsample_outputs(*proposals, case.image.shape[:2])[1],
            "eval_sem_labels": model.segment(
                case.image, case.metadata["vocabulary"], exhaustive=True
            ).labels,
        }
    )


@pytest.mark.gpu
@pytest.mark.full_size
def test_all_arrays_match_reference(case):
    check_text(case)
    size, (arrays, proposals) = tuple(case.metadata["output_size"]), run_forward(case, case.canvas)
    case.check({name: x for name, x in arrays.items() if name in case.expected})
    masks, scores = case.upsample_outputs(*proposals, size)
    result = case.model.segment(
        case.image, case.metadata["vocabulary"], exhaustive=True, output_size=size
    )
    case.check({"mask_logits_output": masks, "sem_seg": scores, "sem_labels": result.labels})
    if "eval_sem_seg" in case.expected:
        check_benchmark_protocol(case)
    assert not case.unchecked
