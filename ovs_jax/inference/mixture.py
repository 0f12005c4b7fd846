"""The arguments that all images of a batch share: the decoders and the encoded classes."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.routing.routers import FixedRouter, Router
from ovs_jax.adaptation.solvers.projection import Projection
from ovs_jax.core.types import Array, Float, Int, Params, ndarray
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.data.vocabulary import normalize_name

type DomainWeights = Float[Array, "batch domains"]
"""λ: each image's interpolation weight for each domain."""


class DecoderMixture(NamedTuple):
    """A base decoder, each domain's delta and projection, and the router that computes λ.

    `finetuned_classes` holds, for each delta, the `hash_classes` of its training vocabulary.
    """

    decoder: Params
    deltas: tuple[Params | None, ...] = ()
    projections: tuple[Projection | None, ...] = ()
    finetuned_classes: tuple[Int[Array, " _"] | None, ...] = ()
    router: Router = FixedRouter(np.zeros(0, np.float32))

    @classmethod
    def create(cls, decoder: Params, domains: Sequence[Domain], router: Router) -> "DecoderMixture":
        deltas, projections = (x.delta for x in domains), (x.projection for x in domains)
        keys = (hash_classes(x.classes) if x.delta else None for x in domains)
        return cls(decoder, tuple(deltas), tuple(projections), tuple(keys), router)

    @classmethod
    def from_finetuned(cls, decoder: Params, classes: Sequence[Sequence[str]]) -> "DecoderMixture":
        """Returns a mixture that always uses `decoder`, which was fine-tuned on `classes`."""
        return cls(decoder, (), (), (hash_classes(classes),), FixedRouter(np.ones(1, np.float32)))

    @property
    def is_classifier_only(self) -> bool:
        """Whether there are domains, but none changes the decoder, so masks do not depend on λ."""
        return bool(self.projections or self.finetuned_classes) and not any(self.deltas)

    def drop_classifier_inputs(self) -> "DecoderMixture":
        """Returns only the fields that the masks depend on."""
        if not any(self.deltas):
            return DecoderMixture(self.decoder)
        return DecoderMixture(self.decoder, self.deltas, router=self.router)

    def select_domains(self, indices: Sequence[int]) -> "DecoderMixture":
        """Returns the domains at `indices`, without the router, for a caller that supplies λ."""
        fields: tuple[tuple, ...] = self.deltas, self.projections, self.finetuned_classes
        deltas, projections, keys = (tuple(x[i] for i in indices if x) for x in fields)
        return DecoderMixture(self.decoder, deltas, projections, keys)

    def compute_finetuned_weights(self, keys: Array, weights: Array) -> Array | None:
        """Returns, for each class key, the total λ (at most 1) of the deltas trained on it."""
        pairs = zip(weights, self.finetuned_classes, strict=False)
        terms = [weight * jnp.isin(keys, x) for weight, x in pairs if x is not None]
        return jnp.stack(terms).sum(axis=0).clip(max=1) if terms else None


def hash_classes(classes: Sequence[Sequence[str]]) -> Int[ndarray, " names"]:
    """Returns a CRC-32 of each class name, so that compiled programs can compare names."""
    keys = [zlib.crc32(normalize_name(name).encode()) for group in classes for name in group]
    return np.array(keys, np.uint32)


class EncodedVocabulary(NamedTuple):
    """A vocabulary's embeddings, their mean for routing, and the hash of each class's main name."""

    text: TextEmbeddings
    mean: Float[Array, " dim"]
    keys: Int[Array, " classes"]

    def select_text(self, mixture: DecoderMixture, weights: Array) -> TextEmbeddings:
        """Returns `text` with each class's fine-tuned weight, for one image's λ."""
        return self.text._replace(
            finetuned_weights=mixture.compute_finetuned_weights(self.keys, weights)
        )
