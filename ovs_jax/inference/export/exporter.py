"""Writes the directory that `serve.py` runs."""

import functools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax import export

from ovs_jax.core import device
from ovs_jax.core.distributed import sharding
from ovs_jax.core.errors import UserError, check_integer
from ovs_jax.core.files import atomic_directory, write_json
from ovs_jax.core.paths import check_writable_directory
from ovs_jax.core.progress import track_progress
from ovs_jax.core.tensors import write_tree
from ovs_jax.core.types import Array, PyTree
from ovs_jax.core.version import __version__
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.inference.engine import InferenceEngine, ProposalBatch
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.inference.predict_fn import ImageBatch, create_params, propose_images, resolve_platform
from ovs_jax.models.interface import Proposals
from ovs_jax.ops.cudnn import allow_cudnn
from ovs_jax.ops.resize import include_transposed_shapes
from ovs_jax.ops.segments import Size
from ovs_jax.postprocessing.interface import Task
from ovs_jax.postprocessing.rendering import render_step
from ovs_jax.postprocessing.windows import WindowLayout

_ACCELERATOR_BATCH_SIZE = 8


def check_export_directory(directory: Path) -> None:
    """Raises a `UserError` unless `directory` is empty or can be created."""
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise UserError(f"{directory} exists. Choose a new directory.")
    check_writable_directory(directory)


def export_model(
    directory: Path,
    engine: InferenceEngine,
    mixture: DecoderMixture,
    vocabulary: Vocabulary,
    *,
    model: str,
    domains: Sequence[str],
    exhaustive: bool,
    platform: str | None,
    batch_size: int | None,
) -> None:
    """Implements `Segmenter.export`. `model` and `domains` are the names for the metadata."""
    family, platform = engine.family, resolve_platform(platform)
    if not family.aspects:
        raise UserError("Cannot export with exact=True: each image size needs its own program.")
    if batch_size is None:
        batch_size = 1 if platform == "cpu" else _ACCELERATOR_BATCH_SIZE
    check_integer("batch_size", batch_size, 1, 1024)
    check_export_directory(directory)
    params = create_params(engine, mixture, vocabulary, exhaustive=exhaustive)
    leaves, tree = jax.tree.flatten(sharding.fetch_to_host(params))
    sizes = {shape: family.size_for(*shape) for shape in include_transposed_shapes(family.aspects)}

    # By default a program records its callers' file paths, which reveal the user's directories.
    with (
        device.override_jax_config(jax_traceback_in_locations_limit=0),
        atomic_directory(directory) as staging,
        device.target(platform),
        allow_cudnn(False),
    ):
        unique_sizes = list(dict.fromkeys(sizes.values()))
        programs = {
            size: _write_programs(staging, engine, leaves, tree, (int(batch_size), *size, 3))
            for size in track_progress(unique_sizes, "Exporting", len(unique_sizes))
        }
        write_tree(staging / "weights.safetensors", {str(i): x for i, x in enumerate(leaves)})
        shutil.copyfile(Path(__file__).with_name("serve.py"), staging / "serve.py")
        metadata = {
            "ovs_jax": __version__,
            "jax": jax.__version__,
            "model": model,
            "dtype": family.options.dtype,
            "platform": platform,
            "classes": vocabulary.names,
            "domains": list(domains),
            "tasks": family.tasks,
            "batch_size": int(batch_size),
            "compiler_options": device.get_compiler_options(platform),
            "resampling": dict(family.resampling),
            "canvases": [
                {"aspect": rows / cols, "size": size} | programs[size]
                for (rows, cols), size in sizes.items()
            ],
        }
        write_json(staging / "export.json", metadata)


def _write_programs(
    directory: Path,
    engine: InferenceEngine,
    leaves: list[Array],
    tree: jax.tree_util.PyTreeDef,
    batch_shape: tuple[int, ...],
) -> dict[str, PyTree]:
    """Writes the programs for one canvas size, and returns their metadata.

    They take and return built-in containers, since this package's types are absent when serving.
    """
    size: Size = batch_shape[1], batch_shape[2]
    canvas_shape = engine.family.prepare(np.zeros((*size, 3), np.uint8), size).shape[:2]
    layout = WindowLayout.create((canvas_shape[0], canvas_shape[1]), engine.family.rules.kernel)

    def write_program(name: str, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        exported = export.export(jax.jit(function), platforms=[device.get_platform()])(*arguments)
        (directory / f"{size[0]}x{size[1]}.{name}.jaxexport").write_bytes(exported.serialize())
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in exported.out_avals]
        return jax.tree.unflatten(exported.out_tree, shapes)

    def propose(leaves: list[Array], images: ImageBatch) -> PyTree:
        batch, _ = propose_images(engine, tree.unflatten(leaves), images, size)
        return batch.proposals._asdict(), batch[1:]

    def select(task: str, leaves: list[Array], proposals: PyTree) -> PyTree:
        batch = ProposalBatch(Proposals(**proposals[0]), *proposals[1])
        return engine.select_step(Task(task), tree.unflatten(leaves), batch)

    def render(task: str, leaves: list[Array], proposals: PyTree, *inputs: Array) -> PyTree:
        sizes, first_window, statistics = inputs
        candidates, weights = select(task, leaves, proposals)
        batch = candidates, sizes, statistics
        windows, statistics, table = render_step(layout, first_window, batch)
        return {"windows": windows, "statistics": statistics, "weights": weights} | table._asdict()

    images = jax.ShapeDtypeStruct(batch_shape, np.uint8)
    proposals = write_program("network", propose, leaves, images)
    sizes, statistics_shapes = np.zeros((batch_shape[0], 2), np.int32), {}
    for task in engine.family.tasks:
        candidates, _ = jax.eval_shape(functools.partial(select, task), leaves, proposals)
        shape = statistics_shapes[task] = batch_shape[0], *candidates.get_statistics_shape()
        inputs = leaves, proposals, sizes, np.int32(0), np.zeros(shape, np.float32)
        write_program(task, functools.partial(render, task), *inputs)
    return {
        "window_shape": layout.window_shape,
        "window_count": layout.window_count,
        "statistics_shapes": statistics_shapes,
    }
