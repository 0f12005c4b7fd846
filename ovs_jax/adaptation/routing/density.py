"""Gaussian densities over embeddings, nonsingular for any number of samples."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.stored_keys import from_stored, to_stored
from ovs_jax.core.types import Array, Float, Params, ndarray
from ovs_jax.ops.linear import einsum

_PRIOR_VARIANCE = 0.25
"""The total variance of the isotropic prior. Embeddings have at most unit length."""

_MAX_CLUSTER_COUNT = 5


class Gaussian(NamedTuple):
    """A Gaussian with covariance `axes.T @ diag(variances) @ axes + noise_variance * I`.

    The rows of `axes` are orthonormal, so no matrix is inverted.
    """

    mean: Float[ndarray, " dim"]
    axes: Float[ndarray, "rank dim"]
    variances: Float[ndarray, " rank"]
    noise_variance: Float[ndarray, ""]

    @classmethod
    def fit(cls, samples: Float[ndarray, "samples dim"]) -> "Gaussian":
        """Fits with Ledoit and Wolf's (2004) shrinkage.

        That estimate is singular for one, two or identical samples, so `noise_variance` is at
        least the contribution of one pseudo-sample from the prior.
        """
        count, dim = samples.shape
        mean = samples.mean(axis=0, dtype=np.float64)
        centered = samples - mean
        _, singular_values, axes = np.linalg.svd(centered, full_matrices=False)
        variances = singular_values**2 / count
        mean_variance, squared_norm = variances.sum() / dim, np.sum(variances**2)
        error = (np.mean(np.sum(centered**2, axis=1) ** 2) - squared_norm) / count
        shrinkage = np.clip(error / (squared_norm - dim * mean_variance**2 + 1e-30), 0, 1)
        noise_variance = max(shrinkage * mean_variance, _PRIOR_VARIANCE / dim / (count + 1))
        rank = max(1, np.sum(variances > 1e-4 * noise_variance))
        fields = mean, axes[:rank], (1 - shrinkage) * variances[:rank], noise_variance
        return cls(*(np.asarray(x, np.float32) for x in fields))

    def compute_covariance(self) -> Float[ndarray, "dim dim"]:
        axes = self.axes.astype(np.float64)
        return axes.T * self.variances @ axes + self.noise_variance * np.eye(len(self.mean))

    def apply_precision(self, x: Float[ndarray, "... dim"]) -> Float[ndarray, "... dim"]:
        """Multiplies `x` by the inverse covariance."""
        explained = x @ self.axes.T * (self.variances / (self.variances + self.noise_variance))
        return (x - explained @ self.axes) / self.noise_variance

    def log_density(self, x: Float[Array, " dim"]) -> Float[Array, ""]:
        offset, noise = x - self.mean, self.noise_variance
        coordinates = einsum("rd,d->r", self.axes, offset)
        explained = jnp.sum(coordinates**2 * self.variances / (self.variances + noise))
        distance = (jnp.sum(offset**2) - explained) / noise
        log_volume = len(x) * jnp.log(2 * jnp.pi * noise) + jnp.log1p(self.variances / noise).sum()
        return -0.5 * (distance + log_volume)


def fit_discriminants(
    gaussians: Sequence[Gaussian], sample_counts: Sequence[int]
) -> Float[ndarray, "gaussians dim+1"]:
    """Linear discriminant analysis: returns the coefficients, then the intercept, of each logit.

    The shared covariance is the mean of all covariances. A mean of few samples is noisy, which
    inflates distances to it, so the intercepts subtract that bias according to `sample_counts`.
    """
    covariances = [gaussian.compute_covariance() for gaussian in gaussians]
    precision = np.linalg.inv(np.mean(covariances, axis=0))
    means = np.array([gaussian.mean for gaussian in gaussians], np.float64)
    coefficients = (means - (center := means.mean(axis=0))) @ precision
    biases = np.array([np.vdot(precision, x) for x in covariances]) / sample_counts
    intercepts = (biases - np.sum(coefficients * (means + center), axis=1)) / 2
    # Rounded, and without -0, so that all machines agree: a workdir stores their hash.
    return (np.column_stack([coefficients, intercepts]).round(2) + 0.0).astype(np.float32)


class GaussianMixture(NamedTuple):
    """Isotropic Gaussians with a shared variance: the paper's two alternatives to `Gaussian`."""

    centres: Float[ndarray, "components dim"]
    log_weights: Float[ndarray, " components"]
    variance: Float[ndarray, ""]

    @classmethod
    def fit_kmeans(cls, samples: Float[ndarray, "samples dim"]) -> "GaussianMixture":
        """Fits one component per k-means cluster, with the within-cluster variance."""
        from scipy.cluster import vq

        count = min(_MAX_CLUSTER_COUNT, len(np.unique(samples, axis=0)))
        centres, _ = vq.kmeans(samples, count, iter=3, rng=np.random.default_rng(0))
        assignments, distances = vq.vq(samples, centres)
        counts = np.bincount(assignments, minlength=len(centres))
        return cls._from_counts(centres, counts, np.mean(distances**2) / samples.shape[1])

    @classmethod
    def fit_kernel_density(cls, samples: Float[ndarray, "samples dim"]) -> "GaussianMixture":
        """Fits a kernel density estimate, with the bandwidth of Scott's rule."""
        count, dim = samples.shape
        variance = samples.var(axis=0).mean() * count ** (-2 / (dim + 4))
        return cls._from_counts(samples, np.ones(count), variance)

    @classmethod
    def _from_counts(cls, centres: ndarray, counts: ndarray, variance: float) -> "GaussianMixture":
        min_variance = _PRIOR_VARIANCE / centres.shape[1] / (counts.sum() + 1)
        fields = centres, np.log(counts.clip(1e-9) / counts.sum()), max(variance, min_variance)
        return cls(*(np.asarray(x, np.float32) for x in fields))

    def log_density(self, x: Float[Array, " dim"]) -> Float[Array, ""]:
        distances = jnp.sum((x - self.centres) ** 2, axis=1) / self.variance
        log_volume = len(x) * jnp.log(2 * jnp.pi * self.variance)
        return jax.nn.logsumexp(self.log_weights - 0.5 * (distances + log_volume))


class Embeddings(NamedTuple):
    """A training set's image embeddings, and each labelled image's mean class embedding."""

    image: Float[ndarray, "samples channels"]
    text: Float[ndarray, "labelled_samples dim"]


class Densities(NamedTuple):
    """The Gaussians that are fitted to a training set's `Embeddings`."""

    image: Gaussian
    text: Gaussian

    @classmethod
    def fit(cls, embeddings: Embeddings) -> "Densities":
        return cls(Gaussian.fit(embeddings.image), Gaussian.fit(embeddings.text))

    def to_arrays(self) -> Params:
        return {"image": to_stored(self.image), "text": to_stored(self.text)}

    @classmethod
    def from_arrays(cls, arrays: Params) -> "Densities":
        return cls(from_stored(Gaussian, arrays["image"]), from_stored(Gaussian, arrays["text"]))
