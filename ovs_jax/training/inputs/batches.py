"""Training batches: streamed from the host, or stacked from examples resident on the devices."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ovs_jax.core.distributed import sharding
from ovs_jax.core.types import Array, Bool, PyTree
from ovs_jax.data.pipeline import create_shuffled_batches, read_in_threads
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.models.interface import Encoded, PaddedImage
from ovs_jax.training.inputs.examples import Example

_RESIDENT_MEMORY_FRACTION = 0.25
"""Of a device's free memory. The rest is for the step's activations and for validation."""

_PREFETCH_STEPS = 2
_MAX_STACK_PROGRAMS = 16

Batch = tuple[tuple[PaddedImage | Encoded, PyTree], Bool[Array, " batch"]]
"""Inputs with their targets, and a mask that is false for padding."""


class WeightedDataSource(NamedTuple):
    """A dataset that adds `weight` times the mean loss of `batch_size` samples to every step."""

    examples: Sequence[Example]  # A repeated example is sampled more often.
    text: TextEmbeddings
    batch_size: int
    weight: float = 1.0


def get_resident_budget(devices: Sequence[jax.Device]) -> int:
    """Returns the bytes per device for resident examples: 0 on a CPU, which reports no limit."""
    stats = [device.memory_stats() or {} for device in devices]
    free_bytes = min(x.get("bytes_limit", 0) - x.get("bytes_in_use", 0) for x in stats)
    return max(int(free_bytes * _RESIDENT_MEMORY_FRACTION), 0)


class BatchLoader:
    """Loads each step's batch of each data source, as a function of `seed` and the step index.

    A process reads only the samples of its own devices. If a source's examples are cached and fit
    `get_resident_budget`, each stays on those devices after its first use. Other sources are read
    and transferred at every step. The batches are identical either way.

    Earlier `sources` have priority for device memory. A device's part of a source's batch is
    padded to a multiple of that source's entry of `micro_batch_sizes`.
    """

    def __init__(
        self,
        sources: Sequence[WeightedDataSource],
        mesh: Mesh,
        micro_batch_sizes: Sequence[int],
        *,
        step_count: int,
        seed: int,
    ) -> None:
        self._step_count = step_count
        self._readers: list[_StreamingReader] = []
        budget = get_resident_budget(mesh.local_devices)
        for index, source in enumerate(sources):
            reader_type: Callable[..., _StreamingReader] = _StreamingReader
            is_cached = all(example.is_cached for example in source.examples)
            if budget and is_cached and (size := _count_bytes(source.examples)) <= budget:
                reader_type, budget = _ResidentReader, budget - size
            self._readers.append(
                reader_type(source, index, mesh, micro_batch_sizes[index], step_count, seed)
            )

    def load_step(self, step_index: int) -> list[Batch]:
        """Returns the batches of one step, without prefetching."""
        return self._assemble_step(self._read_step(step_index))

    def iterate_steps(self, start_index: int = 0) -> Iterator[list[Batch]]:
        """Yields the batches of each step from `start_index` on, which threads prefetch."""
        indices = range(start_index, self._step_count)
        # Only the caller's thread launches programs, so all devices run them in the same order.
        for parts in read_in_threads(self._read_step, indices, ahead=_PREFETCH_STEPS):
            yield self._assemble_step(parts)

    def _read_step(self, step_index: int) -> list[PyTree]:
        return [reader.read_step(step_index) for reader in self._readers]

    def _assemble_step(self, parts: Sequence[PyTree]) -> list[Batch]:
        return [x.assemble_batch(part) for x, part in zip(self._readers, parts, strict=True)]


class _StreamingReader:
    """Reads one source's samples, stacks them on the host and transfers the batch."""

    def __init__(
        self,
        source: WeightedDataSource,
        source_index: int,
        mesh: Mesh,
        micro_batch_size: int,
        step_count: int,
        seed: int,
    ) -> None:
        self._examples, self._source_index = source.examples, source_index
        self._mesh, self._seed = mesh, seed
        shapes = [example.shape for example in source.examples]
        self._order = create_shuffled_batches(shapes, source.batch_size, step_count, seed)
        local_rows = np.array(sharding.get_local_indices(source.batch_size, mesh, micro_batch_size))
        self._is_valid = local_rows < source.batch_size
        # A process whose rows are all padding still needs a sample of the right shape.
        self._rows = local_rows[self._is_valid].tolist() or [0]

    def read_step(self, step_index: int) -> PyTree:
        """Does the I/O of a step. It is thread-safe."""
        _, indices = self._order[step_index]
        samples = [
            self._examples[indices[row]].read(
                np.random.default_rng([self._seed, step_index, row, self._source_index])
            )
            for row in self._rows
        ]
        return sharding.stack_batch(samples, self._is_valid, self._mesh)

    def assemble_batch(self, part: PyTree) -> Batch:
        """Returns the batch for a result of `read_step`."""
        return part


class _ResidentReader(_StreamingReader):
    """Replicates each example on the local devices once, and stacks a batch there in one call.

    Examples are separate arrays and not rows of a table, so the program does not depend on their
    number, a step transfers no indices, and training starts before all of them are read.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._local_mesh = sharding.make_mesh(self._mesh.local_devices)
        self._device_mask = sharding.shard_batch(self._is_valid, self._mesh)
        self._samples: dict[Hashable, PyTree] = {}

    def read_step(self, step_index: int) -> list[PyTree]:
        _, indices = self._order[step_index]
        examples = [self._examples[indices[row]] for row in self._rows]
        for example in examples:
            if example.read not in self._samples:
                self._samples[example.read] = sharding.shard_params(
                    _read_cached(example), self._local_mesh
                )
        return [self._samples[example.read] for example in examples]

    def assemble_batch(self, part: list[PyTree]) -> Batch:
        samples = part + part[:1] * (len(self._is_valid) - len(part))
        shapes = tuple(x.shape for x in jax.tree.leaves(samples[0]))
        batch = _get_stack_program(self._local_mesh, (len(samples), shapes))(samples)
        if self._mesh.is_multi_process:
            batch = jax.tree.map(self._make_global_array, batch)
        return batch, self._device_mask

    def _make_global_array(self, local: jax.Array) -> jax.Array:
        return jax.make_array_from_single_device_arrays(
            (len(self._device_mask), *local.shape[1:]),
            self._device_mask.sharding,
            [shard.data for shard in local.addressable_shards],
        )


def _read_cached(example: Example) -> PyTree:
    return example.read(np.random.default_rng(0))


def _count_bytes(examples: Sequence[Example]) -> int:
    """Returns the size of the distinct cached `examples`. It reads one of each shape."""
    distinct = {example.read: example for example in examples}.values()
    sizes = {
        shape: sum(np.asarray(x).nbytes for x in jax.tree.leaves(_read_cached(example)))
        for shape, example in {example.shape: example for example in distinct}.items()
    }
    return sum(sizes[example.shape] for example in distinct)


@functools.lru_cache(_MAX_STACK_PROGRAMS)
def _get_stack_program(mesh: Mesh, shapes: Hashable) -> Callable[[list[PyTree]], PyTree]:
    """Returns a new jitted function for each `shapes`, so that eviction releases its program."""

    def stack_samples(samples: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *samples)

    return jax.jit(stack_samples, out_shardings=NamedSharding(mesh, PartitionSpec(sharding.BATCH)))
