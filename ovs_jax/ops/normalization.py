"""LayerNorm and GroupNorm, with float32 statistics."""

import functools

import jax
import jax.numpy as jnp

from ovs_jax.core import device
from ovs_jax.core.types import Array, Float
from ovs_jax.ops.barriers import optimization_barrier


def normalize_channels(
    x: Float[Array, "... channels"],
    scale: Float[Array, " channels"],
    bias: Float[Array, " channels"],
    epsilon: float,
    groups: int | None = None,
) -> Float[Array, "... channels"]:
    """Applies LayerNorm over the channels or, with `groups`, GroupNorm over the whole map."""
    y = _standardize(x, epsilon, groups) * scale + bias
    return y.astype(device.get_activation_dtype(x.dtype))


@functools.partial(jax.jit, static_argnums=(1, 2))
@device.allow_rematerialization
def _standardize(x: Array, epsilon: float, groups: int | None) -> Array:
    def compute_mean(y: Array) -> Array:
        if not groups:
            return optimization_barrier(y.mean(axis=-1, keepdims=True))
        channel_means = optimization_barrier(y.mean(axis=tuple(range(y.ndim - 1))))
        group_means = channel_means.reshape(groups, -1).mean(axis=1)
        return optimization_barrier(jnp.repeat(group_means, y.shape[-1] // groups))

    x = optimization_barrier(x.astype(jnp.float32))
    mean = compute_mean(x)
    centered = x - mean
    if groups or device.is_cpu():  # Computes both moments in one pass over memory.
        variance = (compute_mean(x * x) - mean**2).clip(0)
    else:  # XLA's GPU backend fuses this form into one kernel.
        variance = compute_mean(centered * centered)
    return centered * optimization_barrier(jax.lax.rsqrt(variance + epsilon))
