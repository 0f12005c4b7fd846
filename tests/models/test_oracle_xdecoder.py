"""X-Decoder against the official code, at full size with seeded weights."""

import copy
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from oracle import capture_outputs, match_instances, open_case, to_chw, to_panoptic

from ovs_jax.core import device
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.mask2former.pyramid import PIXEL_DECODER, PREDICTOR
from ovs_jax.ops.linear import normalize

DIRECTORIES = {"xdecoder_t": "xdecoder_focalt", "xdecoder_l": "xdecoder_focall"}


@pytest.fixture(
    scope="module", params=["xdecoder_t", pytest.param("xdecoder_l", marks=pytest.mark.slow)]
)
def case(request, tmp_path_factory):
    with open_case(request.param, DIRECTORIES[request.param], tmp_path_factory) as case:
        yield case


def check_text(case):
    family, names = case.family, case.metadata["vocabulary"]
    tokens = np.stack([family.tokenize_prompts(name) for name in [*names, "background"]])
    np.testing.assert_array_equal(tokens, np.load(case.directory / "tokens.npz")["token_ids"])
    text = case.embed_classes(names)
    prompts = device.jit(family.encode_prompts)(family.load_text_tower(), tokens[:, 0])
    embeddings = np.vstack([text.embeddings[text.synonyms[:, 0]], text.extra.void])
    case.check({"text_embeddings": embeddings, "prompt_embeddings": normalize(prompts)})


def check_forward(case):
    family, text = case.family, case.embed_classes(case.metadata["vocabulary"])

    @device.jit
    def forward(weights, canvas):
        pixels = family.standardize_pixels(canvas)
        maps, encoder_outputs = capture_outputs(family.encoder, weights.frozen["backbone"], pixels)
        (levels, fine), decoder_outputs = capture_outputs(
            family.pixel_decoder, weights.decoder[PIXEL_DECODER], maps
        )
        outputs, state = family.predictor.apply(
            {"params": weights.decoder[PREDICTOR]},
            levels,
            fine,
            capture_intermediates=lambda _, method: method == "get_cross_attention_mask",
        )
        logits = jnp.stack([family.compute_logits(weights, x.embeddings, text) for x in outputs])
        maps = {f"res{i}": x for i, x in enumerate(maps, start=2)}
        maps |= dict(zip(("fpn_32", "fpn_16", "fpn_8"), levels, strict=True))
        maps |= {
            "pixel_values": pixels,
            "stem": encoder_outputs["patch_embed.norm"],
            "mask_features": fine,
        }
        maps["encoder_memory"] = decoder_outputs["transformer.encoder.layers.5.norm2"].reshape(
            levels[0].shape
        )
        return {
            **{name: to_chw(x) for name, x in maps.items()},
            **{
                f"blocked_{i}": x
                for i, x in enumerate(state["intermediates"]["get_cross_attention_mask"])
            },
            "mask_logits_initial": outputs[0].mask_logits,
            "mask_logits": outputs[-1].mask_logits,
            "decoder_queries": jnp.stack([x.queries for x in outputs[1:]]),
            "class_embeddings": outputs[-1].embeddings,
            "class_logits_all": logits,
            "class_logits": logits[-1],
        }, family.classify(weights, outputs[-1].embeddings[:, None], text)

    arrays, probabilities = forward(case.weights, case.canvas)
    case.check(arrays)
    frame = np.array([case.canvas.shape[:2], case.canvas.valid_size])
    masks, scores = case.upsample_outputs(
        arrays["mask_logits"], probabilities, frame, case.metadata["output_size"]
    )
    case.check({"mask_logits_output": masks, "sem_seg": scores})


def check_results(case):
    things = np.flatnonzero(case.metadata["is_thing"]).tolist()

    def segment(task):
        options = {
            "things": things,
            "exhaustive": True,
            "output_size": case.metadata["output_size"],
        }
        return case.model.segment(case.image, case.metadata["vocabulary"], task=task, **options)

    case.check({"sem_labels": segment("semantic").labels})
    stored = (case.expected[f"instance_{part}"] for part in ("classes", "masks", "scores"))
    names = "instance_scores", "instance_classes", "instance_masks"
    case.check(dict(zip(names, match_instances(segment("instance"), *stored), strict=True)))
    for name in ("panoptic", "panoptic_loose"):
        if name == "panoptic_loose":  # An engine's programs are compiled for one set of rules.
            family, engine = copy.copy(case.family), case.model.engine
            family.rules = dataclasses.replace(family.rules, min_score=0.5, min_overlap=0.3)
            case.model.engine = InferenceEngine(family, engine.frozen, engine.mesh)
        ids, rows = to_panoptic(segment("panoptic"), things)
        case.check({f"{name}_map": ids, f"{name}_segments": rows})


@pytest.mark.gpu
@pytest.mark.full_size
def test_all_arrays_match_reference(case):
    check_text(case)
    check_forward(case)
    check_results(case)
    assert not case.unchecked
