"""The `siglip` implementation of `Family`."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from ovs_jax.core.device import get_activation_dtype
from ovs_jax.core.downloads import Repository
from ovs_jax.core.errors import UserError
from ovs_jax.core.files import hash_values
from ovs_jax.core.types import Array, Float, Int, Params, ndarray
from ovs_jax.data.sample import Sample
from ovs_jax.data.text_embeddings import NegativeClasses, TextEmbeddings
from ovs_jax.models import interface
from ovs_jax.models.interface import Encoded, Options, PaddedImage, Proposals, TrainConfig, Weights
from ovs_jax.models.layers import apply_module
from ovs_jax.models.siglip import classifier, encoders, pretrained
from ovs_jax.models.siglip.classifier import Logits
from ovs_jax.models.siglip.decoder import CELL, STRIDE, Decoder, DecoderConfig, Features
from ovs_jax.models.siglip.loss import Targets, compute_loss_terms, make_targets
from ovs_jax.ops import TASKS
from ovs_jax.ops.linear import normalize
from ovs_jax.ops.resize import find_nearest_shape, resize
from ovs_jax.postprocessing.voting import VotingPostprocessor

_WEIGHTS_FILE = "model.safetensors"
_TEMPLATES = ("a photo of a {}", "a cropped photo of a {}")
_DINO_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_DINO_STD = np.array([0.229, 0.224, 0.225], np.float32)

_SHAPES = ((448, 448), (384, 512), (320, 576), (256, 768))
"""The default canvases, of similar area. With their transposes there are seven."""

_SIDE_STEP = 4 * CELL
"""SigLIP's grid is 3/4 of DINOv2's. Its region accuracy peaks near 430 patches."""


@dataclasses.dataclass(frozen=True)
class SiglipConfig:
    """The hyperparameters of a `Siglip` model.

    Attributes:
        siglip: The repository of SigLIP's weights and tokenizer.
        dino: The repository of DINOv2's weights.
        dino_blocks: The indices of the DINOv2 blocks whose outputs the decoder reads.
        short_edge: The short edge of the 4:3 canvas. The other canvases have a similar area.
        reach: `Family.distance_scale`. At 0.2, the support of one CamVid sequence includes the
            other sequences, but not COCO's street images.
        dropout: The channel dropout rate of DINOv2's features.
        anchor: The loss weight, per squared logit, of the correction to SigLIP's embeddings. It
            preserves accuracy on unseen classes.
    """

    siglip: Repository = pretrained.SIGLIP
    dino: Repository = pretrained.DINO
    vision: encoders.VisionConfig = pretrained.SIGLIP_VISION
    text: encoders.TextConfig = pretrained.SIGLIP_TEXT
    dino_vision: encoders.VisionConfig = pretrained.DINO_VISION
    dino_blocks: tuple[int, ...] = (3, 8, 11)
    decoder: DecoderConfig = dataclasses.field(default_factory=DecoderConfig)
    short_edge: int = 384
    reach: float = 0.2
    dropout: float = 0.1
    anchor: float = 4e-4


class Siglip(interface.Family):
    """A decoder predicts masks from DINOv2's features and classifies them with SigLIP's."""

    config: SiglipConfig
    tasks = TASKS
    aspects = _SHAPES
    resampling = MappingProxyType({"resample": Image.Resampling.BICUBIC, "reducing_gap": 2})
    query_parameters = r"^masks\.(seed|trunk\.places)\."

    def __init__(self, config: SiglipConfig, options: Options) -> None:
        if options.seen_classes is not None:
            raise UserError("seen_classes does not apply to siglip. Omit it.")
        for name in ("short_edge", "long_edge"):
            edge = getattr(options, name)
            if edge is not None and edge not in range(128, 1537):
                raise UserError(f"{name} is {edge!r}; siglip supports 128 to 1536.")
        self.config, self.options = config, options
        self.rules = VotingPostprocessor(dtype=options.dtype)
        # Embedding distances depend on the image size, so at other sizes the scale is estimated.
        self.distance_scale = None if options.short_edge or options.long_edge else config.reach
        self._siglip = encoders.VisionEncoder(config.vision, options.dtype)
        self._head = encoders.PoolingHead(config.vision.transformer, options.dtype)
        self._dino = encoders.VisionEncoder(config.dino_vision, options.dtype, config.dino_blocks)
        self._text = encoders.SiglipTextEncoder(config.text, options.dtype)
        self._decoder = Decoder(config.decoder, options.dtype)

    @property
    def encoder_id(self) -> str:
        sources = [(x.name, x.revision) for x in (self.config.siglip, self.config.dino)]
        return hash_values(sources, self.config.dino_blocks, _TEMPLATES)

    def load_frozen(self, constants: Params) -> Params:
        siglip, dino = (x.file(_WEIGHTS_FILE) for x in (self.config.siglip, self.config.dino))
        return pretrained.load_vision(siglip, dino, self.options.dtype) | constants

    def load_text_tower(self) -> Params:
        return pretrained.load_text(self.config.siglip.file(_WEIGHTS_FILE), self.options.dtype)

    def constants(self, source: TextEmbeddings) -> Params:
        return {"rivals": source.embeddings}

    def initial_decoder(self, key: jax.Array, constants: Params) -> Params:
        config = self.config
        channels = len(config.dino_blocks) * config.dino_vision.transformer.width
        features = Features(
            jnp.zeros((_SIDE_STEP, _SIDE_STEP, 3), jnp.uint8),
            jnp.zeros((4, 4, channels)),
            jnp.zeros((3, 3, config.vision.transformer.width)),
        )
        return {
            "masks": self._decoder.init(key, features)["params"],
            "classes": classifier.init_params(constants["rivals"]),
        }

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """Returns the canvas with the nearest aspect ratio. Images are stretched, never padded."""
        shape = find_nearest_shape(_SHAPES, height, width)
        scale = (self.options.short_edge or self.config.short_edge) / SiglipConfig.short_edge
        long_edge = (self.options.long_edge or 2**16) // _SIDE_STEP * _SIDE_STEP
        scale = min(scale, long_edge / max(shape))
        rows, cols = (max(1, round(side * scale / _SIDE_STEP)) * _SIDE_STEP for side in shape)
        return rows, cols

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import tokenizers

        return tokenizers.Tokenizer.from_file(str(self.config.siglip.file("tokenizer.json")))

    def tokenize(self, names: Sequence[str]) -> list[Int[ndarray, "templates tokens"]]:
        length = self.config.text.length
        tokens = np.full((len(names), len(_TEMPLATES), length), self._tokenizer.token_to_id("</s>"))
        for name, rows in zip(names, tokens, strict=True):
            # The tokenizer deletes punctuation, which would join the words of "traffic_light".
            words = re.sub("[_/-]", " ", name)
            if not any(map(str.isalnum, words)):
                raise UserError(f"Class name {name!r} has no letters or digits.")
            for template, row in zip(_TEMPLATES, rows, strict=True):
                ids = self._tokenizer.encode(template.format(words)).ids
                if len(ids) > length:
                    raise UserError(f"Class name {name[:60]!r}... is too long. Use under 40 words.")
                row[: len(ids)] = ids
        return list(tokens)

    def pad_text(self, text: TextEmbeddings, capacity: int) -> TextEmbeddings:
        return text.pad(capacity)

    def encode_text(self, params: Params, tokens: Int[Array, "templates tokens"]) -> Array:
        prompts = jax.vmap(lambda row: apply_module(self._text, params, row))(tokens)
        return normalize(normalize(prompts).mean(axis=0))

    def encode_image(self, frozen: Params, canvas: PaddedImage) -> Encoded:
        config, dtype = self.config, self.options.dtype
        image, grid = canvas.pixels / 255, np.array(canvas.shape[:2]) // CELL

        def resize_to(pixels: Array, size: ndarray) -> Array:
            return resize(pixels.astype(get_activation_dtype(dtype)), tuple(size), "cubic")

        siglip_input = resize_to(2 * image - 1, grid * 3 // 4 * config.vision.patch)
        tokens = apply_module(self._siglip, frozen["siglip"], siglip_input)[-1]
        embedding, values = apply_module(self._head, frozen["head"], tokens)
        patches = apply_module(self._head, frozen["head"], values, method="embed")

        dino_input = resize_to((image - _DINO_MEAN) / _DINO_STD, grid * config.dino_vision.patch)
        cells = jnp.concat(apply_module(self._dino, frozen["dino"], dino_input), axis=-1)
        features = Features(canvas.pixels, cells.astype(dtype), patches.astype(dtype))
        return Encoded(features, normalize(embedding))

    def _compute_logits(self, weights: Weights, embeddings: Array, text: TextEmbeddings) -> Logits:
        params, negatives = weights.decoder["classes"], weights.frozen["rivals"]
        return classifier.compute_class_logits(params, negatives, embeddings[:, 0], text)

    def decode(self, weights: Weights, features: Features) -> Proposals:
        return apply_module(self._decoder, weights.decoder["masks"], features)[0]

    def classify(self, weights: Weights, embeddings: Array, text: TextEmbeddings) -> Array:
        return jax.nn.softmax(self._compute_logits(weights, embeddings, text).joint)

    def rivals(self, weights: Weights, text: TextEmbeddings) -> NegativeClasses:
        return classifier.get_negative_classes(weights.decoder["classes"], weights.frozen["rivals"])

    def targets(self, sample: Sample, classes: int) -> Targets:
        grid = tuple(side // STRIDE for side in self.size_for(*sample.labels.shape))
        return make_targets(sample, classes, grid)

    def loss(
        self,
        weights: Weights,
        features: Features,
        targets: Targets,
        text: TextEmbeddings,
        step: interface.StepContext,
    ) -> dict[str, Float[Array, ""]]:
        mask = jax.random.bernoulli(step.key, 1 - self.config.dropout, features.cells.shape[-1:])
        features = features._replace(cells=features.cells * mask)
        params = weights.decoder["masks"]
        proposals, auxiliary = apply_module(self._decoder, params, features, training=True)
        logits = self._compute_logits(weights, proposals.embeddings, text)
        anchor = self.config.anchor * jnp.exp(2 * weights.decoder["classes"]["log_scale"])
        return compute_loss_terms(proposals, auxiliary, logits, targets, text, anchor)

    def recipe(self, images: int) -> TrainConfig:
        return TrainConfig(
            steps=min(200 + 6 * images, 1500),
            batch_size=4,
            learning_rate=2e-3,
            weight_decay=0.05,
            clip_norm=2.0,
            views=min(max(round(820 / images), 1), 8),
            zoom=1.4,
        )
