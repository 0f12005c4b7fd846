"""The target platform, its compiler options, and device capabilities.

The fastest form of an operation differs between CPUs and accelerators. `ops/` selects it at trace
time, from `target` or else the default backend.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp

from ovs_jax.core.types import DTypeLike

target = jax.make_user_context(None)
"""`with target("cuda"):` traces for that platform instead of the default backend."""

rematerializing = jax.make_user_context(False)
"""`with rematerializing(True):` applies `jax.checkpoint` to `allow_rematerialization` functions."""

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_prefer_vector_width": 512,
        "xla_disable_hlo_passes": "cse_barrier_expander",  # It removes barriers before fusion.
    },
    # cuBLAS then fuses each bias and activation into its matmul, and autotuning is shorter.
    "cuda": {"xla_gpu_enable_triton_gemm": False},
}

_MAX_THREAD_COUNT = 16


def get_platform() -> str:
    """Returns the platform that is being traced for: "cpu", "cuda", "rocm" or "tpu"."""
    return target.value or jax.export.default_export_platform()


def is_cpu() -> bool:
    return get_platform() == "cpu"


def get_activation_dtype(dtype: DTypeLike) -> jnp.dtype:
    """Returns the dtype in which a model of compute type `dtype` stores its activations.

    An accelerator is limited by memory traffic. A CPU has no 16-bit elementwise arithmetic.
    """
    return jnp.dtype(jnp.float32 if is_cpu() else dtype)


def get_host_thread_count() -> int:
    """Returns the thread count of each host stage: 1 on a CPU, where the model needs the cores."""
    return 1 if is_cpu() else min(os.cpu_count() or 1, _MAX_THREAD_COUNT)


@contextlib.contextmanager
def override_jax_config(**settings: object) -> Iterator[None]:
    """Sets JAX config options in all threads for the duration of the context."""
    previous = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in previous.items():
            jax.config.update(name, value)


def disable_optimizations() -> contextlib.AbstractContextManager[None]:
    """Halves compile time and slows every operation except matmuls. Use it for very small runs."""
    return override_jax_config(jax_disable_most_optimizations=True)


def get_compiler_options(platform: str | None = None) -> dict[str, Any] | None:
    """Returns the XLA options that this package compiles with, for `jax.jit(compiler_options=)`.

    Args:
        platform: "cpu", "cuda" or "tpu"; by default, the default backend.
    """
    options = _COMPILER_OPTIONS.get(platform or jax.export.default_export_platform())
    return options and dict(options)


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit` with `get_compiler_options()`. The result cannot be called inside another `jit`."""
    return jax.jit(function, compiler_options=get_compiler_options(), **options)


def get_memory_limit(device: jax.Device) -> int | None:
    """Returns the bytes that JAX may allocate on an accelerator, or None on a CPU."""
    return (device.memory_stats() or {}).get("bytes_limit")


def allow_rematerialization[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Marks a pure function whose large intermediates may be recomputed in the backward pass."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        bound = functools.partial(function, *arguments, **options)
        return jax.checkpoint(bound)() if rematerializing.value else bound()

    return call


@functools.cache
def read_cpu_features() -> frozenset[str]:
    """Returns the CPU flags that Linux lists, or an empty set on other systems."""
    lines = path.read_text().splitlines() if (path := Path("/proc/cpuinfo")).exists() else []
    return frozenset(next((x.split() for x in lines if x.startswith(("flags", "Features"))), ()))


def get_fastest_dtype(device: jax.Device) -> str:
    """Returns "bfloat16" if `device` multiplies it natively, and "float32" otherwise."""
    if device.platform == "cpu":
        is_native = bool({"avx512_bf16", "amx_bf16"} & read_cpu_features())
    else:  # NVIDIA GPUs support it from compute capability 8 (Ampere).
        generation = str(getattr(device, "compute_capability", "")).partition(".")[0]
        is_native = not generation.isdigit() or int(generation) >= 8
    return "bfloat16" if is_native else "float32"


def has_native_bfloat16_gpus() -> bool:
    """Returns whether every local GPU supports bfloat16. It is True without GPUs."""
    gpus = (device for device in jax.local_devices() if device.platform == "gpu")
    return all(get_fastest_dtype(gpu) == "bfloat16" for gpu in gpus)
