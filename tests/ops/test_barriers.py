import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch_reference import sample_normal

from ovs_jax.ops.barriers import map_chunks
from ovs_jax.ops.cpu import chunking


@pytest.mark.parametrize("row_count", [1, 12, 23])
def test_map_chunks_equals_single_call(row_count, platform):
    x = sample_normal(row_count, row_count, 3)
    apply = jax.jit(lambda x: map_chunks(jnp.sin, x, chunking._CACHE_CAPACITY // 5))
    np.testing.assert_allclose(apply(x), np.sin(x), atol=1e-6)
