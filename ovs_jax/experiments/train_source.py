"""Trains a base model's decoder from scratch, and fits its source densities."""

import logging
from pathlib import Path

import jax
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from ovs_jax.adaptation.routing.density import Densities
from ovs_jax.api.loading import create_options
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.distributed import processes, sharding
from ovs_jax.core.errors import UserError
from ovs_jax.data.dataset import Dataset, merge_vocabularies
from ovs_jax.experiments.common import open_run, open_split
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Family, TrainConfig, Weights
from ovs_jax.models.presets import PRESETS, Preset, resolve_preset
from ovs_jax.models.text.encoder import TextEncoder
from ovs_jax.training.domain_builder import collect_embeddings
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.feature_cache import FeatureCache
from ovs_jax.training.trainer import train

_log = logging.getLogger(__name__)


def run(config: ConfigDict, workdir: Path) -> Path:
    """Writes `checkpoint.safetensors`, for `load(checkpoint=...)`, and returns its path."""
    if not len(config.sets) == len(config.views) == len(config.repeats):
        raise UserError("config.views and config.repeats must have the length of config.sets.")
    name = resolve_preset(config.model)
    if not isinstance(preset := PRESETS[name], Preset):
        raise UserError(f"{name} has a published decoder. Fine-tune it with `ovs finetune`.")
    family = preset.build(create_options(config.dtype or None))
    splits = {x: open_split(config, x, "train") for x in config.sets}
    path = workdir / "checkpoint.safetensors"
    with open_run(config, workdir, {"model": name, "dtype": family.options.dtype}, splits, {}):
        if not processes.run_on_primary_host(path.exists):
            datasets = merge_vocabularies([splits[x] for x in config.sets])
            checkpoint = _train_decoder(config, workdir, name, family, datasets)
            processes.run_on_primary_host(lambda: checkpoint.save(path))
        processes.run_on_primary_host(lambda: print(f"The checkpoint is {path}"))
    return path


def _train_decoder(
    config: ConfigDict, workdir: Path, preset_name: str, family: Family, datasets: list[Dataset]
) -> Checkpoint:
    text = TextEncoder(family)(datasets[0].vocabulary, exhaustive=False)
    constants, layout = family.constants(text), sharding.Layout(**config.get("layout", {}))
    engine = InferenceEngine(family, family.load_frozen(constants), sharding.make_mesh(), layout)
    recipe, seed = TrainConfig(**config.recipe, views=max(config.views)), config.seed
    cache, originals, examples = FeatureCache(engine, workdir / "features"), [], []
    for dataset, views, repeats in zip(datasets, config.views, config.repeats, strict=True):
        _log.info("Encoding %d views of %s", views, dataset.name)
        originals += (unaugmented := cache.add(dataset))
        augmented = cache.add(dataset, range(1, views), zoom=recipe.zoom, seed=seed)
        examples += repeats * (unaugmented + augmented)

    initial = jax.jit(family.initial_decoder)(jax.random.key(seed), constants)
    sources = [WeightedDataSource(examples, text, recipe.batch_size)]
    weights, directory = Weights(engine.frozen, initial), workdir / "training"
    delta = train(engine, sources, weights, recipe, seed=seed, output_directory=directory).delta
    params = flatten_dict(optax.apply_updates(initial, delta))
    decoder = unflatten_dict(params | flatten_dict(config.final_values.to_dict()))
    densities = Densities.fit(collect_embeddings(originals, text))
    return Checkpoint(preset_name, decoder, constants, densities.to_arrays())
