"""The device mesh, and the sharding of batches and parameters."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ovs_jax.core import device
from ovs_jax.core.errors import check_integer
from ovs_jax.core.types import Array, Bool, PyTree, ndarray

BATCH = "batch"

_MIN_SHARDED_SIZE = 1024
"""Arrays with fewer elements are replicated."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """The options of `ovs_jax.load` that trade time for memory. No result depends on them."""

    shard_weights: bool = False
    micro_batch: int | None = None
    remat: bool = False

    def __post_init__(self) -> None:
        if self.micro_batch:
            check_integer("micro_batch", self.micro_batch, 1, 1024)

    def get_micro_batch_size(self, batch_size: int, mesh: Mesh) -> int:
        """Returns the samples per device and gradient computation. A CPU is fastest with 1."""
        per_device = -(-batch_size // mesh.size)
        return min(self.micro_batch or (1 if device.is_cpu() else per_device), per_device)


def make_mesh(devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Returns a one-axis mesh of `devices`, by default the local devices."""
    return Mesh(devices or jax.local_devices(), (BATCH,))


def make_global_mesh(local_mesh: Mesh) -> Mesh:
    """Returns a mesh of all devices in process order, or `local_mesh` for a single process."""
    devices = sorted(jax.devices(), key=lambda x: x.process_index)
    return local_mesh if jax.process_count() == 1 else make_mesh(devices)


def shard_params(tree: PyTree, mesh: Mesh, *, split: bool = False) -> PyTree:
    """Replicates `tree` or, with `split`, shards each array along its longest divisible axis."""

    def get_sharding(x: Array) -> NamedSharding:
        divisible_sizes = [size * (size % mesh.size == 0) for size in np.shape(x)]
        if not (split and np.size(x) >= _MIN_SHARDED_SIZE and any(divisible_sizes)):
            return NamedSharding(mesh, P())
        return NamedSharding(mesh, P(*[None] * int(np.argmax(divisible_sizes)), BATCH))

    if not mesh.is_multi_process:
        return jax.device_put(tree, jax.tree.map(get_sharding, tree))
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, get_sharding(x), x.__getitem__),
        fetch_to_host(tree),
    )


def fetch_to_host(tree: PyTree) -> PyTree:
    """Returns `tree` as NumPy arrays. If an array spans processes, all of them must call it."""

    def fetch_array(x: Array) -> ndarray:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            return multihost_utils.process_allgather(x, tiled=True)
        return np.asarray(x)

    return jax.tree.map(fetch_array, tree)


def shard_batch(tree: PyTree, mesh: Mesh) -> PyTree:
    """Shards the first axis over `mesh`. Each process passes the rows of its local devices."""
    sharding = NamedSharding(mesh, P(BATCH))
    if mesh.is_multi_process:
        return jax.make_array_from_process_local_data(sharding, tree)
    return jax.device_put(tree, sharding)


def get_local_indices(batch_size: int, mesh: Mesh, multiple: int = 1) -> range:
    """Returns this process's indices in a batch padded to a `multiple` of samples per device."""
    count = -(-batch_size // (mesh.size * multiple)) * multiple * len(mesh.local_devices)
    start = count * jax.process_index() * mesh.is_multi_process
    return range(start, start + count)


def stack_batch(
    samples: Sequence[PyTree], is_valid: Bool[ndarray, " batch"], mesh: Mesh
) -> tuple[PyTree, Bool[Array, " batch"]]:
    """Returns the sharded batch, padded with copies of the first sample, and `is_valid`."""
    padded = [*samples, *[samples[0]] * (len(is_valid) - len(samples))]
    return shard_batch((jax.tree.map(lambda *leaves: np.stack(leaves), *padded), is_valid), mesh)


def map_devices(
    function: Callable[[PyTree, PyTree], PyTree], mesh: Mesh, *, reduced: bool = False
) -> Callable[[PyTree, PyTree], PyTree]:
    """Maps `function(shared, batch)` over each device's shard of `batch`.

    Under `shard_map`, per-sample weights stay on their device; the automatic partitioner would
    gather their inputs. With `reduced`, `function` must return the same value on every device.
    """
    out_specs = P() if reduced else P(BATCH)
    return jax.shard_map(
        function, mesh=mesh, in_specs=(P(), P(BATCH)), out_specs=out_specs, check_vma=False
    )


def map_samples(
    function: Callable[[PyTree], PyTree],
    batch: PyTree,
    is_valid: Bool[Array, " batch"] | None = None,
) -> PyTree:
    """`vmap` for an expensive `function`. Results are arbitrary where `is_valid` is False.

    A CPU loops instead, which keeps one sample in its cache and skips the padding.
    """
    if len(jax.tree.leaves(batch)[0]) == 1:
        return jax.tree.map(lambda y: y[None], function(_get_first(batch)))
    if is_valid is None or not device.is_cpu():
        return jax.vmap(function)(batch)
    function = jax.jit(function)  # One trace serves both `eval_shape` and the branch.
    get_zeros = functools.partial(_create_zero_output, function)
    return jax.lax.map(lambda x: jax.lax.cond(x[0], function, get_zeros, x[1]), (is_valid, batch))


def sum_chunks(function: Callable[[PyTree], PyTree], batch: PyTree, size: int) -> PyTree:
    """Sums `function` over chunks of `size` samples, with the peak memory of one call."""
    if len(jax.tree.leaves(batch)[0]) == size:
        return function(batch)
    chunks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch)
    function = jax.jit(function)  # One trace serves both `eval_shape` and the loop.
    zeros = _create_zero_output(function, _get_first(chunks))
    return jax.lax.scan(
        lambda total, chunk: (jax.tree.map(jnp.add, total, function(chunk)), None), zeros, chunks
    )[0]


def _create_zero_output(function: Callable[[PyTree], PyTree], argument: PyTree) -> PyTree:
    return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, argument))


def _get_first(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], batch)
