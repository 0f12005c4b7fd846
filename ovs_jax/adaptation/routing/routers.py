"""Routers, which compute λ: an image's weight in [0, 1] for each domain.

A router is a pytree, called as `router(image, text)` with the image embedding and the vocabulary's
mean embedding. It never receives labels. `make_router` selects one from the `routing` option.
"""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.routing.density import (
    Densities,
    Embeddings,
    Gaussian,
    GaussianMixture,
    fit_discriminants,
)
from ovs_jax.adaptation.routing.support import SupportEstimator
from ovs_jax.adaptation.stored_keys import from_stored
from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.core.types import Array, Float, Params, ndarray
from ovs_jax.ops.linear import einsum

_DECISIONS = "softmax", "argmax", "winner"
_MIXTURES = {"kmeans": GaussianMixture.fit_kmeans, "kernel": GaussianMixture.fit_kernel_density}
_MIN_POSTERIOR = 1e-6


class SupportRouter(NamedTuple):
    """The default router: λ is the image's membership in each domain's support. Text is unused.

    An image outside all supports gets exactly the base model. If several memberships are nonzero,
    the largest is split among the domains by their LDA posterior, so λ sums to at most 1.
    """

    supports: tuple[SupportEstimator, ...]
    lda_coefficients: Float[ndarray, "domains channels+1"] | None = None

    @classmethod
    def fit(cls, domains: Sequence[Domain]) -> "SupportRouter":
        gaussians = [domain.densities.image for domain in domains]
        sample_counts = [len(domain.embeddings.image) for domain in domains]
        coefficients = fit_discriminants(gaussians, sample_counts) if len(domains) > 1 else None
        return cls(tuple(domain.support for domain in domains), coefficients)

    def __call__(self, image: Array, text: Array) -> Float[Array, " domains"]:
        """Computes λ."""
        memberships = jnp.array([support.compute_membership(image) for support in self.supports])
        if self.lda_coefficients is None:
            return memberships
        logits = einsum("dc,c->d", self.lda_coefficients, jnp.append(image, 1))
        posterior = jax.nn.softmax(jnp.log(memberships) + logits, where=memberships > 0)
        weights = memberships.max() * posterior * (posterior > _MIN_POSTERIOR)
        return jnp.minimum(memberships, weights)


class PaperRouter(NamedTuple):
    """λ is the maximum of two softmaxes over log densities, one of the image and one of the text.

    `densities` holds the (image, text) pair of the source, then of each domain. The other fields
    are the options of `PaperRouting`, with `decision` as an index into `_DECISIONS`.
    """

    densities: tuple[tuple[Gaussian | GaussianMixture, ...], ...]
    temperature: float = 0.01
    modality_mask: tuple[bool, bool] = (True, True)
    decision: int = 0

    def __call__(self, image: Array, text: Array) -> Float[Array, " domains"]:
        """Computes λ."""
        logits = jnp.array([(a.log_density(image), b.log_density(text)) for a, b in self.densities])
        soft = jax.nn.softmax(self.temperature * logits, axis=0)
        hard = jax.nn.one_hot(logits.argmax(axis=0), len(logits), axis=0)
        softmax, argmax = ((x * jnp.array(self.modality_mask)).max(axis=1) for x in (soft, hard))
        winner = jax.nn.one_hot(softmax.argmax(), len(logits))
        return jnp.stack([softmax, argmax, winner])[self.decision, 1:]


class FixedRouter(NamedTuple):
    """λ is `weights` for every image."""

    weights: Float[ndarray, " domains"]

    def __call__(self, image: Array, text: Array) -> Float[Array, " domains"]:
        return jnp.asarray(self.weights)


type Router = FixedRouter | PaperRouter | SupportRouter


@dataclasses.dataclass(frozen=True)
class PaperRouting:
    """The options of Hwang, Oh and Choe's routing rule. The defaults are `routing="paper"`.

    Attributes:
        image: Whether the image embedding is used.
        text: Whether the vocabulary's mean embedding is used.
        density: "normal", "kmeans" or "kernel".
        decision: "softmax", "argmax" per modality, or "winner", which sets the largest λ to 1.
        temperature: The factor on the log densities.
    """

    image: bool = True
    text: bool = True
    density: str = "normal"
    decision: str = "softmax"
    temperature: float = 0.01

    def __post_init__(self) -> None:
        for name, choices in (("density", ("normal", *_MIXTURES)), ("decision", _DECISIONS)):
            if getattr(self, name) not in choices:
                raise create_unknown_name_error(name, getattr(self, name), choices)
        if not (self.image or self.text):
            raise UserError("PaperRouting requires image=True, text=True or both.")
        if not isinstance(self.temperature, numbers.Real) or not 0 < float(self.temperature) <= 1e6:
            raise UserError(f"temperature is {self.temperature!r}. Use a number in (0, 1e6].")

    def create_router(self, domains: Sequence[Domain], source: Params) -> PaperRouter:
        if not source or (self.density != "normal" and "embeddings" not in source):
            raise UserError(
                "Paper routing requires source densities, which this checkpoint lacks. Fit them "
                "with `ovs fit-source`, and pass them as --source (source= in Python)."
            )
        densities: list = [Densities.from_arrays(source), *(x.densities for x in domains)]
        if fit := _MIXTURES.get(self.density):
            pairs = from_stored(Embeddings, source["embeddings"]), *(x.embeddings for x in domains)
            densities = [tuple(map(fit, pair)) for pair in pairs]
        mask, decision = (bool(self.image), bool(self.text)), _DECISIONS.index(self.decision)
        return PaperRouter(tuple(densities), float(self.temperature), mask, decision)


type Routing = str | Mapping[str, float] | PaperRouting | None
"""None for `SupportRouter`, "paper" or its options, or fixed weights by domain name."""


def parse_routing(text: str | None) -> Routing:
    """Parses a routing name, or fixed weights such as "street=1,shop=0.5"."""
    if not text or "=" not in text:
        return text or None
    try:
        pairs = [pair.rsplit("=", 1) for pair in text.split(",")]
        return {name.strip(): float(weight) for name, weight in pairs}
    except ValueError as error:
        raise UserError(f'routing is {text!r}. Write weights as "street=1,shop=0.5".') from error


def make_router(routing: Routing, domains: Sequence[Domain], source: Params) -> Router:
    """Returns the router for `routing`. `source` holds the base model's densities, if any."""
    names = [domain.name for domain in domains]
    if isinstance(routing, Mapping):
        for name, weight in routing.items():
            if name not in names:
                raise create_unknown_name_error("domain", name, names)
            if not isinstance(weight, numbers.Real) or not 0 <= float(weight) <= 1:
                raise UserError(f"The weight of {name!r} is {weight!r}. Use a number from 0 to 1.")
        return FixedRouter(np.array([routing.get(name, 0) for name in names], np.float32))
    routing = PaperRouting() if routing == "paper" else routing
    if not isinstance(routing, PaperRouting | None):
        raise UserError(f'routing is {routing!r}. Omit it, or use "paper" or weights by name.')
    if not domains:
        return FixedRouter(np.zeros(0, np.float32))
    return SupportRouter.fit(domains) if routing is None else routing.create_router(domains, source)
