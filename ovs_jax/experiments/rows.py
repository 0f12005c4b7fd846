"""The rows of result tables: decoder mixtures that are evaluated together."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ovs_jax.adaptation.compression import count_bytes
from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.routing.routers import Routing, make_router
from ovs_jax.core.types import Params
from ovs_jax.data.dataset import Dataset
from ovs_jax.experiments.common import get_subdirectory
from ovs_jax.experiments.markdown import format_table
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.inference.evaluator import evaluate
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.inference.shared_mixtures import ProposalEnsemble
from ovs_jax.metrics.scorer import Scores
from ovs_jax.training.inputs.feature_cache import FeatureCache

_log = logging.getLogger(__name__)

BASE, DEFAULT, PAPER = "base", "interpolation, default rule", "interpolation, paper's rule"


class Row(NamedTuple):
    """A mixture, the names of the domains that it routes, and the size of their deltas."""

    mixture: DecoderMixture | ProposalEnsemble
    domains: tuple[str, ...] = ()
    byte_count: int = 0


class RowFactory(NamedTuple):
    """Creates rows with the same `decoder` object, so that evaluation shares work between them."""

    engine: InferenceEngine
    decoder: Params
    source_densities: Params

    def create_row(self, domains: Sequence[Domain], routing: Routing) -> Row:
        """`decoder` and the domains' deltas must already be on the devices."""
        router = self.engine.shard_params(make_router(routing, domains, self.source_densities))
        mixture = DecoderMixture.create(self.decoder, domains, router)
        byte_count = sum(count_bytes(x.compressed_delta or x.delta) for x in domains)
        return Row(mixture, tuple(x.name for x in domains), byte_count)


def evaluate_rows[Key](
    cache: FeatureCache,
    rows: Mapping[Key, Row],
    name: str,
    dataset: Dataset,
    workdir: Path,
    tasks: Sequence[str] = ("semantic",),
) -> dict[Key, Scores]:
    """Scores all `rows` on `dataset` in one pass, which resumes from `workdir/scores/name`."""
    _log.info("Scoring %s", name)
    scores = evaluate(
        cache.engine,
        [row.mixture for row in rows.values()],
        dataset,
        tasks=tasks,
        batch_size=cache.batch_size,
        domains=[row.domains for row in rows.values()],
        encode=cache.encode_large_dataset,
        checkpoint_directory=get_subdirectory(workdir / "scores", name),
    )
    return dict(zip(rows, scores, strict=True))


def format_mean_weights(title: str, scores: Mapping[str, Mapping[str, Scores]]) -> str:
    """Returns a table of each domain's mean λ per routing rule, from `scores[row][dataset]`."""
    rows: dict[str, list[float]] = {}
    for rule in (PAPER, DEFAULT):
        for entry in scores.get(rule, {}).values():
            for domain, weight in entry["weights"].items():
                rows.setdefault(f"{domain}, {rule.partition(', ')[2]}", []).append(weight)
    return format_table(title, list(scores[BASE]), rows, digits=2)
