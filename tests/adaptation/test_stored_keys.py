"""Every stored or hashed field has an explicit key."""

import pytest

from ovs_jax.adaptation.routing import density, routers
from ovs_jax.adaptation.routing.support import SupportEstimator
from ovs_jax.adaptation.solvers.interface import SufficientStatistics
from ovs_jax.adaptation.solvers.presence import PresenceGate
from ovs_jax.adaptation.solvers.projection import Projection
from ovs_jax.adaptation.stored_keys import STORED_KEYS
from ovs_jax.inference.mixture import DecoderMixture


@pytest.mark.parametrize(
    ("record_type", "expected"),
    [
        (density.Gaussian, "mean axes variances floor"),
        (density.GaussianMixture, "centres log_shares variance"),
        (density.Densities, "image text"),
        (density.Embeddings, "image text"),
        (routers.FixedRouter, "weights"),
        (routers.PaperRouter, "densities temperature uses decision"),
        (routers.SupportRouter, "territories contest"),
        (SupportEstimator, "landmarks reach radius border"),
        (SufficientStatistics, "pictures cross gram"),
        (PresenceGate, "row read known"),
        (Projection, "read write presence"),
        (DecoderMixture, "decoder deltas projections taught router"),
    ],
)
def test_stored_keys_match_release_0_5_1(record_type, expected):
    assert [STORED_KEYS[name] for name in record_type._fields] == expected.split()
