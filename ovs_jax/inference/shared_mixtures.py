"""Runs several decoder mixtures on one batch. Mixtures with equal effective weights share work."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.routing.routers import Router
from ovs_jax.core.types import Array, Float, ndarray
from ovs_jax.inference.engine import InferenceEngine, InputBatch, ProposalBatch
from ovs_jax.inference.mixture import DecoderMixture, DomainWeights, EncodedVocabulary
from ovs_jax.models.interface import Encoded, Proposals
from ovs_jax.postprocessing.interface import Prediction

_WEIGHT_DECIMALS = 3
"""λ is rounded: a softmax is never exactly 0 or 1, and finer differences change almost no pixel."""


class ProposalEnsemble(NamedTuple):
    """Decoders whose proposals all compete in one result, like ECLIPSE's query sets."""

    members: tuple[DecoderMixture, ...]


class _ActiveDomains(NamedTuple):
    """A mixture of only the domains that a batch uses, with their rounded λ."""

    mixture: DecoderMixture
    weights: Float[ndarray, "batch active"]

    def get_key(self) -> Hashable:
        params = self.mixture.decoder, *self.mixture.deltas, *self.mixture.projections
        return tuple(map(id, params)), self.weights.tobytes()


class _RoutedMixture(NamedTuple):
    """The domains that a batch's masks depend on, those its classes depend on, and the exact λ."""

    for_masks: _ActiveDomains
    for_classes: _ActiveDomains
    weights: Float[ndarray, "batch domains"]


@jax.jit
def _route_batch(router: Router, embeddings: Array, text_mean: Array) -> DomainWeights:
    return jax.vmap(lambda embedding: router(embedding, text_mean))(embeddings)


def predict_mixtures(
    engine: InferenceEngine,
    mixtures: Sequence[DecoderMixture | ProposalEnsemble],
    batch: InputBatch,
    vocabulary: EncodedVocabulary,
) -> Iterator[tuple[Prediction, dict[int, Float[ndarray, "batch domains"]]]]:
    """Yields each distinct batch of predictions, with λ by index of each mixture that gives it.

    `batch` must hold encodings. Decoders, deltas and projections are compared by object identity.
    Except for an ensemble, only one batch of masks is on the devices at a time.
    """
    encoded, is_valid = batch
    assert isinstance(encoded, Encoded)
    embeddings, text_mean = jax.device_get((encoded.embedding, vocabulary.mean))

    def route(mixture: DecoderMixture) -> _RoutedMixture:
        weights = np.asarray(_route_batch(mixture.router, embeddings, text_mean))
        rounded = weights.round(_WEIGHT_DECIMALS)
        active = np.flatnonzero(rounded.any(axis=0)).tolist()
        finetuned = [i for i in active if mixture.deltas and mixture.deltas[i]]
        decoders = mixture.select_domains(finetuned).drop_classifier_inputs()
        for_classes = _ActiveDomains(mixture.select_domains(active), rounded[:, active])
        return _RoutedMixture(_ActiveDomains(decoders, rounded[:, finetuned]), for_classes, weights)

    def shard_weights(domains: _ActiveDomains) -> DomainWeights:
        return engine.stack_batch(list(domains.weights), len(embeddings))[0]

    def decode(domains: _ActiveDomains) -> Proposals:
        inputs = encoded.features, shard_weights(domains)
        return engine.decode(domains.mixture, (inputs, is_valid))

    def classify(proposals: Proposals, domains: _ActiveDomains) -> Prediction:
        routed = ProposalBatch(proposals, encoded.embedding, shard_weights(domains))
        return routed.to_prediction(engine.classify(domains.mixture, routed, vocabulary)[0])

    # Mixtures are grouped by their masks, then by their class probabilities.
    groups: dict[Hashable, dict[Hashable, dict[int, _RoutedMixture]]]
    groups = collections.defaultdict(dict)
    for index, mixture in enumerate(mixtures):
        if isinstance(mixture, ProposalEnsemble):
            members = map(route, mixture.members)
            predictions = [classify(decode(x.for_masks), x.for_classes) for x in members]
            yield _concatenate(predictions), {index: np.zeros((len(embeddings), 0), np.float32)}
        else:
            routed = route(mixture)
            by_classes = groups[routed.for_masks.get_key()]
            by_classes.setdefault(routed.for_classes.get_key(), {})[index] = routed
    for by_classes in groups.values():
        proposals = None
        for group in by_classes.values():
            first = next(iter(group.values()))
            proposals = proposals or decode(first.for_masks)
            yield classify(proposals, first.for_classes), {i: x.weights for i, x in group.items()}


@jax.jit
def _concatenate(predictions: Sequence[Prediction]) -> Prediction:
    without_frames = (x._replace(frame=None) for x in predictions)
    joined = jax.tree.map(lambda *x: jnp.concat(x, axis=1), *without_frames)
    weights = jax.tree.map(lambda x: x / len(predictions), joined.assignment_weights)
    return joined._replace(assignment_weights=weights, frame=predictions[0].frame)
