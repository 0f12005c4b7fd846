"""A `vmap` rule for operations whose generic batched form is slow."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from ovs_jax.core.types import Array, PyTree


def merge_batch_axes(function: Callable[..., Array]) -> Callable[..., Array]:
    """Makes `vmap` merge its axis into the leading batch axis of each array of `function`.

    The result is not reverse-mode differentiable; wrap it in a `jax.custom_vjp`.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def call_merged(size: int, is_batched: Sequence[PyTree], *inputs: PyTree) -> tuple[Array, bool]:
        def merge(x: jax.Array, has_axis: bool) -> Array:
            return jax.lax.collapse(x if has_axis else jnp.broadcast_to(x, (size, *x.shape)), 0, 2)

        output = wrapped(*jax.tree.map(merge, list(inputs), list(is_batched)))
        return output.reshape(size, -1, *output.shape[1:]), True

    return wrapped
