"""One pass over labelled images, which yields sufficient statistics and validation samples."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.solvers.interface import (
    ClosedForm,
    ProposalStatistics,
    SufficientStatistics,
    compute_class_areas,
)
from ovs_jax.core.distributed import processes, sharding
from ovs_jax.core.types import Array, Float, Int, ndarray
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.sample import IGNORE, list_present_classes
from ovs_jax.inference.engine import EncodeFn, InferenceEngine, unstack_batch
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.models.interface import PaddedImage, Proposals
from ovs_jax.ops.resize import compute_nearest_indices
from ovs_jax.training.domain_builder import ImageSummary
from ovs_jax.training.inputs.sharded_map import map_images

_FOLD_COUNT = 5
_MAX_SAMPLE_COUNT = 100
_POINT_COUNT = 4096


class ValidationSample(NamedTuple):
    """What is needed to score any projection on one image, at `_POINT_COUNT` of its pixels."""

    embeddings: Float[Array, "proposals views dim"]
    auxiliary_features: Float[Array, "proposals auxiliary"]
    assignment_weights: Float[Array, "proposals points"]
    labels: Int[Array, " points"]


class Fold(NamedTuple):
    """A subset of the images. At most `_MAX_SAMPLE_COUNT` in all folds have a sample."""

    statistics: SufficientStatistics
    samples: list[ValidationSample]


def resize_labels_to_grid(
    labels: Int[ndarray, "height width"], image: PaddedImage, grid: Sequence[int]
) -> Int[ndarray, "rows cols"]:
    """Samples `labels` at the cell centres of a `grid` over `image`. Padding becomes `IGNORE`."""
    rows, cols = (
        np.append(compute_nearest_indices(labels.shape[i], int(image.valid_size[i])), -1)[
            compute_nearest_indices(image.shape[i], grid[i]).clip(max=image.valid_size[i])
        ]
        for i in range(2)
    )
    return np.where((rows >= 0)[:, None] & (cols >= 0), labels[np.ix_(rows, cols)], IGNORE)


@jax.jit
@jax.vmap
def extract_proposal_statistics(
    proposals: Proposals, probabilities: Array, labels: Int[Array, "rows cols"]
) -> tuple[ProposalStatistics, ValidationSample]:
    """Compares each image's proposals with its `labels`, which are on the grid of the masks."""

    def compute_areas(maps: Float[Array, "maps rows cols"]) -> Float[Array, "maps classes+1"]:
        return compute_class_areas(maps, labels, probabilities.shape[1] - 1)

    weights = proposals.get_assignment_weights()
    features = proposals.embeddings, proposals.auxiliary_features
    overlaps = compute_areas(proposals.mask_logits > 0), compute_areas(weights)
    class_areas = compute_areas(jnp.ones((1, *labels.shape)))[0]
    ignored_areas = jnp.mean(weights * (labels == IGNORE), axis=(1, 2))
    points = np.arange(_POINT_COUNT) * labels.size // _POINT_COUNT
    point_weights = weights.reshape(len(weights), -1)[:, points]
    return (
        ProposalStatistics(*features, probabilities, *overlaps, class_areas, ignored_areas),
        ValidationSample(*features, point_weights, labels.reshape(-1)[points]),
    )


@functools.partial(jax.jit, static_argnums=0)
def _add_statistics(
    solver: ClosedForm, total: SufficientStatistics | None, batch: ProposalStatistics
) -> SufficientStatistics:
    return solver.compute_statistics(batch).merge(total)


def accumulate_statistics(
    engine: InferenceEngine,
    mixture: DecoderMixture,
    dataset: Dataset,
    solver: ClosedForm,
    *,
    seed: int,
    batch_size: int | None,
    encode: EncodeFn | None = None,
) -> tuple[list[Fold], list[ImageSummary]]:
    """Runs `mixture` once on each image, and sums the statistics of `solver` by fold.

    In `dataset`, the background label follows the last class. `seed` gives each image a random
    rank, which determines its fold. The labelled images of lowest rank become validation samples.
    """
    family, class_count = engine.family, len(dataset.vocabulary)
    batch_size = engine.get_batch_size(batch_size)
    vocabulary = engine.encode_vocabulary(dataset.vocabulary, exhaustive=False)
    ranks = np.random.default_rng(seed).permutation(len(dataset)).tolist()
    totals: dict[int, SufficientStatistics] = {}  # By fold index.
    samples: dict[int, ValidationSample] = {}  # By rank.

    def read_image(index: int) -> tuple[PaddedImage, tuple[int, ndarray]]:
        sample = dataset[index]
        return family.prepare(sample.image), (ranks[index], sample.labels.astype(np.int16))

    def add_batch(images: Sequence[PaddedImage], metadata: Sequence[tuple[int, ndarray]]) -> list:
        inputs = encode(images, batch_size) if encode else images
        output = engine.propose(mixture, engine.stack_batch(inputs, batch_size), vocabulary)
        probabilities, _ = engine.classify(mixture, output, vocabulary)
        row_count, _, *grid = output.proposals.mask_logits.shape
        grid_labels = np.full((row_count, *grid), IGNORE, np.int32)
        for row, (_, labels) in enumerate(metadata):
            grid_labels[row] = resize_labels_to_grid(labels, images[row], grid)
        sharded_labels = sharding.shard_batch(grid_labels, engine.mesh)
        extracted = extract_proposal_statistics(output.proposals, probabilities, sharded_labels)
        rows, records = unstack_batch((*extracted, output.image_embeddings), len(images)), []
        for (rank, labels), (statistics, sample, embedding) in zip(metadata, rows, strict=True):
            fold_index, batch = rank % _FOLD_COUNT, jax.tree.map(lambda x: x[None], statistics)
            totals[fold_index] = _add_statistics(solver, totals.get(fold_index), batch)
            if (sample.labels != IGNORE).any():
                samples[rank] = sample
            if len(samples) > _MAX_SAMPLE_COUNT:
                del samples[max(samples)]
            classes = list_present_classes(labels, class_count)
            records.append([embedding, bool(statistics.areas.any()), *classes])
        return records

    records = map_images(read_image, add_batch, range(len(dataset)), batch_size, "Reading images")
    summaries = [ImageSummary(x, tuple(classes), has_labels) for x, has_labels, *classes in records]
    return _gather_folds(jax.device_get(totals), samples, ranks), summaries


def _gather_folds(
    local_totals: dict[int, SufficientStatistics],
    local_samples: dict[int, ValidationSample],
    ranks: list[int],
) -> list[Fold]:
    """Merges every process's statistics, by fold index, and validation samples, by rank."""

    def gather_lists(values: list) -> list:
        return list(itertools.chain(*processes.all_gather(values)))

    lowest_ranks = sorted(gather_lists(list(local_samples)))[:_MAX_SAMPLE_COUNT]
    records = gather_lists([[x, *local_samples[x]] for x in lowest_ranks if x in local_samples])
    samples = {rank: ValidationSample(*fields) for rank, *fields in records}
    totals: dict[int, SufficientStatistics] = {}
    for index, *fields in gather_lists([[index, *x] for index, x in local_totals.items()]):
        totals[index] = SufficientStatistics(*fields).merge(totals.get(index))
    return [
        Fold(totals[i], [samples[x] for x in ranks if x in samples and x % _FOLD_COUNT == i])
        for i in sorted(totals)
    ]
