"""Densities, routers and weight merging, on synthetic embeddings."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.covariance import LedoitWolf

from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.merging import merge_weights
from ovs_jax.adaptation.routing.density import Densities, Embeddings, Gaussian, fit_discriminants
from ovs_jax.adaptation.routing.routers import PaperRouter, SupportRouter
from ovs_jax.adaptation.routing.support import SupportEstimator

DIM, DISTANCE_SCALE = 64, 0.2


def normalize(x):
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(np.float32)


def sample_cluster(center, count, std, rng):
    return normalize(center + std * rng.normal(size=(count, DIM)) / DIM**0.5)


def fit_reference_gaussian(samples):
    fitted = LedoitWolf().fit(samples.astype(np.float64))
    return multivariate_normal(fitted.location_, fitted.covariance_)


def sample_anisotropic(count, rng):
    return normalize(
        rng.normal(size=DIM) + 3 * rng.normal(size=(count, DIM)) * rng.random(DIM) ** 2
    )


@pytest.mark.parametrize("count", [10, 40, 300])
def test_gaussian_matches_ledoit_wolf(count):
    samples = sample_anisotropic(count + 5, np.random.default_rng(count))
    actual = jax.vmap(Gaussian.fit(samples[5:]).log_density)(samples[:5])
    np.testing.assert_allclose(
        actual, fit_reference_gaussian(samples[5:]).logpdf(samples[:5]), rtol=1e-4
    )


@pytest.mark.parametrize("rows", [[0], [0, 1], [0] * 30])
def test_gaussian_is_finite_where_ledoit_wolf_is_singular(rows):
    points = normalize(np.random.default_rng(0).normal(size=(3, DIM)))
    inlier, _, outlier = jax.vmap(Gaussian.fit(points[rows]).log_density)(points)
    assert -np.inf < outlier < inlier < np.inf


def test_paper_router_matches_formula():
    rng = np.random.default_rng(0)
    datasets = [(sample_anisotropic(50, rng), sample_anisotropic(50, rng)) for _ in range(3)]
    router = PaperRouter(tuple(Densities.fit(Embeddings(*pair)) for pair in datasets))
    image, text = datasets[1][0][0], datasets[2][1][0]
    by_image = softmax(
        [0.01 * fit_reference_gaussian(images).logpdf(image) for images, _ in datasets]
    )
    by_text = softmax([0.01 * fit_reference_gaussian(texts).logpdf(text) for _, texts in datasets])
    np.testing.assert_allclose(router(image, text), np.maximum(by_image, by_text)[1:], rtol=1e-3)


def create_domain(images):
    embeddings = Embeddings(images, images)
    fields = embeddings, Densities.fit(embeddings), SupportEstimator.fit(images, DISTANCE_SCALE)
    return Domain("", "", "", (), {}, *fields)


@jax.jit
def route_batch(router, points):
    return jax.vmap(lambda x: router(x, x))(points)


def compute_weights(datasets, points):
    router = SupportRouter.fit([create_domain(x) for x in datasets])
    return np.asarray(route_batch(router, points))


@pytest.mark.parametrize("count", [5, 100])
@pytest.mark.parametrize("seed", range(3))
def test_support_router_accepts_only_samples_of_each_domain(count, seed):
    rng = np.random.default_rng(seed)
    a, b, outliers = (
        sample_cluster(c, count + 50, 0.6, rng) for c in normalize(rng.normal(size=(3, DIM)))
    )
    datasets = a[50:], b[50:]
    assert compute_weights(datasets, a[:50]).mean(axis=0) == pytest.approx([1, 0], abs=0.1)
    assert compute_weights(datasets, b[:50]).mean(axis=0) == pytest.approx([0, 1], abs=0.1)
    assert not compute_weights(datasets, outliers).any()


def test_near_duplicates_do_not_shrink_support():
    rng = np.random.default_rng(0)
    scenes = sample_cluster(normalize(rng.normal(size=DIM)), 58, 0.75, rng)
    frames = np.concatenate([sample_cluster(scene, 20, 0.05, rng) for scene in scenes[:8]])
    assert compute_weights([frames], scenes[8:]).mean() > 0.9


def test_support_fits_single_image():
    rng = np.random.default_rng(0)
    image, outliers = normalize(rng.normal(size=(2, DIM)))
    points = np.concatenate([sample_cluster(image, 1, 0.3, rng), outliers[None]])
    np.testing.assert_array_equal(compute_weights([image[None]], points), [[1], [0]])


def test_overlapping_domain_weights_sum_to_at_most_one_in_any_order():
    rng = np.random.default_rng(0)
    centers = sample_cluster(normalize(rng.normal(size=DIM)), 3, 0.3, rng)
    datasets = [sample_cluster(center, 40, 0.4, rng) for center in centers]
    points = np.concatenate([sample_cluster(centers[0], 50, std, rng) for std in (0.4, 0.8, 1.0)])
    weights = compute_weights(datasets, points)
    assert weights.min() >= 0
    assert weights.sum(axis=1).max() == pytest.approx(1)
    assert weights[:50, 0].mean() > 0.9
    np.testing.assert_allclose(compute_weights(datasets[::-1], points)[:, ::-1], weights, atol=1e-5)


def test_fit_discriminants_matches_shared_covariance_log_odds():
    rng, counts = np.random.default_rng(0), [10, 40, 300]
    datasets, points = (
        [sample_anisotropic(count, rng) for count in counts],
        sample_anisotropic(5, rng),
    )
    gaussians = list(map(fit_reference_gaussian, datasets))
    covariance = np.mean([x.cov for x in gaussians], axis=0)
    expected = [
        multivariate_normal(x.mean, covariance).logpdf(points)
        + np.trace(np.linalg.solve(covariance, x.cov)) / count / 2
        for x, count in zip(gaussians, counts, strict=True)
    ]
    actual = fit_discriminants(list(map(Gaussian.fit, datasets)), counts) @ np.vstack(
        [points.T, [1] * 5]
    )
    np.testing.assert_allclose(actual - actual[0], np.subtract(expected, expected[0]), atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_support_router_separates_domains_by_style(seed):
    """The content shifts an embedding much further than the style does."""
    rng = np.random.default_rng(seed)
    std, axes = np.where(np.arange(DIM) < 24, 0.08, 0.005), np.eye(DIM)
    a, b = (
        normalize(axes[-1] + style * axes[40] + std * rng.normal(size=(200, DIM)))
        for style in (-0.04, 0.04)
    )
    assert compute_weights([a[100:]], b[:100]).mean() > 0.9
    assert compute_weights([a[100:], b[100:]], a[:100])[:, 0].mean() > 0.9
    assert compute_weights([a[100:], b[100:]], b[:100])[:, 1].mean() > 0.9


@pytest.mark.parametrize(("logit_gap", "expected"), [(np.log(3), [0.75, 0.25]), (40, [1, 0])])
def test_overlapping_supports_divide_weight_by_posterior(logit_gap, expected):
    image, coefficients = np.eye(1, DIM, dtype="f"), np.zeros((2, DIM + 1), np.float32)
    coefficients[0, 0] = logit_gap
    router = SupportRouter((SupportEstimator.fit(image, DISTANCE_SCALE),) * 2, coefficients)
    np.testing.assert_allclose(router(image[0], None), expected, rtol=1e-5)


@pytest.mark.parametrize("count", [10, 30])
def test_lda_is_unbiased_by_sample_count(count):
    clusters = (
        sample_cluster(np.eye(DIM)[0], 300, 0.45, np.random.default_rng(seed)) for seed in range(8)
    )
    weights = [compute_weights([x[100 : 100 + count], x[150:]], x[:100]) for x in clusters]
    assert np.mean(weights, axis=(0, 1)) == pytest.approx([0.5, 0.5], abs=0.2)


def test_identical_domains_get_equal_weights():
    images = sample_cluster(
        normalize((rng := np.random.default_rng(0)).normal(size=DIM)), 20, 0.4, rng
    )
    np.testing.assert_allclose(compute_weights([images] * 2, images), 0.5, atol=1e-6)


def test_merge_weights_uses_per_sample_weights():
    rng = np.random.default_rng(0)
    base, *deltas = ({"a": {"w": rng.normal(size=(3, 2))}, "b": rng.normal()} for _ in range(3))
    lambdas = np.array([[0, 0], [1, 0], [0.25, 0.5]])
    merged = jax.vmap(merge_weights, in_axes=(None, None, 0))(base, deltas, lambdas)
    for i, (first, second) in enumerate(lambdas):
        expected = base["a"]["w"] + first * deltas[0]["a"]["w"] + second * deltas[1]["a"]["w"]
        np.testing.assert_allclose(merged["a"]["w"][i], expected, atol=1e-6)
    assert merged["b"][0] == np.float32(base["b"])


def test_source_discriminant_rejects_only_source_images():
    """The domain is as diverse as the source, and differs only along a low-variance source axis."""
    rng = np.random.default_rng(0)
    std = np.where(np.arange(DIM) < 32, 0.1, 0.01)

    def sample_embeddings(count, offset):
        x = np.eye(DIM)[-1] + offset * np.eye(DIM)[40] + std * rng.normal(size=(count, DIM))
        return (x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32)

    def compute_mean_membership(support, offset):
        return float(jax.vmap(support.compute_membership)(sample_embeddings(300, offset)).mean())

    source = Gaussian.fit(sample_embeddings(2000, 0))
    x = rng.normal(size=DIM)
    np.testing.assert_allclose(
        source.compute_covariance() @ source.apply_precision(x), x, atol=1e-3
    )
    assert (
        compute_mean_membership(
            SupportEstimator.fit(sample_embeddings(30, 0.15), DISTANCE_SCALE), 0
        )
        > 0.9
    )
    discriminated = SupportEstimator.fit(sample_embeddings(30, 0.15), DISTANCE_SCALE, source)
    assert compute_mean_membership(discriminated, 0) < 0.02
    assert compute_mean_membership(discriminated, 0.15) > 0.95
    assert (
        compute_mean_membership(
            SupportEstimator.fit(sample_embeddings(30, 0), DISTANCE_SCALE, source), 0
        )
        > 0.9
    )
