"""The layers of all model families. They take one sample with channels last; `vmap` batches them.

Weights have PyTorch's [out, in] layout, so loading transposes nothing. Products run in `dtype`;
norm statistics and softmaxes are float32. A residual stream keeps its initial dtype.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ovs_jax.core.types import Array, DTypeLike, Float, Params
from ovs_jax.ops.attention import attention
from ovs_jax.ops.blocks import Affine, Layer, add_residual, apply_mlp
from ovs_jax.ops.convolution import convolve, convolve_depthwise
from ovs_jax.ops.linear import add
from ovs_jax.ops.normalization import normalize_channels
from ovs_jax.ops.resize import gather_neighbours

unit_normal = nn.initializers.normal(1.0)
small_normal = nn.initializers.normal(0.02)
_lecun_normal = nn.initializers.lecun_normal(in_axis=1, out_axis=0)

MASKED_LOGIT = -1e9
"""A logit or attention bias whose softmax weight is exactly 0."""


def apply_module(module: nn.Module, params: Params, *inputs: Any, **options: Any) -> Any:
    return module.apply({"params": params}, *inputs, **options)


def init_module(module: nn.Module, key: Array, *inputs: Any) -> tuple[Any, Params]:
    """Returns the module's output for `inputs`, and its initial parameters."""
    output, variables = module.init_with_output(jnp.asarray(key), *inputs)
    return output, dict(variables["params"])


def gelu_tanh(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=True)


def gelu_erf(x: Array) -> Array:
    """Exact GELU, by `erf` as in PyTorch. bfloat16 uses the fusable tanh form, within 5e-4."""
    return gelu_tanh(x) if x.dtype == jnp.bfloat16 else 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


class Linear(nn.Module):
    """An affine map of the last axis. `gain` scales the initial weights."""

    features: int
    dtype: DTypeLike = jnp.float32
    gain: float = 1.0
    use_bias: bool = True

    @nn.compact
    def get_affine(self, channels: int) -> Affine:
        initializer = nn.initializers.normal(self.gain * channels**-0.5)
        weight = self.param("weight", initializer, (self.features, channels))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else 0.0
        return Affine(weight.astype(self.dtype), bias)

    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... features"]:
        return self.get_affine(x.shape[-1])(x, self.dtype)


class Norm(nn.Module):
    """LayerNorm or, with `groups`, GroupNorm. The defaults are PyTorch's."""

    epsilon: float = 1e-5
    groups: int | None = None
    scale_name: str = "weight"

    @nn.compact
    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        scale = self.param(self.scale_name, nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return normalize_channels(x, scale, bias, self.epsilon, self.groups)


class LayerNorm(Norm):
    """`Norm` with Flax's defaults."""

    epsilon: float = 1e-6
    scale_name: str = "scale"


class Conv(nn.Module):
    """A convolution. With `groups`, a GroupNorm replaces its bias."""

    features: int
    size: int = 1
    stride: int = 1
    padding: int = 0
    dtype: DTypeLike = jnp.float32
    use_bias: bool = True
    groups: int | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "rows cols channels"]) -> Float[Array, "_ _ features"]:
        shape = self.features, x.shape[-1], self.size, self.size
        weight = self.param("weight", _lecun_normal, shape)
        y = convolve(x, weight, self.stride, self.padding, self.dtype)
        if self.groups:
            return Norm(groups=self.groups, name="norm")(y)
        return add(y, self.param("bias", nn.initializers.zeros, shape[:1])) if self.use_bias else y


class DepthwiseConv(nn.Module):
    size: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "rows cols channels"]) -> Float[Array, "rows cols channels"]:
        shape = x.shape[-1], 1, self.size, self.size
        y = convolve_depthwise(x, self.param("weight", _lecun_normal, shape))
        return add(y, self.param("bias", nn.initializers.zeros, shape[:1])) if self.use_bias else y


class Conv3x3(nn.Module):
    """A zero-padded convolution as a matrix product, which stays fast with per-sample weights."""

    features: int
    dtype: DTypeLike = jnp.float32
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: Float[Array, "rows cols channels"]) -> Float[Array, "rows cols features"]:
        patches = gather_neighbours(x).reshape(*x.shape[:2], -1)
        return Linear(self.features, self.dtype, self.gain, name="taps")(patches)


def mlp(
    x: Float[Array, "... channels"],
    hidden: int,
    activation: Layer,
    dtype: DTypeLike,
    names: Sequence[str] = ("mlp.fc1", "mlp.fc2"),
    scale: Float[Array, " channels"] | None = None,
) -> Float[Array, "... channels"]:
    """Applies two linear layers, created in the calling module, and multiplies by `scale`."""
    up = Linear(hidden, dtype, name=names[0]).get_affine(x.shape[-1])
    down = Linear(x.shape[-1], dtype, name=names[1]).get_affine(hidden)
    if scale is None:
        return apply_mlp(x, up, down, activation)
    if x.dtype == jnp.float32:
        return apply_mlp(x, up, down, activation) * scale
    # Folding `scale` into the weights lets the residual addition fuse into the product.
    scaled = Affine((scale[:, None] * down.weight).astype(dtype), scale * down.bias)
    return apply_mlp(x, up, scaled, activation)


