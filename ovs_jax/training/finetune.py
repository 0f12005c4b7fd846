"""Fits a domain's decoder delta by gradient descent."""

import dataclasses
import logging
from pathlib import Path

import jax
import numpy as np

from ovs_jax.adaptation.domain import Domain
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.errors import check_integer
from ovs_jax.core.types import Params
from ovs_jax.data.dataset import Dataset
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Weights
from ovs_jax.training.domain_builder import build_domain, collect_embeddings
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.feature_cache import FeatureCache
from ovs_jax.training.inputs.splits import TrainValidationSplit
from ovs_jax.training.trainer import TrainResult, train

_log = logging.getLogger(__name__)


def finetune(
    cache: FeatureCache,
    base: Checkpoint,
    dataset: Dataset,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    on: Domain | None = None,
    output_directory: Path | None = None,
) -> Domain:
    """Implements `Segmenter.finetune`. Checkpoints and scalars go to `output_directory`."""
    check_integer("seed", seed, 0, 2**32 - 1)
    if steps is not None:
        check_integer("steps", steps, 1, 10**8)
    if on:
        on.check_base(base)
        if on.projection:
            _log.warning("Dropping the projection of %r, which fits only the old decoder.", on.name)
    engine = cache.engine
    split = TrainValidationSplit.create(cache, dataset, seed, steps=steps, batch_size=batch_size)
    previous_classes = on.classes if on and on.delta else ()

    def compute_score(decoder: Params, step: int) -> float:
        new_classes = dataset.vocabulary.classes if step else ()
        return split.compute_miou(cache, decoder, previous_classes + new_classes)

    result = train(
        engine,
        [WeightedDataSource(split.examples, split.text, split.recipe.batch_size)],
        Weights(engine.frozen, on.decoder(base) if on else base.decoder),
        split.recipe,
        seed=seed,
        score_fn=compute_score if len(split.validation_dataset) else None,
        output_directory=output_directory,
    )
    return build_finetuned_domain(engine, base, split, result, seed, on)


def build_finetuned_domain(
    engine: InferenceEngine,
    base: Checkpoint,
    split: TrainValidationSplit,
    result: TrainResult,
    seed: int,
    on: Domain | None,
) -> Domain:
    """Returns the domain of a run that started from `on`, or from `base` if `on` is None."""
    report = {
        "method": "finetune",
        "images": len(split.training_examples),
        "left_out": len(split.validation_dataset),
        "steps": int(split.recipe.steps),
        "best_step": result.step,
        "miou_before": result.initial_score,
        "miou_after": result.best_score,
        "seed": int(seed),
    }
    embeddings = collect_embeddings(split.original_examples, split.text)
    domain = build_domain(engine, base, split.dataset, embeddings, report, on)
    if on and on.delta:
        return dataclasses.replace(domain, delta=jax.tree.map(np.add, on.delta, result.delta))
    return dataclasses.replace(domain, delta=result.delta if result.step else None)
