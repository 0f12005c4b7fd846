"""The rows of each of the study's tables."""

import dataclasses
from collections.abc import Sequence

from ovs_jax.adaptation.compression import METHODS
from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.routing.routers import PaperRouting
from ovs_jax.core.types import Params
from ovs_jax.experiments.rows import BASE, DEFAULT, PAPER, Row, RowFactory
from ovs_jax.experiments.study.trainer import StudyTrainer
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.inference.shared_mixtures import ProposalEnsemble

_BASELINES = {"joint": "joint training", "replay": "replay", "lwf": "LwF", "ewc": "EWC"}
_ABLATIONS = {
    DEFAULT: None,
    PAPER: PaperRouting(),
    "image only": PaperRouting(text=False),
    "text only": PaperRouting(image=False),
    "k-means": PaperRouting(density="kmeans"),
    "kernel density": PaperRouting(density="kernel"),
    "argmax": PaperRouting(decision="argmax"),
}


class TableBuilder:
    """Builds the tables for one seed, and trains the decoders that their rows require."""

    def __init__(self, trainer: StudyTrainer, decoder: Params, seed: int) -> None:
        self._trainer, self._config, self._seed = trainer, trainer.config, seed
        self._engine, self._base = trainer.cache.engine, DecoderMixture(decoder)
        self._create_row = RowFactory(self._engine, decoder, trainer.base.source).create_row
        self._names = tuple(self._config.domains)

    def build_table(self, name: str) -> dict[str, Row]:
        """Returns the rows, by title, of "main" or of a table in `config.tables`."""
        return getattr(self, f"_build_{name}")()

    def _train(self, method: str, names: Sequence[str]) -> Domain:
        return self._trainer.get_domain(self._trainer.configure_run(method, names, self._seed))

    def _train_each(self, method: str, names: Sequence[str]) -> list[Domain]:
        return [self._train(method, [name]) for name in names]

    def _create_unrouted_row(self, method: str, names: Sequence[str]) -> Row:
        domain = self._train(method, names)
        return self._create_row([domain], {domain.name: 1.0})

    def _build_comparison(self, names: Sequence[str]) -> dict[str, Row]:
        """Returns a row for each method except plain fine-tuning, on the domains `names`."""
        table = {title: self._create_unrouted_row(x, names) for x, title in _BASELINES.items()}
        members = (self._create_unrouted_row("prompts", [name]).mixture for name in names)
        table["ECLIPSE"] = Row(ProposalEnsemble((self._base, *members)))  # type: ignore[arg-type]
        domains = self._train_each("plain", names)
        table[PAPER] = self._create_row(domains, "paper")
        return table | {DEFAULT: self._create_row(domains, None)}

    def _build_main(self) -> dict[str, Row]:
        table = {BASE: Row(self._base)}
        for names in (*((name,) for name in self._names), self._names, self._names[::-1]):
            title = f"fine-tuned on {', then '.join(names)}"
            table[title] = self._create_unrouted_row("plain", names)
        return table | self._build_comparison(self._names)

    def _build_single(self) -> dict[str, Row]:
        """Repeats the comparison of methods for each domain separately."""
        return {
            f"{title}, {name} alone": row
            for name in self._names
            for title, row in self._build_comparison([name]).items()
        }

    def _build_ablations(self) -> dict[str, Row]:
        routings = _ABLATIONS | {
            f"temperature {x:g}": PaperRouting(temperature=x) for x in self._config.temperatures
        }
        domains, prompts = (self._train_each(x, self._names) for x in ("plain", "prompts"))
        table = {title: self._create_row(domains, x) for title, x in routings.items()}
        table["swapped prompts"] = self._create_row(prompts, PaperRouting(decision="winner"))
        return table

    def _build_sweep(self) -> dict[str, Row]:
        return {
            f"{domain.name}, λ = {weight:g}": self._create_row([domain], {domain.name: weight})
            for domain in self._train_each("plain", self._names)
            for weight in self._config.sweep
        }

    def _build_compression(self) -> dict[str, Row]:
        domains, shard = self._train_each("plain", self._names), self._engine.shard_params
        table = {"whole": self._create_row(domains, None)}
        for method in METHODS:
            for factor in self._config.factors:
                compressed = (x.compressed(factor, method) if x.delta else x for x in domains)
                sharded = [dataclasses.replace(x, delta=shard(x.delta)) for x in compressed]
                table[f"{method.replace('_', ' ')}, {factor:g}x"] = self._create_row(sharded, None)
        return table

    def _build_crowd(self) -> dict[str, Row]:
        """Loads each of `config.domains` and `config.further` separately, and then all at once."""
        domains = self._train_each("plain", (*self._names, *self._config.further))
        table = {f"{domain.name} alone": self._create_row([domain], None) for domain in domains}
        return table | {f"all {len(domains)}": self._create_row(domains, None)}
