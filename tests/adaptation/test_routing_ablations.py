"""The densities and options of the paper's routing rule."""

import jax
import numpy as np
import pytest
from sklearn.neighbors import KernelDensity

from ovs_jax import Domain, PaperRouting, UserError
from ovs_jax.adaptation.routing.density import Embeddings, GaussianMixture
from ovs_jax.adaptation.routing.source_densities import build_source_arrays


def test_kernel_density_matches_sklearn_and_kmeans_recovers_centres():
    rng = np.random.default_rng(0)
    centres = 5 * rng.normal(size=(5, 3))
    samples = (centres.repeat(40, axis=0) + 0.1 * rng.normal(size=(200, 3))).astype(np.float32)
    kernel, points = GaussianMixture.fit_kernel_density(samples), rng.normal(size=(4, 3))
    reference = KernelDensity(bandwidth=np.sqrt(samples.var(axis=0).mean()) * 200 ** (-1 / 7))
    expected = reference.fit(samples).score_samples(points)
    np.testing.assert_allclose(jax.vmap(kernel.log_density)(points), expected, rtol=1e-4)
    clusters = GaussianMixture.fit_kmeans(samples)
    np.testing.assert_allclose(
        np.sort(clusters.centres, axis=0), np.sort(centres, axis=0), atol=0.1
    )
    assert clusters.variance == pytest.approx(0.01, rel=0.2)
    for fit in (GaussianMixture.fit_kernel_density, GaussianMixture.fit_kmeans):
        assert np.isfinite(fit(samples[[0, 0]]).log_density(samples[1]))


@pytest.mark.parametrize("density", ["normal", "kmeans", "kernel"])
def test_paper_routing_applies_each_option(domains, density):
    night, snow = map(Domain.load, domains)
    source = build_source_arrays(Embeddings(-night.embeddings.image, -night.embeddings.text))
    inputs = night.embeddings.image[0], snow.embeddings.text[0]

    def compute_weights(**options):
        return np.asarray(
            PaperRouting(density=density, **options).create_router([night, snow], source)(*inputs)
        )

    by_image, by_text = compute_weights(text=False), compute_weights(image=False)
    assert (by_image.argmax(), by_text.argmax()) == (0, 1)
    np.testing.assert_allclose(compute_weights(), np.maximum(by_image, by_text))
    assert compute_weights(decision="argmax").tolist() == [1, 1]
    assert (
        compute_weights(decision="winner").tolist()
        == np.eye(2)[compute_weights().argmax()].tolist()
    )
    np.testing.assert_allclose(compute_weights(temperature=1e-9), 1 / 3, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"density": "kde"}, {"temperature": 0}, {"image": False, "text": False}]
)
def test_paper_routing_rejects_invalid_option(options):
    with pytest.raises(UserError, match=next(iter(options))):
        PaperRouting(**options)
