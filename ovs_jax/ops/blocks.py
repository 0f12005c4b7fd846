"""Parameter-free computations of the model layers, with their fusion boundaries and chunking."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.device import allow_rematerialization, get_activation_dtype
from ovs_jax.core.types import Array, Bool, DTypeLike, Float, Int, ndarray
from ovs_jax.ops.barriers import map_chunks, optimization_barrier
from ovs_jax.ops.linear import add, apply_linear, einsum

type Layer = Callable[[Array], Array]

TARGET_MULTIPLE = 4
"""The chunk size of `sum_matched_losses`. The padded target count must be a multiple of it."""


class Affine(NamedTuple):
    """The parameters of a linear layer. Unlike a Flax module, it can be called inside a loop."""

    weight: Float[Array, "features channels"]
    bias: Float[Array, " features"] | float

    def __call__(self, x: Array, dtype: DTypeLike) -> Float[Array, "... features"]:
        return add(apply_linear(x, self.weight, dtype), self.bias)


def add_residual(x: Array, update: Array, norm: Layer | None = None) -> Array:
    """Returns `x + update` in the dtype of `x`, followed by `norm` in a post-norm layer."""
    return optimization_barrier(norm(add(x, update)) if norm else add(x, update))


@functools.partial(jax.jit, static_argnums=3)
@allow_rematerialization
def apply_mlp(x: Array, up: Affine, down: Affine, activation: Layer) -> Array:
    """Returns `down(activation(up(x)))`, multiplied in the dtype of the weights."""

    def apply(rows: Array) -> Array:
        return apply_linear(activation(up(rows, up.weight.dtype)), down.weight, down.weight.dtype)

    rows = optimization_barrier(x).reshape(-1, x.shape[-1])
    output = map_chunks(apply, rows, len(up.weight)).reshape(x.shape)
    return add(optimization_barrier(output), down.bias)


def project_to_float32(x: Array, weight: Array, dtype: DTypeLike) -> Float[Array, "_ features"]:
    """Returns `x @ weight.T` in float32, for coordinates that a narrower dtype would round."""
    x = optimization_barrier(x)
    return optimization_barrier(einsum("ni,oi->no", x, weight, get_activation_dtype(dtype)))


def aggregate_focal_contexts(
    x: Array, gates: Array, convolutions: Sequence[Layer], activation: Layer
) -> Float[Array, "rows cols channels"]:
    """Returns the gated mean of the outputs of successive `convolutions` and of global pooling."""
    contexts = []
    for convolution in convolutions:
        contexts.append(x := optimization_barrier(activation(convolution(x))))
    contexts.append(optimization_barrier(activation(x.mean(axis=(0, 1)))))
    return jnp.asarray(sum(y * gates[..., i, None] for i, y in enumerate(contexts)) / len(contexts))


def compute_sine_positions(rows: int, cols: int, width: int) -> Float[Array, "tokens width"]:
    """Returns DETR's position embeddings: `width / 2` channels for the row, then the column."""

    def encode_axis(length: int) -> Float[ndarray, "length half_width"]:
        angles = 2 * np.pi * np.arange(1, length + 1)[:, None] / (length + 1e-6)
        angles = angles / 10000 ** (np.arange(width // 4) / (width // 4))
        return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(length, -1)

    halves = jnp.float32(encode_axis(rows))[:, None], jnp.float32(encode_axis(cols))
    positions = jnp.concat(jnp.broadcast_arrays(*halves), axis=-1)
    return optimization_barrier(positions).reshape(-1, width)


def unmask_blocked_queries(is_masked: Bool[Array, "queries tokens"]) -> Array:
    """Lets each query for which all tokens are masked attend to all tokens instead."""
    return is_masked & optimization_barrier(~is_masked.all(axis=1, keepdims=True))


@allow_rematerialization
def compute_mask_logits(
    kernels: Float[Array, "proposals channels"], x: Float[Array, "_ _ channels"], dtype: DTypeLike
) -> Float[Array, "proposals rows cols"]:
    pixels = optimization_barrier(x.astype(dtype)).reshape(-1, x.shape[-1])
    return apply_linear(kernels, pixels, dtype).reshape(-1, *x.shape[:2]).astype(jnp.float32)


@allow_rematerialization
def pool_by_mask(
    masks: Bool[Array, "proposals rows cols"], x: Float[Array, "rows cols _"], dtype: DTypeLike
) -> Float[Array, "proposals channels"]:
    """Returns the mean of `x` within each mask, or zeros for an empty mask."""
    weights = optimization_barrier(masks.astype(dtype)).reshape(len(masks), -1)
    pixels = optimization_barrier(x.astype(dtype)).reshape(-1, x.shape[-1])
    sums = einsum("qp,pc->qc", weights, pixels, dtype)
    return sums / (weights.sum(axis=1, keepdims=True, dtype=jnp.float32) + 1e-8)


def sum_matched_losses(
    compute_losses: Callable[[Array, Array], Float[Array, " 2"]],
    masks: Float[Array, "proposals rows cols"],
    matches: Int[Array, " targets"],
    is_valid: Bool[Array, " targets"],
) -> Float[Array, " 2"]:
    """Sums `compute_losses(target, masks[matches[target]])` over the valid targets.

    Valid targets must come first, so that chunks of padding can be skipped.
    """

    def compute_valid(target: Array, mask: Array) -> Array:
        return compute_losses(target, mask) * is_valid[target]

    @jax.checkpoint
    def compute_chunk(chunk: tuple[Array, Array]) -> Array:
        skip = lambda *_: jnp.zeros((TARGET_MULTIPLE, 2))  # noqa: E731
        return jax.lax.cond(is_valid[chunk[0][0]], jax.vmap(compute_valid), skip, *chunk)

    targets = jnp.arange(len(is_valid)).reshape(-1, TARGET_MULTIPLE)
    chunks = targets, masks[matches[targets] % len(masks)]
    return jax.lax.map(compute_chunk, chunks).sum(axis=(0, 1))
