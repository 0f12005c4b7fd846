"""Trains each decoder of the study once, with a tuned strength for each baseline."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.routing.source_densities import build_source_arrays
from ovs_jax.api.segmenter import Segmenter
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.types import Params
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.vocabulary import Vocabulary, normalize_name
from ovs_jax.experiments.common import load_or_create_domain
from ovs_jax.models.interface import TrainConfig, Weights
from ovs_jax.training import baselines
from ovs_jax.training.domain_builder import collect_embeddings
from ovs_jax.training.finetune import build_finetuned_domain
from ovs_jax.training.inputs.batches import WeightedDataSource
from ovs_jax.training.inputs.feature_cache import FeatureCache
from ovs_jax.training.inputs.splits import TrainValidationSplit
from ovs_jax.training.train_step import Regularizer
from ovs_jax.training.trainer import DivergenceError, train

_log = logging.getLogger(__name__)


class RunConfig(NamedTuple):
    """The training of one decoder.

    Attributes:
        method: "plain", "joint", "replay", "lwf", "ewc" or "prompts".
        domains: The datasets, trained together for "joint" and otherwise in sequence.
        seed: For the order of examples and the loss. The validation images and views are fixed.
        strength: The weight of the replay loss or of the regularizer. For "joint" and "prompts",
            the learning rate multiplier.
    """

    method: str
    domains: tuple[str, ...]
    seed: int
    strength: float = 1.0

    @property
    def name(self) -> str:
        return f"{self.method}_{'+'.join(self.domains)}_{self.seed}_{self.strength:g}"

    def get_previous(self) -> "RunConfig | None":
        """Returns the run that this one continues from, or None if it starts from the base."""
        is_first = self.method == "joint" or len(self.domains) == 1
        return None if is_first else self._replace(domains=self.domains[:-1])


class StudyTrainer:
    """Trains runs on demand, and saves each as a domain in `workdir`.

    Attributes:
        base: The study's base model, with all densities and embeddings of `config.source`.
        trials: The validation mIoU by method and strength.
    """

    def __init__(
        self, config: ConfigDict, workdir: Path, model: Segmenter, datasets: Mapping[str, Dataset]
    ) -> None:
        self.config, self._workdir, self._datasets = config, workdir, datasets
        self._engine = model.engine
        self.cache = FeatureCache(self._engine, workdir / "features", config.batch_size or None)
        self.trials: dict[str, dict[float, float]] = {}
        self.get_domain = functools.cache(self._load_or_train)
        self._get_split = functools.cache(self._create_split)
        self._get_fisher = functools.cache(self._compute_fisher)
        source = self._get_split(config.source)
        base = self._train_base(model.base, source) if config.base_steps else model.base
        densities = build_source_arrays(collect_embeddings(source.original_examples, source.text))
        self.base = dataclasses.replace(base, source=densities | base.source)

    def configure_run(self, method: str, domains: Sequence[str], seed: int) -> RunConfig:
        """Returns a run with the best strength for `method`, which the first call searches for."""
        if method != "plain" and method not in self.trials:
            names = self.config.domains if method == "joint" else self.config.domains[:1]
            trial = RunConfig(method, tuple(names), self.config.seeds[0])
            start, factor = self.config.strengths[method]
            score_fn = functools.partial(self._score_strength, trial)
            self.trials[method] = search_geometric_grid(score_fn, start, factor, self.config.trials)
        scores = self.trials.get(method, {1.0: 0.0})
        return RunConfig(method, tuple(domains), seed, max(scores, key=scores.__getitem__))

    def _score_strength(self, run: RunConfig, strength: float) -> float:
        try:
            return self.get_domain(run._replace(strength=strength)).report["miou_after"] or 0
        except DivergenceError:
            return 0

    def _create_split(self, name: str) -> TrainValidationSplit:
        views = self.config.source_views if name == self.config.source else self.config.views
        overrides = {"steps": self.config.steps, "batch_size": self.config.training_batch}
        overrides["views"] = views * self.cache.caches_views
        return TrainValidationSplit.create(self.cache, self._datasets[name], 0, **overrides)

    def _train_base(self, base: Checkpoint, source: TrainValidationSplit) -> Checkpoint:
        """Returns `base` with a decoder that is trained from scratch on `source` only."""
        engine, directory = self._engine, self._workdir / "training" / "base"
        initial = jax.jit(engine.family.initial_decoder)(jax.random.key(0), base.constants)
        base = dataclasses.replace(base, decoder=jax.device_get(initial), source={})
        recipe = dataclasses.replace(source.recipe, steps=self.config.base_steps)

        def train_domain() -> Domain:
            sources = [WeightedDataSource(source.examples, source.text, recipe.batch_size)]
            weights = Weights(engine.frozen, initial)
            result = train(engine, sources, weights, recipe, seed=0, output_directory=directory)
            return build_finetuned_domain(engine, base, source, result, 0, None)

        delta = load_or_create_domain(self._workdir / "domains" / "base", train_domain).delta
        decoder = jax.device_get(optax.tree.add(base.decoder, delta))
        return dataclasses.replace(base, decoder=decoder)

    def _load_or_train(self, run: RunConfig) -> Domain:
        directory = self._workdir / "domains" / run.name
        domain = load_or_create_domain(directory, lambda: self._train_run(run))
        delta = self._engine.shard_params(domain.delta)
        return dataclasses.replace(domain, name=run.domains[-1], delta=delta)

    def _get_weights(self, run: RunConfig | None) -> Weights:
        """Returns the weights after `run`, or the base weights for None."""
        decoder = self.get_domain(run).decoder(self.base) if run else self.base.decoder
        return Weights(self._engine.frozen, decoder)

    def _compute_fisher(self, run: RunConfig | None) -> Params:
        """Sums the Fisher information of the source and of each domain after its training."""
        split = self._get_split(run.domains[-1] if run else self.config.source)
        weights, sample_count = self._get_weights(run), self.config.fisher_samples
        fisher = baselines.compute_fisher_information(
            self._engine, split.training_examples, split.text, weights, sample_count
        )
        return optax.tree.add(fisher, self._get_fisher(run.get_previous())) if run else fisher

    def _make_regularizer(self, run: RunConfig, past: Sequence[str]) -> Regularizer | None:
        if run.method == "ewc":
            return baselines.Consolidation(run.strength, self._get_fisher(run.get_previous()))
        if run.method != "lwf":
            return None
        groups = (group for name in past for group in self._datasets[name].vocabulary.classes)
        vocabulary = Vocabulary.of({normalize_name(x[0]): x for x in groups}.values())
        text = self._engine.encode_vocabulary(vocabulary, exhaustive=True).text
        return baselines.Distillation(run.strength, text)

    def _make_inputs(
        self, run: RunConfig, splits: Sequence[TrainValidationSplit]
    ) -> tuple[list[WeightedDataSource], TrainConfig]:
        """Returns the data sources and the recipe of `run`. The last of `splits` is the new one."""
        *past, current = splits
        recipe = current.recipe
        sources = [WeightedDataSource(current.examples, current.text, recipe.batch_size)]
        if run.method == "joint":
            size, weight = -(-recipe.batch_size // len(splits)), 1 / len(splits)
            sources = [WeightedDataSource(x.examples, x.text, size, weight) for x in splits]
            recipe = dataclasses.replace(recipe, steps=sum(x.recipe.steps for x in splits[1:]))
        elif run.method == "replay":
            size, weight = max(recipe.batch_size // 2 // len(past), 1), run.strength / len(past)
            count = self.config.replayed
            for split in past:
                examples = baselines.select_replay_examples(
                    split.training_examples, count, run.seed
                )
                sources.append(WeightedDataSource(examples, split.text, size, weight))
        elif run.method == "prompts":
            recipe = dataclasses.replace(recipe, trained=self._engine.family.query_parameters)
        if run.method in ("joint", "prompts"):
            recipe = dataclasses.replace(recipe, learning_rate=recipe.learning_rate * run.strength)
        return sources, recipe

    def _train_run(self, run: RunConfig) -> Domain:
        _log.info("Training %s", run.name)
        previous_run = run.get_previous()
        previous = self.get_domain(previous_run) if previous_run else None
        # Prompt tuning and plain fine-tuning use no data of the source or of earlier domains.
        past = () if run.method in ("plain", "prompts") else (self.config.source, *run.domains[:-1])
        splits = list(map(self._get_split, (*past, run.domains[-1])))
        sources, recipe = self._make_inputs(run, splits)
        old_classes = previous.classes if previous and previous.delta else ()
        new_domains = run.domains if run.method == "joint" else run.domains[-1:]
        classes = old_classes + sum((self._datasets[x].vocabulary.classes for x in new_domains), ())
        validated = [x for x in splits if len(x.validation_dataset)]

        def score_decoder(decoder: Params, step: int) -> float:
            trained_classes = classes if step else old_classes
            return float(
                np.mean([x.compute_miou(self.cache, decoder, trained_classes) for x in validated])
            )

        result = train(
            self._engine,
            sources,
            self._get_weights(previous_run),
            recipe,
            seed=run.seed,
            score_fn=score_decoder if validated else None,
            output_directory=self._workdir / "training" / run.name,
            regularizer=self._make_regularizer(run, past),
        )
        split = splits[-1]._replace(recipe=recipe)
        domain = build_finetuned_domain(self._engine, self.base, split, result, run.seed, previous)
        return dataclasses.replace(domain, classes=classes)


def search_geometric_grid(
    score_fn: Callable[[float], float], start: float, factor: float, trials: int
) -> dict[float, float]:
    """Scores up to `trials` values of `start * factor**i`, until it finds a local maximum."""
    scores = {0: score_fn(start)}
    while len(scores) < trials:
        best = max(scores, key=scores.__getitem__)
        if not (untried := [i for i in (best + 1, best - 1) if i not in scores]):
            break
        scores[untried[0]] = score_fn(start * factor ** untried[0])
    return {start * factor**i: score for i, score in scores.items()}
