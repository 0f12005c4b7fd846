import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from ovs_jax import Domain, Segmenter, UserError
from ovs_jax.adaptation.compression import compress_delta, count_bytes, decompress_delta
from ovs_jax.cli import main


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["low_rank", "pruned"])
def test_compress_delta_meets_factor_and_keeps_largest_components(method, seed):
    rng = np.random.default_rng(seed)
    shape, factor = (1, *rng.integers(60, 200, 2)), rng.uniform(5, 20)
    delta = {
        "a": rng.normal(size=shape),
        "shape": {"bias": rng.normal(size=9)},
        "b": np.zeros((64, 64)),
    }
    delta = jax.tree.map(np.float32, delta)
    restored = decompress_delta(compressed := compress_delta(delta, method, factor))
    assert count_bytes(delta) / count_bytes(compressed) == pytest.approx(1.06 * factor, rel=0.07)
    assert not restored["b"].any()
    np.testing.assert_allclose(restored["shape"]["bias"], delta["shape"]["bias"], rtol=1e-3)
    if method == "pruned":
        threshold = np.abs(delta["a"][restored["a"] != 0]).min()
        np.testing.assert_allclose(
            restored["a"], delta["a"] * (np.abs(delta["a"]) >= threshold), atol=0.03
        )
    else:  # Eckart and Young's bound.
        dropped_values = np.linalg.svd(delta["a"][0], compute_uv=False)[
            len(compressed["a"]["left"]) :
        ]
        assert np.linalg.norm(restored["a"] - delta["a"]) == pytest.approx(
            np.linalg.norm(dropped_values), rel=0.01
        )


@pytest.fixture(scope="module")
def compute_miou(base, fixture_directory):
    def evaluate_domain(domain):
        model = Segmenter(base.engine, base.base, [domain], None)
        return model.evaluate(fixture_directory / "night" / "val")["miou"]

    return evaluate_domain


@pytest.mark.parametrize("method", ["low_rank", "pruned"])
def test_compressed_domain_is_smaller_and_keeps_miou(compute_miou, domains, tmp_path, method):
    command = ["compress", str(domains[0]), "--out", str(tmp_path / "small"), "--method", method]
    assert (main([*command, "--factor", "4"]), main(command)) == (0, 1)
    original, loaded = Domain.load(domains[0]), Domain.load(tmp_path / "small")
    np.testing.assert_equal(loaded.delta, original.compressed(4, method).delta)
    with ocp.PyTreeCheckpointer() as checkpointer:
        stored = checkpointer.restore(next((tmp_path / "small").glob("arrays-*")))
    assert stored["delta"] is None
    assert count_bytes(stored["packed"]) < count_bytes(original.delta) / 3.9
    assert compute_miou(loaded) == pytest.approx(compute_miou(original), abs=2)
    with pytest.raises(UserError, match="factor is 1"):
        original.compressed(1, method)
