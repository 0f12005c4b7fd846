"""Convolutions of one channels-last map, with PyTorch's weight layout and zero padding."""

import functools

import jax
import jax.numpy as jnp

from ovs_jax.core import device
from ovs_jax.core.types import Array, DTypeLike, Float
from ovs_jax.ops.barriers import optimization_barrier
from ovs_jax.ops.cpu import convolution as cpu
from ovs_jax.ops.linear import apply_linear, flatten_kernel
from ovs_jax.ops.resize import to_patches


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
@device.allow_rematerialization
def convolve(
    x: Float[Array, "rows cols channels"],
    weight: Float[Array, "features channels size size"],
    stride: int,
    padding: int,
    dtype: DTypeLike,
) -> Float[Array, "new_rows new_cols features"]:
    """Multiplies in `dtype`, and returns the activation dtype of `dtype`."""
    if (stride, padding) == (weight.shape[-1], 0):  # Disjoint patches need no gather.
        matrix = flatten_kernel(weight, dtype)
        x = optimization_barrier(x[: len(x) // stride * stride, : x.shape[1] // stride * stride])
        return apply_linear(to_patches(x, stride), matrix, dtype)
    if device.is_cpu():
        return cpu.convolve(x, weight, stride, padding, dtype)
    return _convolve_with_xla(x.astype(dtype), weight, stride, padding)


@jax.jit
def convolve_depthwise(
    x: Float[Array, "rows cols channels"], weight: Float[Array, "channels 1 size size"]
) -> Float[Array, "rows cols channels"]:
    if device.is_cpu():
        return cpu.convolve_depthwise(x, weight)
    return _convolve_with_xla(x, weight, 1, weight.shape[-1] // 2)


def _convolve_with_xla(x: Array, weight: Array, stride: int, padding: int) -> Array:
    return jax.lax.conv_general_dilated(
        jnp.asarray(x)[None],
        jnp.asarray(weight, x.dtype),
        (stride, stride),
        [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "OIHW", "NHWC"),
        feature_group_count=x.shape[-1] // weight.shape[1],
        precision="highest" if x.dtype == jnp.float32 else None,
    )[0]
