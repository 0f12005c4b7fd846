"""The interface of a model family. Higher layers depend on nothing else in a family.

An image passes through `prepare`, `encode_image`, `decode`, `classify` and `rules`.
The array functions are pure and take one sample; callers batch them with `vmap`.
"""

import abc
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from PIL import Image

from ovs_jax.core.types import Array, Float, Int, Params, PyTree, UInt8, ndarray
from ovs_jax.data.sample import Sample
from ovs_jax.data.text_embeddings import Embed, NegativeClasses, TextEmbeddings
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.ops.resize import resize_image
from ovs_jax.ops.segments import Size
from ovs_jax.postprocessing.interface import Postprocessor


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `ovs_jax.load` that a family reads."""

    dtype: str = "float32"
    exact: bool = False
    short_edge: int | None = None
    long_edge: int | None = None
    seen_classes: str | os.PathLike[str] | None = None


class Weights(NamedTuple):
    """A base model's parameters. All domains share `frozen`; each stores a `decoder` delta."""

    frozen: Params
    decoder: Params


class PaddedImage(NamedTuple):
    """A resized image of (height, width) `valid_size`, padded at the bottom and right."""

    pixels: UInt8[Array, "height width 3"]
    valid_size: Int[Array, " 2"]

    @classmethod
    def from_image(cls, image: UInt8[Array, "_ _ 3"], multiple: int = 1) -> "PaddedImage":
        """Pads the height and width of `image` with zeros to a multiple of `multiple`."""
        padding = [(0, -side % multiple) for side in image.shape[:2]]
        valid_size = np.array(image.shape[:2], np.int32)
        if any(after for _, after in padding):
            image = image.__array_namespace__().pad(image, [*padding, (0, 0)])
        return cls(image, valid_size)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape


class Encoded(NamedTuple):
    """The frozen encoder's output: `features` for `decode`, and an `embedding` for routing."""

    features: PyTree
    embedding: Float[Array, " channels"]


class Proposals(NamedTuple):
    """Masks and their embeddings, which are independent of the vocabulary.

    Attributes:
        mask_logits: Positive inside each mask. The grid covers the canvas, padding included.
        embeddings: Unit vectors in the text embedding space, before any domain's projection.
        auxiliary_features: A unit vector per mask that is an additional input of projections.
        assignment_weights: Each proposal's pixel weights in the semantic result, if not its mask.
        predicted_iou: Each mask's predicted IoU with its segment, if the family estimates it.
        frame: The canvas size and its `valid_size`, if the canvas may have padding.
    """

    mask_logits: Float[Array, "proposals rows cols"]
    embeddings: Float[Array, "proposals views dim"]
    auxiliary_features: Float[Array, "proposals channels"]
    assignment_weights: Float[Array, "proposals rows cols"] | None = None
    predicted_iou: Float[Array, " proposals"] | None = None
    frame: Int[Array, "2 2"] | None = None

    def get_assignment_weights(self) -> Float[Array, "proposals rows cols"]:
        weights = self.assignment_weights
        return jax.nn.sigmoid(self.mask_logits) if weights is None else weights


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The hyperparameters for training a family's decoder.

    Attributes:
        steps: The number of optimizer steps.
        batch_size: Samples per step.
        learning_rate: AdamW's peak learning rate.
        weight_decay: AdamW's weight decay, towards the initial parameters.
        clip_norm: The maximum global gradient norm.
        views: Augmented views per image whose features are cached, the original included.
            With 0, nothing is cached and each step calls `Family.augment_sample`.
        zoom: The maximum magnification of a cached view.
        schedule: "cosine" is warmup and cosine decay. "steps" divides the rate by 10 at 88.9 % and
            96.3 % of `steps`. "polynomial" decays to 0 with power 0.9.
        beta2: AdamW's second-moment decay rate.
        undecayed: A regex for the parameter paths without weight decay; by default all vectors.
        trained: A regex for the trainable parameter paths; by default all.
    """

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    clip_norm: float
    views: int = 0
    zoom: float = 1.0
    schedule: Literal["cosine", "steps", "polynomial"] = "cosine"
    beta2: float = 0.99
    undecayed: str | None = None
    trained: str = ""


class StepContext(NamedTuple):
    """A PRNG key for one sample's loss, and the batch mean of `Family.count_targets`."""

    key: Array
    mean_count: Float[Array, ""]


