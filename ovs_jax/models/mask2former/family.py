"""The part of the `Family` interface that FC-CLIP, SAN and X-Decoder implement identically."""

import abc
import copy
import dataclasses
import logging
import math
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from ovs_jax.core.errors import UserError, check_integer
from ovs_jax.core.files import hash_values
from ovs_jax.core.types import Array, Float, Int, Params, PyTree, ndarray
from ovs_jax.data.augment import augment_scale_jitter
from ovs_jax.data.sample import Sample
from ovs_jax.data.text_embeddings import Embed, NegativeClasses, TextEmbeddings
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.models import interface
from ovs_jax.models.interface import Options, PaddedImage, Proposals, TrainConfig, Weights
from ovs_jax.models.layers import apply_module, init_module
from ovs_jax.models.mask2former import classifier, criterion
from ovs_jax.models.mask2former.conversion import ConvertedEncoders
from ovs_jax.models.mask2former.decoder import DecoderLayerOutput
from ovs_jax.models.text import clip, clip_tokenizer, prompts
from ovs_jax.ops.linear import normalize
from ovs_jax.ops.resize import find_nearest_shape
from ovs_jax.postprocessing.mask2former import MaskPostprocessor

_log = logging.getLogger(__name__)

MULTIPLE = 32
"""The canvas height and width are multiples of this."""

_ASPECTS = ((1, 1), (3, 4), (2, 3), (9, 17))
"""The aspect ratios without `exact`. With their transposes, they give seven canvases."""

_MAX_EDGE = 4096
_PROMPT_LENGTHS = (16, 32, clip_tokenizer.LENGTH)

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
INITIAL_SCALE = math.log(1 / 0.07)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PublishedConfig:
    """The hyperparameters that all published models have.

    Attributes:
        templates: The prompt templates.
        edges: The short edge for evaluation, and the maximum long edge.
        benchmark_edges: The `edges` of the benchmarks that the authors evaluated at other sizes.
        crop: The side of the square training crops, at the default short edge.
        recipe: The authors' optimizer, with the step count and batch size of a short fine-tuning.
        negative_classes: The names that compete with a non-exhaustive vocabulary.
    """

    text: clip.TextConfig
    templates: tuple[str, ...]
    edges: tuple[int, int]
    benchmark_edges: tuple[tuple[str, tuple[int, int]], ...] = ()
    crop: int
    recipe: TrainConfig
    loss: criterion.SetCriterion = dataclasses.field(default_factory=criterion.SetCriterion)
    negative_classes: tuple[str, ...] = prompts.COCO_CLASSES

    def fit_to(self, tensors: Mapping[str, ndarray]) -> Self:
        """Returns the config with the sizes that a checkpoint's `tensors` determine."""
        return self


class ModelParams(NamedTuple):
    """A model's parameters, in the groups that are loaded separately."""

    image: Params
    text: Params
    decoder: Params


def strip_suffixes(name: str) -> str:
    """Removes the suffixes of COCO's panoptic class names."""
    return re.sub("-(other|merged|stuff)", "", name)


