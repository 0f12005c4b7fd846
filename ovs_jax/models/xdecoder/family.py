"""X-Decoder's implementation of `Family`."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Float, Params
from ovs_jax.data.text_embeddings import Embed, TextEmbeddings
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.models.interface import TrainConfig, Weights
from ovs_jax.models.layers import TransformerConfig, quick_gelu
from ovs_jax.models.mask2former import family
from ovs_jax.models.mask2former.decoder import QueryConfig
from ovs_jax.models.mask2former.pyramid import PixelDecoderConfig, Pyramid, PyramidConfig
from ovs_jax.models.text import prompts
from ovs_jax.models.text.clip import TextConfig
from ovs_jax.models.text.clip_tokenizer import END
from ovs_jax.models.xdecoder.decoder import PixelDecoder, Predictor
from ovs_jax.models.xdecoder.focalnet import FocalConfig, FocalNet
from ovs_jax.postprocessing.mask2former import MaskPostprocessor

TEXT = "sem_seg_head.predictor.lang_encoder"
SCALE = f"{TEXT}.logit_scale"


@dataclasses.dataclass(frozen=True, kw_only=True)
class XDecoderConfig(PyramidConfig):
    encoder: FocalConfig


TINY = XDecoderConfig(
    encoder=FocalConfig(96, depths=(2, 2, 6, 2), kernels=(3, 5, 7), stem_padding=3),
    pixel_decoder=PixelDecoderConfig(width=512, hidden=2048),
    predictor=QueryConfig(queries=101, dim=512, kernel="smooth"),
    text=TextConfig(
        TransformerConfig(512, 12, 8, 2048, quick_gelu, epsilon=1e-12),
        dim=512,
        padding_id=END,
        prefix="lang_encoder.",
        blocks_name="resblocks",
        projection_name="lang_proj",
    ),
    templates=prompts.IMAGENET_TEMPLATES,
    edges=(800, 1333),
    benchmark_edges=(
        ("ade20k_150", (640, 2560)),
        ("ade20k_847", (640, 2560)),
        ("cityscapes", (1024, 2048)),
        ("bdd100k", (800, 4096)),
        ("bdd100k_panoptic", (800, 4096)),
    ),
    crop=1024,
    recipe=TrainConfig(
        steps=10_000,
        batch_size=2,
        learning_rate=1e-4,
        weight_decay=0.05,
        clip_norm=5,
        schedule="steps",
        beta2=0.999,
        undecayed=r"norm|query_|level_embed",
    ),
)
LARGE = dataclasses.replace(
    TINY,
    encoder=FocalConfig(192, (2, 2, 18, 2), kernels=(3, 5, 7, 9), stem_padding=2, post_norm=False),
    predictor=dataclasses.replace(TINY.predictor, queries=201),
)


class XDecoder(Pyramid):
    """Uses its own image and text encoders. The void embedding is that of "background"."""

    config: XDecoderConfig
    text_prefix, encoder_prefix = TEXT, "backbone"
    # Retrieval, captioning (which the authors spell "caping"), box detection and the task mask.
    unused_keys = (
        rf"{Pyramid.unused_keys}|backbone_proj|"
        r"sem_seg_head\.predictor\.(\w*(caping|caption)\w*|bbox_embed|self_attn_mask)(\..+)?"
    )
    pixel_statistics = np.array([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]], np.float32)
    base_rules = MaskPostprocessor(kernel="smooth")

    def create_modules(self, config: XDecoderConfig, dtype: str) -> None:
        self.encoder = FocalNet(config.encoder, dtype)
        self.pixel_decoder = PixelDecoder(config.pixel_decoder, dtype)
        self.predictor = Predictor(config.predictor, dtype)

    def init_networks(self, key: Array, pixels: Array) -> tuple[Params, Params]:
        image, decoder = super().init_networks(key, pixels)
        return image | {SCALE: jnp.float32(family.INITIAL_SCALE)}, decoder

    def format_name(self, name: str) -> str:
        return family.strip_suffixes(super().format_name(name))

    def create_text_embeddings(
        self, vocabulary: Vocabulary, embed: Embed, *, exhaustive: bool
    ) -> TextEmbeddings:
        text = super().create_text_embeddings(vocabulary, embed, exhaustive=exhaustive)
        return text._replace(extra=text.extra._replace(void=embed(["background"])[0]))

    def get_logit_scales(self, weights: Weights) -> Float[Array, " views"]:
        return jnp.exp(weights.frozen[SCALE])[None]

    def get_void_embedding(self, weights: Weights, text: TextEmbeddings) -> Float[Array, " dim"]:
        return text.extra.void
