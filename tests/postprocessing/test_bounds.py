import jax
import numpy as np
import pytest

from ovs_jax.postprocessing.bounds import flag_undominated_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(10))
def test_flag_undominated_rows_keeps_every_argmax_and_prunes(seed):
    rng = np.random.default_rng(seed)
    scores = rng.dirichlet([0.3] * 60, 5).T.astype(np.float32)
    argmax = (scores @ rng.dirichlet([0.5] * 5, 5000).T).argmax(axis=0)
    is_undominated = np.asarray(jax.jit(flag_undominated_rows)(scores))
    assert is_undominated[argmax].all()
    assert is_undominated.sum() < 55
