"""The compiled programs from a batch of padded images to post-processing candidates."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.sharding import Mesh

from ovs_jax.adaptation.merging import merge_weights
from ovs_jax.adaptation.solvers.projection import apply_projections
from ovs_jax.core import device
from ovs_jax.core.distributed import sharding
from ovs_jax.core.errors import check_integer
from ovs_jax.core.programs import ProgramCache, compile_per_device, register_outputs
from ovs_jax.core.types import Array, Bool, Float, Params, PyTree
from ovs_jax.data.text_embeddings import compute_mean_embedding
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.inference.mixture import DecoderMixture, DomainWeights, EncodedVocabulary, hash_classes
from ovs_jax.models.interface import Encoded, Family, PaddedImage, Proposals, Weights
from ovs_jax.models.text.encoder import TextEncoder
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.resize import include_transposed_shapes
from ovs_jax.postprocessing.interface import Candidates, ClassFlags, Prediction, Task
from ovs_jax.postprocessing.rendering import select_step

_MAX_BATCH_PER_DEVICE = 32
_MAX_BATCH_PIXELS = 2**24  # Saturates one accelerator; larger batches are no faster.
_ACTIVATIONS_PER_PIXEL = 1000  # An upper estimate, summed over all batches in flight.
_MEMORY_FRACTION = 0.5
_VOCABULARY_CACHE_SIZE = 8

_dispatch_lock = threading.Lock()
"""Programs that gather sharded weights deadlock unless all devices start them in the same order."""

EncodeFn = Callable[[Sequence[PaddedImage], int], list[Encoded]]
"""`InferenceEngine.encode`, or a cached equivalent."""

type InputBatch = tuple[PaddedImage | Encoded, Bool[Array, " batch"]]
"""Stacked images or encodings, and a mask that is false for the padding entries."""

type SharedInputs = tuple[Params, DecoderMixture, EncodedVocabulary]
"""The arguments that all images share. The first is the frozen weights."""

type ClassifierInputs = tuple[Array, Array, Array, DomainWeights | None]
type ClassifierOutputs = tuple[Float[Array, "batch proposals classes+1"], DomainWeights]


class ProposalBatch(NamedTuple):
    """A batch's proposals, each image's `Encoded.embedding`, and λ once routing has run."""

    proposals: Proposals
    image_embeddings: Float[Array, "batch channels"]
    domain_weights: DomainWeights | None

    def get_classifier_inputs(self) -> ClassifierInputs:
        proposals, image_embeddings, weights = self
        return proposals.embeddings, proposals.auxiliary_features, image_embeddings, weights

    def to_prediction(self, probabilities: PyTree) -> Prediction:
        mask_logits, _, _, *optional_fields = cast(PyTree, self.proposals)
        return Prediction(mask_logits, probabilities, *optional_fields)


register_outputs(ProposalBatch, Proposals)


class InferenceEngine:
    """A model family with its frozen weights, compiled once per canvas shape and batch size.

    The vocabulary enters only a second, small program, so new classes never recompile the first.
    Each `*_step` method is a pure function of one device's shard of a batch. The router runs once
    per image, in the first step that needs λ, and later steps take λ as an argument.
    """

    def __init__(
        self, family: Family, frozen: Params, mesh: Mesh, layout: sharding.Layout | None = None
    ) -> None:
        self.family, self.mesh, self.layout = family, mesh, layout or sharding.Layout()
        self.frozen = self.shard_params(frozen)
        self._text_encoder = TextEncoder(family)
        self._get_vocabulary = functools.lru_cache(_VOCABULARY_CACHE_SIZE)(self._embed_vocabulary)
        # The trace cache cannot detect code changes in a family defined outside this package.
        is_builtin = type(family).__module__.startswith("ovs_jax.")
        key = (type(family), family.config, family.options, family.rules) if is_builtin else None
        self._encode = compile_per_device(self.encode_step)
        self._decode = compile_per_device(self.decode_step, trace_key=key)
        self._propose = compile_per_device(self.propose_step, trace_key=key)
        self._classify = compile_per_device(self.classify_step)
        self._select = compile_per_device(self.select_step, trace_key=key)

    def _dispatch(self, program: ProgramCache, settings: tuple, *arguments: PyTree) -> PyTree:
        with _dispatch_lock:
            return program((self.mesh, *settings), *arguments)

    def shard_params(self, params: PyTree) -> PyTree:
        """Replicates `params` on the devices, or splits them if `layout.shard_weights` is set."""
        return sharding.shard_params(params, self.mesh, split=self.layout.shard_weights)

    def get_batch_size(self, requested: int | None = None, class_count: int = 0) -> int:
        """Returns the number of images per call, a multiple of the device count.

        A CPU always gets one image: batches are no faster there, and one size compiles once. By
        default an accelerator gets a power of 2 that saturates it and fits its memory.
        """
        if requested is not None:
            check_integer("batch_size", requested, 1, 1024 * self.mesh.size)
        if device.is_cpu():
            return self.mesh.size
        if requested is not None:
            return self.mesh.size * -(-requested // self.mesh.size)
        shapes = include_transposed_shapes(self.family.aspects or [(2, 3)])
        pixel_count = max(int(np.prod(self.family.size_for(*shape))) for shape in shapes)
        count = min(_MAX_BATCH_PIXELS // pixel_count, _MAX_BATCH_PER_DEVICE)
        if memory := device.get_memory_limit(self.mesh.local_devices[0]):
            elements = pixel_count * (_ACTIVATIONS_PER_PIXEL + get_class_capacity(class_count) // 2)
            itemsize = device.get_activation_dtype(self.family.options.dtype).itemsize
            count = min(count, int(_MEMORY_FRACTION * memory / (elements * itemsize)))
        return self.mesh.size * 2 ** (max(count, 1).bit_length() - 1)

    def encode_step(self, frozen: Params, batch: InputBatch) -> Encoded:
        return sharding.map_samples(lambda x: self.family.encode_image(frozen, x), *batch)

    def _decode_sample(
        self, frozen: Params, mixture: DecoderMixture, features: PyTree, weights: Array
    ) -> Proposals:
        decoder = merge_weights(mixture.decoder, mixture.deltas, weights)
        return self.family.decode(Weights(frozen, decoder), features)

    def decode_step(self, shared: tuple[Params, DecoderMixture], batch: PyTree) -> Proposals:
        """Decodes a batch `((features, λ), is_valid)`, whose routing has already run."""
        return sharding.map_samples(lambda x: self._decode_sample(*shared, *x), *batch)

    def propose_step(
        self, shared: tuple[Params, DecoderMixture, Array], batch: InputBatch
    ) -> ProposalBatch:
        """Encodes each image if necessary, routes it, and runs its merged decoder."""
        frozen, mixture, text_mean = shared

        def propose_sample(x: PaddedImage | Encoded) -> ProposalBatch:
            encoded = x if isinstance(x, Encoded) else self.family.encode_image(frozen, x)
            weights = mixture.router(encoded.embedding, text_mean)
            proposals = self._decode_sample(frozen, mixture, encoded.features, weights)
            return ProposalBatch(proposals, encoded.embedding, weights)

        return sharding.map_samples(propose_sample, *batch)

    def classify_step(self, shared: SharedInputs, batch: ClassifierInputs) -> ClassifierOutputs:
        """Returns the class probabilities and λ. It routes only if `batch` has no λ."""
        frozen, mixture, vocabulary = shared

        def classify_sample(inputs: ClassifierInputs) -> ClassifierOutputs:
            embeddings, features, image_embedding, weights = inputs
            if weights is None:
                weights = mixture.router(image_embedding, vocabulary.mean)
            # XLA removes the merges of the leaves that the classifier does not read.
            params = Weights(frozen, merge_weights(mixture.decoder, mixture.deltas, weights))
            text = vocabulary.select_text(mixture, weights)
            embeddings = apply_projections(embeddings, features, mixture.projections, weights)
            return self.family.classify(params, embeddings, text), weights

        return jax.vmap(classify_sample)(batch)

    def select_step(
        self, task: Task, shared: tuple[SharedInputs, ClassFlags], batch: ProposalBatch
    ) -> tuple[Candidates, DomainWeights]:
        """Classifies the proposals, and returns the candidates for `task` and λ."""
        probabilities, weights = self.classify_step(shared[0], batch.get_classifier_inputs())
        predictions = batch.to_prediction(optimization_barrier(probabilities))
        return select_step(self.family.rules, task, shared[1], predictions), weights

    def encode_vocabulary(
        self, vocabulary: Vocabulary, *, exhaustive: bool, capacity: int | None = None
    ) -> EncodedVocabulary:
        """Returns the encoded vocabulary on the devices, padded to `capacity` classes if given."""
        return self._get_vocabulary(vocabulary, exhaustive, capacity)

    def _embed_vocabulary(
        self, vocabulary: Vocabulary, exhaustive: bool, capacity: int | None
    ) -> EncodedVocabulary:
        text = self._text_encoder(vocabulary, exhaustive=exhaustive)
        padded = text if capacity is None else self.family.pad_text(text, capacity)
        keys = np.pad(hash_classes([vocabulary.names]), (0, len(padded.synonyms) - len(vocabulary)))
        encoded = EncodedVocabulary(padded, compute_mean_embedding(text), keys)
        return sharding.shard_params(encoded, self.mesh)

    def encode(self, canvases: Sequence[PaddedImage], batch_size: int) -> list[Encoded]:
        """Runs the frozen encoder on at most `batch_size` canvases of one shape."""
        encoded = self._dispatch(
            self._encode, (), self.frozen, self.stack_batch(canvases, batch_size)
        )
        return unstack_batch(encoded, len(canvases))

    def decode(self, mixture: DecoderMixture, batch: PyTree) -> Proposals:
        return self._dispatch(self._decode, (), (self.frozen, mixture), batch)

    def propose(
        self, mixture: DecoderMixture, batch: InputBatch, vocabulary: EncodedVocabulary
    ) -> ProposalBatch:
        """Runs `propose_step`. Without deltas, this reuses the base model's compiled program."""
        shared = self.frozen, mixture.drop_classifier_inputs(), vocabulary.mean
        output = self._dispatch(self._propose, (), shared, batch)
        return output._replace(domain_weights=None) if mixture.is_classifier_only else output

    def classify(
        self, mixture: DecoderMixture, batch: ProposalBatch, vocabulary: EncodedVocabulary
    ) -> ClassifierOutputs:
        shared = self.frozen, mixture, vocabulary
        return self._dispatch(self._classify, (), shared, batch.get_classifier_inputs())

    def select(
        self,
        mixture: DecoderMixture,
        batch: ProposalBatch,
        vocabulary: EncodedVocabulary,
        flags: ClassFlags,
        task: Task,
    ) -> tuple[Candidates, DomainWeights]:
        shared = (self.frozen, mixture, vocabulary), flags
        return self._dispatch(self._select, (task,), shared, batch)

    def stack_batch(self, samples: Sequence[PyTree], batch_size: int) -> tuple[PyTree, Array]:
        """Returns a sharded batch, padded to `batch_size`, and its validity mask."""
        is_valid = np.array(sharding.get_local_indices(batch_size, self.mesh)) < len(samples)
        return sharding.stack_batch(samples, is_valid, self.mesh)


def get_class_capacity(class_count: int) -> int:
    """Rounds `class_count` up to one of the few vocabulary sizes that are compiled.

    With the no-object class, each is a multiple of the chunk sizes. The first two fit ADE20K's.
    """
    return next(size for size in (160, 1120, 3200, 10_080) if class_count < size) - 1


def unstack_batch(batch: PyTree, count: int) -> list[PyTree]:
    """Copies the first `count` samples to the host. A view would keep its whole batch alive."""
    batch = jax.device_get(batch)
    return [
        jax.tree.map(lambda x, i=i: x[i].copy() if len(x) > 1 else x[i], batch)
        for i in range(count)
    ]