def feed_forward(x: Array, hidden: int, dtype: DTypeLike, prefix: str, norm_name: str) -> Array:
    """Applies the ReLU MLP sublayer of a post-norm transformer, created in the calling module."""
    y = mlp(x, hidden, nn.relu, dtype, (f"{prefix}.linear1", f"{prefix}.linear2"))
    return add_residual(x, y, Norm(name=f"{prefix}.{norm_name}"))


class Mlp(nn.Module):
    """`mlp` in its own parameter scope."""

    hidden: int
    activation: Layer
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        return mlp(x, self.hidden, self.activation, self.dtype, ("up", "down"))


class MlpHead(nn.Module):
    """A three-layer ReLU MLP. `pointwise` stores the layers as 1x1 convolutions."""

    hidden: int
    features: int
    dtype: DTypeLike = jnp.float32
    pointwise: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... features"]:
        layer = Conv if self.pointwise else Linear
        for i, features in enumerate((self.hidden, self.hidden, self.features)):
            x = layer(features, dtype=self.dtype, name=f"layers.{i}")(nn.relu(x) if i else x)
        return x


class Attention(nn.Module):
    """Multi-head attention. The default parameter names are PyTorch's.

    Attributes:
        qkv_prefix: The name prefix of the stacked input projections, or None for three layers.
        output_name: The name of the output projection.
    """

    heads: int
    dtype: DTypeLike = jnp.float32
    qkv_prefix: str | None = "in_proj_"
    output_name: str = "out_proj"

    @nn.compact
    def __call__(
        self, query: Array, key: Array, value: Array, bias: Array | None = None
    ) -> Float[Array, "queries channels"]:
        width, dtype = query.shape[-1], self.dtype
        projections: Iterator[Affine]
        if self.qkv_prefix is None:
            names = "query", "key", "value"
            projections = (Linear(width, dtype, name=name).get_affine(width) for name in names)
        else:
            weights = self.param(f"{self.qkv_prefix}weight", _lecun_normal, (3 * width, width))
            biases = self.param(f"{self.qkv_prefix}bias", nn.initializers.zeros, (3 * width,))
            projections = map(Affine, jnp.split(weights, 3), jnp.split(biases, 3))
        query, key, value = (
            project(x, dtype).reshape(len(x), self.heads, -1)
            for project, x in zip(projections, (query, key, value), strict=True)
        )
        output = attention(query, key, value, dtype, bias).reshape(-1, width)
        return Linear(width, dtype, name=self.output_name)(output)


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """A pre-norm transformer of `depth` blocks with `width` channels, and `hidden` in each MLP.

    With `layer_scale`, each residual branch ends in a learned per-channel scale.
    """

    width: int
    depth: int
    heads: int
    hidden: int
    activation: Layer = gelu_tanh
    epsilon: float = 1e-6
    layer_scale: bool = False


class BlockNames(NamedTuple):
    """A checkpoint format's parameter names for a `Block`. `mlp=None` selects a nested `Mlp`."""

    attention: str
    qkv_prefix: str | None
    output: str
    norms: tuple[str, str]
    norm_scale: str
    mlp: tuple[str, str] | None


FLAX = BlockNames("attention", None, "out", ("attention_norm", "mlp_norm"), "scale", None)
TIMM = BlockNames("attn", "qkv.", "proj", ("norm1", "norm2"), "weight", ("mlp.fc1", "mlp.fc2"))
CLIP = BlockNames(
    "attn", "in_proj_", "out_proj", ("ln_1", "ln_2"), "weight", ("mlp.c_fc", "mlp.c_proj")
)


class Block(nn.Module):
    """A pre-norm transformer block. The tokens `x` attend to themselves and to `context`."""

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32
    names: BlockNames = FLAX

    @nn.compact
    def __call__(
        self, x: Array, bias: Array | None = None, context: Array | None = None
    ) -> Float[Array, "tokens channels"]:
        config, dtype, names = self.config, self.dtype, self.names
        norms = [Norm(config.epsilon, scale_name=names.norm_scale, name=n) for n in names.norms]

        def add_branch(x: Array, y: Array, scale_name: str) -> Array:
            if config.layer_scale:
                y *= self.param(scale_name, nn.initializers.ones, (config.width,))
            return add_residual(x, y)

        y = norms[0](x if context is None else jnp.concat([x, context.astype(x.dtype)]))
        attend = Attention(
            config.heads, dtype, names.qkv_prefix, names.output, name=names.attention
        )
        x = add_branch(x, attend(y[: len(x)], y, y, bias), "attention_scale")
        if names.mlp:
            y = mlp(norms[1](x), config.hidden, config.activation, dtype, names.mlp)
        else:
            y = Mlp(config.hidden, config.activation, dtype, name="mlp")(norms[1](x))
        return add_branch(x, y, "mlp_scale")


class Transformer(nn.Module):
    """A stack of blocks. Returns each block's output, without a final norm."""

    config: TransformerConfig
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "tokens channels"]) -> list[Float[Array, "tokens channels"]]:
        block = Block(self.config, self.dtype, parent=None)
        # All blocks share this jitted function, so only one is traced.
        apply = jax.jit(lambda params, x: apply_module(block, params, x))
        outputs = []
        for i in range(self.config.depth):
            if self.is_initializing():
                x = Block(self.config, self.dtype, name=f"block_{i}")(x)
            else:
                x = apply(self.get_variable("params", f"block_{i}"), x)
            outputs.append(x)
        return outputs