class Family(abc.ABC):
    """An architecture with its preprocessing, prompts and loss. It holds no weights.

    Attributes:
        config: The architecture's hyperparameters.
        tasks: The supported segmentation tasks.
        aspects: The canvas shapes, which are also used transposed. An image gets the nearest
            aspect ratio, or keeps its own if this is empty.
        resampling: Keyword arguments of Pillow's `resize`.
        multiple: The canvas height and width are padded to a multiple of this.
        rules: The postprocessor.
        distance_scale: The cosine distance of `Encoded.embedding` below which two images belong to
            one domain. It is the default router's unit. If None, it is estimated from the data.
        query_parameters: A regex for the paths of the decoder parameters that are, or generate,
            the queries and their position embeddings. Prompt tuning trains only these.
    """

    config: Any
    options: Options
    tasks: tuple[str, ...]
    aspects: tuple[tuple[int, int], ...]
    resampling: Mapping[str, Any]
    multiple: int = 1
    rules: Postprocessor
    distance_scale: float | None
    query_parameters: str

    @property
    @abc.abstractmethod
    def encoder_id(self) -> str:
        """The cache key of the frozen encoders and prompts. It is independent of the dtype."""

    @abc.abstractmethod
    def load_frozen(self, constants: Params) -> Params:
        """Loads `Weights.frozen`, given a checkpoint's `constants`."""

    @abc.abstractmethod
    def load_text_tower(self) -> Params:
        """Loads the parameters of `encode_text`. It is not called if all names are cached."""

    @abc.abstractmethod
    def constants(self, source: TextEmbeddings) -> Params:
        """Returns the arrays that a checkpoint stores about its training vocabulary `source`."""

    @abc.abstractmethod
    def initial_decoder(self, key: jax.Array, constants: Params) -> Params:
        """Returns randomly initialized decoder parameters."""

    @abc.abstractmethod
    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """Returns the (height, width) that an image of this size is resized to."""

    def prepare(
        self, image: UInt8[ndarray, "height width 3"] | Image.Image, size: Size | None = None
    ) -> PaddedImage:
        """Resizes and pads an RGB image to the canvas for its size.

        `size` is the original (height, width) of an image that was decoded at a reduced scale.
        """
        shape = (image.height, image.width) if isinstance(image, Image.Image) else image.shape[:2]
        if (target := self.size_for(*(size or shape))) != shape:
            image = image if isinstance(image, Image.Image) else Image.fromarray(image)
            image = image.resize(target[::-1], **self.resampling)
        return PaddedImage.from_image(np.asarray(image), self.multiple)

    def prepare_on_device(self, image: UInt8[Array, "height width 3"], size: Size) -> PaddedImage:
        """A traceable `prepare`. `size` is the result of `size_for`."""
        resized = resize_image(image, size, self.resampling["resample"])
        return PaddedImage.from_image(resized, self.multiple)

    def adapt_to_benchmark(self, name: str) -> "Family":
        """Returns the family with its authors' input size for benchmark `name`, if any."""
        return self

    def create_text_embeddings(
        self, vocabulary: Vocabulary, embed: Embed, *, exhaustive: bool
    ) -> TextEmbeddings:
        """Embeds `vocabulary` for `classify` and `loss`."""
        return TextEmbeddings.create(vocabulary.get_unique_synonyms(), embed, exhaustive=exhaustive)

    def pad_text(self, text: TextEmbeddings, capacity: int) -> TextEmbeddings:
        """Returns `text.pad(capacity)`, if `classify` gives padding a probability of 0.

        By default nothing is padded, and each class count recompiles `classify`.
        """
        return text

    @abc.abstractmethod
    def tokenize(self, names: Sequence[str]) -> list[Int[ndarray, "templates tokens"]]:
        """Returns the token ids of each name in each prompt template."""

    @abc.abstractmethod
    def encode_text(self, params: Params, tokens: Int[Array, "templates tokens"]) -> Array:
        """Returns the unit embedding of one name."""

    @abc.abstractmethod
    def encode_image(self, frozen: Params, canvas: PaddedImage) -> Encoded:
        """Runs the frozen image encoder, which all domains share."""

    @abc.abstractmethod
    def decode(self, weights: Weights, features: PyTree) -> Proposals:
        """Predicts mask proposals. It may also use frozen blocks."""

    @abc.abstractmethod
    def classify(
        self, weights: Weights, embeddings: Float[Array, "_ views dim"], text: TextEmbeddings
    ) -> Float[Array, "proposals classes+1"]:
        """Returns each proposal's probability of each class and, last, of background.

        A row sums to 1 minus the probability that the proposal is no object.
        """

    @abc.abstractmethod
    def rivals(self, weights: Weights, text: TextEmbeddings) -> NegativeClasses:
        """Returns the negative classes and logit scales of `classify`, for closed-form solvers."""

    def augment_sample(self, sample: Sample, rng: np.random.Generator) -> Sample:
        """Returns a random view of `sample` whose image is a canvas. All views have one shape."""
        raise NotImplementedError("A recipe with views=0 requires augment_sample().")

    @abc.abstractmethod
    def targets(self, sample: Sample, classes: int) -> PyTree:
        """Converts labels to the targets of `loss`, whose shapes depend only on the canvas."""

    def count_targets(self, targets: PyTree) -> Float[Array, ""]:
        """Returns a sample's target count, for a loss that is normalized over the batch."""
        return np.ones((), np.float32)

    @abc.abstractmethod
    def loss(
        self,
        weights: Weights,
        features: PyTree,
        targets: PyTree,
        text: TextEmbeddings,
        step: StepContext,
    ) -> dict[str, Float[Array, ""]]:
        """Returns the additive terms of one sample's loss. The trainer averages over samples."""

    @abc.abstractmethod
    def recipe(self, images: int) -> TrainConfig:
        """Returns the fine-tuning hyperparameters for a dataset of `images` images."""
