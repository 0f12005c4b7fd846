"""Fits routing densities to a base model's training data."""

from pathlib import Path

from ovs_jax.adaptation.routing.source_densities import save_source
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.distributed import processes
from ovs_jax.core.errors import UserError, check_integer
from ovs_jax.core.ownership import OutputKind, check_replaceable
from ovs_jax.data.checks import check_dataset
from ovs_jax.data.dataset import Dataset
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.training.domain_builder import collect_embeddings, create_no_labels_error
from ovs_jax.training.inputs.examples import embed_dataset


def check_source_path(path: Path, *, overwrite: bool) -> None:
    """Raises a `UserError` unless `path` is new or, with `overwrite`, an earlier source file."""
    check_replaceable([path], OutputKind.SOURCE)
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists. Choose a new file, or replace it with --overwrite.")


def fit_source(
    engine: InferenceEngine,
    base: Checkpoint,
    dataset: Dataset,
    path: Path,
    image_count: int,
    batch_size: int | None,
    overwrite: bool,
) -> None:
    """Implements `Segmenter.fit_source`."""
    batch_size = engine.get_batch_size(batch_size)
    check_integer("images", image_count, 1, 10**8)
    check_source_path(path, overwrite=overwrite)
    dataset = check_dataset(dataset.draw(image_count, seed=0))
    text = engine.encode_vocabulary(dataset.vocabulary, exhaustive=True).text
    embeddings = collect_embeddings(embed_dataset(engine, dataset, batch_size), text)
    if not len(embeddings.text):
        raise create_no_labels_error(dataset)
    processes.run_on_primary_host(lambda: save_source(path, embeddings, base))
