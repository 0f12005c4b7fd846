"""Fits a domain's projection in closed form."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.solvers.interface import SufficientStatistics
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.errors import UserError, check_integer
from ovs_jax.data.checks import OnError, check_dataset
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.shots import select_shots
from ovs_jax.data.tiles import tile_dataset
from ovs_jax.data.vocabulary import Vocabulary, is_background, normalize_name
from ovs_jax.inference.engine import EncodeFn, InferenceEngine
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.models.interface import Weights
from ovs_jax.training.closed_form.cross_validation import CrossValidation
from ovs_jax.training.closed_form.hyperparameters import HyperparameterSearch, resolve_method
from ovs_jax.training.closed_form.presence_gate import fit_gated_projection
from ovs_jax.training.closed_form.statistics import accumulate_statistics
from ovs_jax.training.domain_builder import build_domain, collect_embeddings, create_no_labels_error

_log = logging.getLogger(__name__)


def adapt(
    engine: InferenceEngine,
    base: Checkpoint,
    dataset: Dataset,
    *,
    shots: int | None = None,
    method: str | None = None,
    settings: Mapping[str, float] | None = None,
    seed: int = 0,
    on: Domain | None = None,
    batch_size: int | None = None,
    encode: EncodeFn | None = None,
    tile: int | None = None,
    on_error: OnError | None = None,
) -> Domain:
    """Implements `Segmenter.adapt`. `encode` replaces the frozen encoders, as a cache does."""
    check_integer("seed", seed, 0, 2**32 - 1)
    batch_size = engine.get_batch_size(batch_size)
    if on:
        on.check_base(base)
    solver_type, fixed = resolve_method(method, settings or {}, on)
    data = dataset.drop_background()
    if shots is not None:
        check_integer("shots", shots, 1, 10**8)
        if not (data := select_shots(data, shots, seed, on_error)):
            raise create_no_labels_error(dataset)
    data = check_dataset(data, on_error)
    data = tile_dataset(data, tile) if tile else data

    decoder = engine.shard_params(on.decoder(base) if on else base.decoder)
    mixture, classes = DecoderMixture(decoder), data.vocabulary.classes
    if on and on.delta:
        mixture = DecoderMixture.from_finetuned(decoder, on.classes + classes)
    statistics_settings = {
        key: fixed[key] for key in solver_type.accumulated_settings if key in fixed
    }
    accumulator = dataclasses.replace(solver_type.get_fallback_config(1), **statistics_settings)
    folds, summaries = accumulate_statistics(
        engine, mixture, data, accumulator, seed=seed, batch_size=batch_size, encode=encode
    )
    image_count = sum(summary.has_labels for summary in summaries)
    new_counts = np.sum([fold.statistics.class_image_counts for fold in folds], axis=0)
    if not (image_count if on and on.statistics else np.any(new_counts[:-1])):
        raise create_no_labels_error(dataset)
    vocabulary = engine.encode_vocabulary(data.vocabulary, exhaustive=not new_counts[-1])
    text = vocabulary.select_text(mixture, np.ones(1, np.float32))
    domain = build_domain(engine, base, dataset, collect_embeddings(summaries, text), {}, on)

    # The statistics have a row for each class of the domain. `data` may have a subset of those.
    foreground = Vocabulary.of([group for group in domain.classes if not is_background(group)])
    folds = [x._replace(statistics=_reindex_rows(x.statistics, classes, foreground)) for x in folds]
    previous = (
        _reindex_rows(on.statistics, on.classes, foreground) if on and on.statistics else None
    )
    total = functools.reduce(SufficientStatistics.merge, (x.statistics for x in folds)).merge(
        previous
    )
    if np.count_nonzero(counts := total.class_image_counts) == 1:
        raise UserError(
            f"Dataset {dataset.name!r} has labels for 1 class; adapt() requires at least 2. Label "
            "negative pixels as 'background' instead of the ignore value 255."
        )
    if on and on.statistics:
        image_count += on.report["images"]
        if not len(counts) == len(on.statistics.class_image_counts) == len(new_counts):
            _log.warning(
                "The new images and those of `on` list different classes, so each dataset weakens "
                "the projection for the other's. Label all classes in all images to avoid this."
            )
    weights = Weights(engine.frozen, decoder)
    names = engine.encode_vocabulary(foreground, exhaustive=False).text
    names, negatives = jax.device_get((names, engine.family.rivals(weights, names)))
    up_projection = solver_type.compute_up_projection(names, negatives)

    validation = CrossValidation(engine.family, weights, text, folds, previous, up_projection)
    search = HyperparameterSearch(solver_type, fixed, validation, on, total, image_count)
    if search.limits_false_positives():
        _log.warning(
            "Most images contain the only labelled class, so the projection is limited to avoid "
            "false positives. To lift the limit, add as many images that lack it, or set strength."
        )
    solver, scores = search.select_hyperparameters()
    projection = solver and solver.solve(total, up_projection)
    if solver and search.is_gated():
        projection, miou = fit_gated_projection(
            solver, total, names, negatives, validation, on.projection if on else None
        )
        scores["miou_after"] = miou if scores["left_out"] else None
    projection = jax.device_get(projection)
    if projection and not np.isfinite(projection.down_projection).all():
        raise UserError(f"{solver} has no finite solution. Fix fewer of its settings.")
    report = {
        "method": solver_type.name,
        "images": image_count,
        **scores,
        "settings": dataclasses.asdict(solver) if solver else {},
        "fixed": fixed,
        "no_example": [foreground.names[i] for i in np.flatnonzero(counts[:-1] == 0)],
        "seed": int(seed),
        "tile": tile,
        **domain.report,
    }
    delta = on.delta if on else None
    return dataclasses.replace(
        domain, report=report, delta=delta, projection=projection, statistics=total
    )


def _reindex_rows(
    statistics: SufficientStatistics, classes: Sequence[tuple[str, ...]], target: Vocabulary
) -> SufficientStatistics:
    """Moves the row of each foreground class of `classes` to its index in `target`."""
    index_by_name = {normalize_name(name): i for i, name in enumerate(target.names)}
    rows = [index_by_name[normalize_name(x[0])] for x in classes if not is_background(x)]
    return statistics.reindex_classes(rows, len(target))
