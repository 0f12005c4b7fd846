"""FC-CLIP's implementation of `Family`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.device import get_activation_dtype
from ovs_jax.core.types import Array, Float, Params
from ovs_jax.data import fcclip_vocabularies
from ovs_jax.data.text_embeddings import Embed, TextEmbeddings
from ovs_jax.data.vocabulary import Vocabulary, normalize_name
from ovs_jax.models.fcclip.convnext import ConvNeXt, Projector
from ovs_jax.models.fcclip.decoder import PixelDecoder, Predictor
from ovs_jax.models.interface import Proposals, TrainConfig, Weights
from ovs_jax.models.layers import TransformerConfig, apply_module, gelu_erf, init_module
from ovs_jax.models.mask2former import classifier, family, pyramid
from ovs_jax.models.mask2former.decoder import QueryConfig
from ovs_jax.models.text import prompts
from ovs_jax.models.text.clip import TextConfig
from ovs_jax.ops.blocks import pool_by_mask
from ovs_jax.ops.linear import normalize
from ovs_jax.ops.resize import resize
from ovs_jax.postprocessing.mask2former import MaskPostprocessor

CLIP = "backbone.clip_model"
PROJECTOR, CLIP_SCALE = f"{CLIP}.visual", f"{CLIP}.logit_scale"
VOID = "void_embedding.weight"

_MAX_LOGIT_SCALE = 100
_CLIP_WEIGHT_SEEN, _CLIP_WEIGHT_UNSEEN = 0.4, 0.8


@dataclasses.dataclass(frozen=True, kw_only=True)
class FcClipConfig(pyramid.PyramidConfig):
    """`width` is the channel count of ConvNeXt's first stage, and `depths` its blocks per stage."""

    width: int
    depths: tuple[int, ...]


LARGE = FcClipConfig(
    width=192,
    depths=(3, 3, 27, 3),
    pixel_decoder=pyramid.PixelDecoderConfig(width=256, hidden=1024),
    predictor=QueryConfig(queries=250, dim=768),
    text=TextConfig(TransformerConfig(768, 16, 12, 3072, gelu_erf, epsilon=1e-5), dim=768),
    templates=prompts.VILD_TEMPLATES,
    edges=(800, 1333),
    benchmark_edges=(("cityscapes", (1024, 2560)), ("mapillary", (1024, 2560))),
    crop=1024,
    recipe=TrainConfig(
        steps=10_000,
        batch_size=2,
        learning_rate=1e-4,
        weight_decay=0.05,
        clip_norm=0.01,
        schedule="steps",
        beta2=0.999,
        undecayed=r"norm|input_proj\.\d\.1|_mask_pooling_proj\.0|query_|(level_embed|void_embedding)\.w",
    ),
)


class FcClip(pyramid.Pyramid):
    """Predicts masks from a frozen CLIP. The decoder and mask-pooled CLIP both classify them."""

    config: FcClipConfig
    text_prefix, encoder_prefix = CLIP, f"{CLIP}.visual.trunk"
    base_rules = MaskPostprocessor(min_score=0)
    takes_seen_classes = True

    def create_modules(self, config: FcClipConfig, dtype: str) -> None:
        self.encoder = ConvNeXt(config.width, config.depths, dtype)
        self.projector = Projector(config.text.dim, dtype)
        self.pixel_decoder = PixelDecoder(config.pixel_decoder, dtype)
        self.predictor = Predictor(config.predictor, dtype)

    def init_networks(self, key: Array, pixels: Array) -> tuple[Params, Params]:
        keys = jax.random.split(key, 3)
        image, decoder = super().init_networks(keys[0], pixels)
        pooled = jnp.zeros((1, 8 * self.config.width))
        _, image[PROJECTOR] = init_module(self.projector, keys[1], pooled)
        image[CLIP_SCALE] = jnp.float32(family.INITIAL_SCALE)
        return image, decoder | {VOID: jax.random.normal(keys[2], (1, self.config.text.dim))}

    def decode(self, weights: Weights, features: pyramid.Features) -> Proposals:
        proposals, last = super().decode(weights, features), features.maps[-1]
        logits = proposals.mask_logits.astype(get_activation_dtype(self.options.dtype))
        masks = resize(logits.transpose(1, 2, 0), last.shape[:2]).transpose(2, 0, 1) > 0
        pooled = pool_by_mask(masks, last, self.options.dtype)
        projected = apply_module(self.projector, weights.frozen[PROJECTOR], pooled)
        views = [proposals.embeddings[:, 0], normalize(projected)]
        return proposals._replace(embeddings=jnp.stack(views, axis=1))

    @functools.cached_property
    def _seen_keys(self) -> set[str]:
        source = self.options.seen_classes or "fcclip:coco_panoptic"
        seen = fcclip_vocabularies.read_classes(source, allow_one_line=True)
        return {self._get_key(name) for group in seen.classes for name in group}

    def _get_key(self, name: str) -> str:
        return name if self.options.exact else normalize_name(self.format_name(name))

    def create_text_embeddings(
        self, vocabulary: Vocabulary, embed: Embed, *, exhaustive: bool
    ) -> TextEmbeddings:
        seen = [not self._seen_keys.isdisjoint(map(self._get_key, x)) for x in vocabulary.classes]
        text = super().create_text_embeddings(vocabulary, embed, exhaustive=exhaustive)
        return text._replace(extra=text.extra._replace(seen=np.array(seen)))

    def get_logit_scales(self, weights: Weights) -> Float[Array, " views"]:
        decoder_scale = weights.decoder[pyramid.PREDICTOR]["logit_scale"]
        log_scales = jnp.stack([decoder_scale, weights.frozen[CLIP_SCALE]])
        return jnp.minimum(jnp.exp(log_scales), _MAX_LOGIT_SCALE)

    def get_void_embedding(self, weights: Weights, text: TextEmbeddings) -> Float[Array, " dim"]:
        return weights.decoder[VOID][0]

    def classify(self, weights: Weights, embeddings: Array, text: TextEmbeddings) -> Array:
        """Returns the geometric ensemble of both views, weighting CLIP more for unseen classes."""
        logits, clip = (self.compute_logits(weights, embeddings[:, i], text, i) for i in range(2))
        seen = jnp.maximum(
            text.extra.seen, 0.0 if text.finetuned_weights is None else text.finetuned_weights
        )
        seen = jnp.append(seen, jnp.ones(len(text.extra.negatives)))
        clip_weight = seen * _CLIP_WEIGHT_SEEN + (1 - seen) * _CLIP_WEIGHT_UNSEEN
        ensemble = (1 - clip_weight) * jax.nn.log_softmax(logits[:, :-1])
        ensemble += clip_weight * jax.nn.log_softmax(clip[:, :-1])
        objectness = jax.nn.softmax(logits)[:, :-1].sum(axis=1, keepdims=True)
        return classifier.merge_negatives(jax.nn.softmax(ensemble) * objectness, text)