class Published(interface.Family):
    """A CLIP-style text encoder, queries with a void class, and Mask2Former's loss.

    Attributes:
        text_prefix: The text encoder's state dict prefix.
        unused_keys: A regex for the state dict keys that segmentation does not use.
        base_rules: The published postprocessor, before `options` are applied.
        takes_seen_classes: Whether the `seen_classes` option applies.
        by_class: Whether each target is a whole class, even if instances are annotated.
        pixel_statistics: The RGB mean and standard deviation of the encoder's input.
    """

    text_prefix: ClassVar[str]
    unused_keys: ClassVar[str] = r"criterion\.empty_weight|(.*\.)?attn_mask"
    base_rules: ClassVar[MaskPostprocessor]
    takes_seen_classes: ClassVar[bool] = False
    by_class: ClassVar[bool] = False
    pixel_statistics = 255 * np.array([_CLIP_MEAN, _CLIP_STD], np.float32)
    resampling = MappingProxyType({"resample": Image.Resampling.BILINEAR})
    multiple = MULTIPLE
    distance_scale = None
    query_parameters = "query_(feat|embed|pos_embed)"

    def __init__(
        self, config: Any, options: Options, encoders: ConvertedEncoders | None = None
    ) -> None:
        if options.seen_classes is not None and not self.takes_seen_classes:
            raise UserError("seen_classes applies only to FC-CLIP. Omit it.")
        for name in ("short_edge", "long_edge"):
            if (edge := getattr(options, name)) is not None:
                check_integer(name, edge, MULTIPLE, _MAX_EDGE)
        self.config, self.options, self._encoders = config, options, encoders
        self.aspects = () if options.exact else _ASPECTS
        self.rules = dataclasses.replace(self.base_rules, exact=options.exact, dtype=options.dtype)
        self._text_encoder = clip.ClipTextEncoder(config.text, options.dtype)
        self.create_modules(config, options.dtype)

    @abc.abstractmethod
    def create_modules(self, config: Any, dtype: str) -> None:
        """Stores the Flax modules of the image encoder and the decoder as attributes."""

    @abc.abstractmethod
    def init_networks(self, key: Array, pixels: Array) -> tuple[Params, Params]:
        """Returns randomly initialized image encoder and decoder parameters."""

    @abc.abstractmethod
    def decode_layers(self, weights: Weights, features: PyTree) -> list[DecoderLayerOutput]:
        """Returns the outputs that the loss supervises. The last is the prediction."""

    @abc.abstractmethod
    def get_frame(self, features: PyTree) -> Int[Array, "2 2"]:
        """Returns `Proposals.frame`."""

    @abc.abstractmethod
    def get_logit_scales(self, weights: Weights) -> Float[Array, " views"]:
        """Returns the factor from cosine similarity to logit, for each view."""

    @abc.abstractmethod
    def get_void_embedding(self, weights: Weights, text: TextEmbeddings) -> Float[Array, " dim"]:
        """Returns the embedding of the "no object" class."""

    @property
    @abc.abstractmethod
    def query_count(self) -> int:
        """The number of proposals."""

    def init_model_params(self, key: Array) -> ModelParams:
        keys = jax.random.split(key)
        image, decoder = self.init_networks(keys[0], jnp.zeros((2 * MULTIPLE, 2 * MULTIPLE, 3)))
        _, text = init_module(self._text_encoder, keys[1], jnp.zeros(2, int))
        return ModelParams(image, {self.text_prefix: text}, decoder)

    def initial_decoder(self, key: jax.Array, constants: Params) -> Params:
        return self.init_model_params(key).decoder

    @property
    def encoders(self) -> ConvertedEncoders:
        if self._encoders is None:
            raise UserError("This family has no encoder weights. Create it with ovs_jax.load().")
        return self._encoders

    @property
    def encoder_id(self) -> str:
        return hash_values(self.encoders.digest, self.config.templates, self.options.exact)

    def constants(self, source: TextEmbeddings) -> Params:
        return self.encoders.constants

    def load_frozen(self, constants: Params) -> Params:
        return self.encoders.load("image", self.options.dtype)

    def load_text_tower(self) -> Params:
        return self.encoders.load("text", self.options.dtype)

    def adapt_to_benchmark(self, name: str) -> Self:
        edges = dict(self.config.benchmark_edges).get(name, self.config.edges)
        family = copy.copy(self)
        family.config = dataclasses.replace(self.config, edges=edges)
        return family

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        short_edge = self.options.short_edge or self.config.edges[0]
        long_edge = self.options.long_edge or max(self.config.edges[1], short_edge * 5 // 3)
        shape = find_nearest_shape(self.aspects, height, width) if self.aspects else (height, width)
        scale = min(short_edge / min(shape), long_edge / max(shape))
        rows, cols = (max(1, int(side * scale + 0.5)) for side in shape)
        return (rows, cols) if self.options.exact else (_round_up(rows), _round_up(cols))

    def standardize_pixels(self, canvas: PaddedImage) -> Float[Array, "height width 3"]:
        """Returns the encoder's input, in which padding is zero."""
        mean, std = self.pixel_statistics
        rows, cols = (jnp.arange(canvas.shape[i]) < canvas.valid_size[i] for i in range(2))
        return (canvas.pixels - mean) / std * (rows[:, None] & cols)[..., None]

    def decode(self, weights: Weights, features: PyTree) -> Proposals:
        logits, embeddings, queries = self.decode_layers(weights, features)[-1]
        frame = self.get_frame(features)
        return Proposals(logits, normalize(embeddings)[:, None], normalize(queries), frame=frame)

    def format_name(self, name: str) -> str:
        """Returns `name` as it is inserted into the prompt templates."""
        return name if self.options.exact else strip_suffixes(name).replace("_", " ")

    def tokenize_prompts(self, name: str) -> Int[ndarray, "templates 77"]:
        prompts = [template.format(self.format_name(name)) for template in self.config.templates]
        return clip_tokenizer.tokenize(prompts, self.config.text.padding_id)

    def tokenize(self, names: Sequence[str]) -> list[Int[ndarray, "templates tokens"]]:
        tokens = []
        for name in names:
            ids = self.tokenize_prompts(name)
            length = ids.argmax(axis=1).max() + 1
            if length == clip_tokenizer.LENGTH:
                message = f"Class name {name[:60]!r}... is too long"
                if not self.options.exact:
                    raise UserError(f"{message}. Use under 40 words.")
                _log.warning("%s and is truncated, as in the official code.", message)
            tokens.append(ids[:, : next(n for n in _PROMPT_LENGTHS if n >= length)])
        return tokens

    def encode_prompts(self, params: Params, tokens: Int[Array, "prompts tokens"]) -> Array:
        encoder, params = self._text_encoder, params[self.text_prefix]
        return jax.vmap(lambda row: apply_module(encoder, params, row))(tokens)

    def encode_text(self, params: Params, tokens: Int[Array, "templates tokens"]) -> Array:
        return normalize(normalize(self.encode_prompts(params, tokens)).mean(axis=0))

    def create_text_embeddings(
        self, vocabulary: Vocabulary, embed: Embed, *, exhaustive: bool
    ) -> TextEmbeddings:
        if self.options.exact and exhaustive:  # Benchmarks treat "background" as a plain class.
            text = TextEmbeddings.create(vocabulary.classes, embed, exhaustive=True)
            text = text._replace(is_background=np.zeros_like(text.is_background))
        else:
            text = super().create_text_embeddings(vocabulary, embed, exhaustive=exhaustive)
        requested = np.asarray(text.embeddings)[~text.is_background]
        if exhaustive and not text.is_background.any():
            return text._replace(extra=classifier.TextExtra(requested[:0], np.zeros(0, bool)))
        # The last negative is always active, so that background can be predicted and learned.
        negatives = embed([*self.config.negative_classes, "something else"])
        is_active = classifier.select_competing_negatives(requested, negatives[:-1])
        return text._replace(extra=classifier.TextExtra(negatives, np.append(is_active, True)))

    def pad_text(self, text: TextEmbeddings, capacity: int) -> TextEmbeddings:
        if (seen := text.extra.seen) is not None:
            seen = np.pad(seen, (0, capacity - len(seen)))
        return text.pad(capacity)._replace(extra=text.extra._replace(seen=seen))

    def compute_logits(
        self, weights: Weights, embeddings: Array, text: TextEmbeddings, view: int = 0
    ) -> Float[Array, "proposals classes+negatives+1"]:
        scale, void = self.get_logit_scales(weights)[view], self.get_void_embedding(weights, text)
        return classifier.compute_class_logits(embeddings, scale, void, text)

    def classify(self, weights: Weights, embeddings: Array, text: TextEmbeddings) -> Array:
        probabilities = jax.nn.softmax(self.compute_logits(weights, embeddings[:, 0], text))
        return classifier.merge_negatives(probabilities[:, :-1], text)

    def rivals(self, weights: Weights, text: TextEmbeddings) -> NegativeClasses:
        void = normalize(self.get_void_embedding(weights, text))
        embeddings = jnp.concat([text.extra.negatives, void[None]])
        return NegativeClasses(embeddings, self.get_logit_scales(weights))

    @property
    def crop_size(self) -> int:
        """The side of a training crop, which is proportional to `short_edge`."""
        short_edge = self.options.short_edge or self.config.edges[0]
        return _round_up(self.config.crop * short_edge // self.config.edges[0])

    def augment_sample(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Applies large-scale jitter."""
        scale = rng.uniform(0.1, 2) * self.crop_size / max(sample.labels.shape)
        return augment_scale_jitter(sample, rng, scale=scale, side=self.crop_size)

    def targets(self, sample: Sample, classes: int) -> criterion.Targets:
        max_count, exact = criterion.get_max_target_count(self.query_count), self.options.exact
        return criterion.make_targets(sample, max_count, by_class=self.by_class, exact=exact)

    def count_targets(self, targets: criterion.Targets) -> Float[Array, ""]:
        return jnp.sum(targets.classes >= 0, dtype=jnp.float32)

    def compute_loss_per_layer(
        self,
        weights: Weights,
        features: PyTree,
        targets: criterion.Targets,
        text: TextEmbeddings,
        mean_count: Array,
        draw: criterion.PointSampler,
    ) -> Float[Array, "layers 3"]:
        """Returns the class, cross-entropy and Dice terms of each decoder layer."""
        outputs, class_count = self.decode_layers(weights, features), len(text.synonyms)
        embeddings = jnp.stack([x.embeddings for x in outputs])
        logits = jax.vmap(lambda x: self.compute_logits(weights, x, text))(embeddings)
        log_probs = jax.vmap(lambda x: classifier.compute_log_probabilities(x, class_count))(logits)
        is_background = jnp.append(classifier.flag_background_logits(text), False)[targets.classes]
        targets = targets._replace(classes=jnp.where(is_background, class_count, targets.classes))
        masks = jnp.stack([x.mask_logits for x in outputs])
        return self.config.loss(log_probs, masks, targets, mean_count, draw)

    def loss(
        self,
        weights: Weights,
        features: PyTree,
        targets: criterion.Targets,
        text: TextEmbeddings,
        step: interface.StepContext,
    ) -> dict[str, Float[Array, ""]]:
        draw = criterion.sample_random_points(step.key)
        terms = self.compute_loss_per_layer(weights, features, targets, text, step.mean_count, draw)
        return dict(zip(("naming", "masks", "dice"), terms.sum(axis=0), strict=True))

    def recipe(self, images: int) -> TrainConfig:
        steps = min(200 + 10 * images, self.config.recipe.steps)
        return dataclasses.replace(self.config.recipe, steps=steps)


def _round_up(side: int) -> int:
    return -(-side // MULTIPLE) * MULTIPLE
