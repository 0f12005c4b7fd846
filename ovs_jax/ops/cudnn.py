"""cuDNN's fused attention, with one bias for all heads under `vmap`."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ovs_jax.core import device
from ovs_jax.core.types import Array, Float
from ovs_jax.ops.batching import merge_batch_axes
from ovs_jax.ops.linear import ALIGNMENT

allow_cudnn = jax.make_user_context(True)
"""`with allow_cudnn(False):` traces a program that any CUDA installation can load."""

_MIN_LOGIT_COUNT = 2**14
"""Below this many logits per head, cuDNN saves no time and still takes a second to compile."""

_PADDING_BIAS = -1e9

type Attend = Callable[[Array, Array, Array, Array | None], Array]


def is_supported(query: Array, key: Array) -> bool:
    """Whether `attend` can run these inputs on the target platform. It compiles nothing."""
    if not (allow_cudnn.value and device.get_platform() == "cuda" and query.dtype == jnp.bfloat16):
        return False
    if len(query) * len(key) < _MIN_LOGIT_COUNT or not device.has_native_bfloat16_gpus():
        return False
    try:
        jax.eval_shape(functools.partial(_attend_batch, bias=None), query[None], *[key[None]] * 2)
    except (NotImplementedError, RuntimeError):  # The head size is unsupported, or cuDNN is absent.
        return False
    return True


def attend(
    query: Float[Array, "queries heads channels"],
    key: Float[Array, "tokens heads channels"],
    value: Float[Array, "tokens heads channels"],
    bias: Float[Array, "... queries tokens"] | None,
    reference: Attend,
) -> Float[Array, "queries heads channels"]:
    """`reference` computes the gradient if there is a `bias`, and the result off CUDA."""
    fused = functools.partial(_attend_fused, reference)
    return jax.lax.platform_dependent(query, key, value, bias, cuda=fused, default=reference)


def _attend_fused(
    reference: Attend, query: Array, key: Array, value: Array, bias: Array | None
) -> Array:
    if bias is None:
        return _attend_batch(query[None], key[None], value[None], None)[0]

    @jax.custom_vjp
    def attend_biased(query: Array, key: Array, value: Array, bias: Array) -> Array:
        padding = (0, -len(key) % ALIGNMENT)
        key, value = (jnp.pad(x, [padding, (0, 0), (0, 0)]) for x in (key, value))
        bias = bias.astype(query.dtype).reshape(-1, *bias.shape[-2:])
        bias = jnp.pad(bias, [(0, 0), (0, 0), padding], constant_values=_PADDING_BIAS)
        return _attend_biased_batch(query[None], key[None], value[None], bias[None])[0]

    attend_biased.defvjp(functools.partial(jax.vjp, reference), operator.call)
    return attend_biased(query, key, value, bias)


def _attend_batch(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
    return jax.nn.dot_product_attention(query, key, value, bias, implementation="cudnn")


# JAX's own batching rule requires a copy of the bias for each head.
_attend_biased_batch = merge_batch_axes(_attend_batch)
