"""Resumable evaluation of decoder mixtures on a labelled dataset."""

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ovs_jax.core.distributed import processes
from ovs_jax.core.progress import track_progress
from ovs_jax.data.batching import map_ahead
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.pipeline import read_in_threads
from ovs_jax.data.sample import Sample
from ovs_jax.inference.checkpointer import EvaluationCheckpointer, open_prediction_store
from ovs_jax.inference.engine import EncodeFn, InferenceEngine
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.inference.pipeline import ImageOutput, Pipeline, PreparedImage
from ovs_jax.inference.shared_mixtures import ProposalEnsemble
from ovs_jax.metrics.scorer import Scorer, Scores


def evaluate(
    engine: InferenceEngine,
    mixtures: Sequence[DecoderMixture | ProposalEnsemble],
    dataset: Dataset,
    *,
    tasks: Sequence[str] = ("semantic",),
    batch_size: int | None = None,
    domains: Sequence[Sequence[str]] = (),
    encode: EncodeFn | None = None,
    tile: int | None = None,
    predictions: Path | None = None,
    checkpoint_directory: Path | None = None,
) -> list[Scores]:
    """Returns the scores of each mixture. Labels reach only the metrics, never the model.

    Args:
        domains: Each mixture's domain names, to report their mean λ.
        encode: Replaces `engine.encode`, for example with a feature cache.
        tile: The tile side in pixels, to split the images into tiles.
        predictions: A directory for the first mixture's results, in COCO format.
        checkpoint_directory: For this evaluation only. Images recorded there are skipped.
    """
    protocol, tasks = dataset.protocol, list(dict.fromkeys(tasks))
    domains = domains or [()] * len(mixtures)
    scorers, totals = ([Scorer(dataset, tasks, x) for x in domains] for _ in range(2))
    states = [scorer.metric_state for scorer in scorers]
    checkpointer = EvaluationCheckpointer(checkpoint_directory)
    scored_indices = {i for saved in checkpointer.restored for i in saved[0]["set"]["places"]}
    family = engine.family.adapt_to_benchmark(protocol.benchmark)
    pipeline = Pipeline(
        engine,
        mixtures,
        dataset.vocabulary,
        tasks,
        exhaustive=True,
        max_instances=protocol.max_instances,
        batch_size=batch_size,
        encode=encode,
    )

    def read_sample(index: int) -> tuple[tuple[int, Sample], PreparedImage]:
        reader = dataset.readers[index]
        sample = reader.read_annotation(source := reader.open())
        image = PreparedImage.read(family, source, tile)
        reader.check_size(sample, image.size)
        # Many samples can be queued, so keep only the scored fields, in a narrow dtype.
        segments = None if tasks == ["semantic"] else sample.segments
        labels = sample.labels.astype(np.int16)
        sample = dataclasses.replace(sample, labels=labels, segments=segments)
        return (index, sample), image._replace(ground_truth=labels)

    def score_sample(item: tuple[tuple[int, Sample], list[ImageOutput]]) -> None:
        (index, sample), outputs = item
        if store:
            store.add(index, dict(zip(tasks, outputs[0].results, strict=True)), sample.size)
        if index not in scored_indices:
            for scorer, output in zip(scorers, outputs, strict=True):
                scorer.add(*output, sample, index)
        if checkpointer.timer.is_due():
            checkpointer.save(states)

    with contextlib.ExitStack() as stack:
        store = None
        if predictions:
            store = stack.enter_context(
                open_prediction_store(predictions, checkpoint_directory, dataset, tasks)
            )
        completed = scored_indices & store.restored_indices if store else scored_indices
        indices = processes.get_local_shard([i for i in range(len(dataset)) if i not in completed])
        with processes.defer_sigterm(bool(checkpoint_directory)) as terminated:
            prefetch_count = 1 if tile else 2 * pipeline.batch_size
            images = read_in_threads(read_sample, indices, ahead=prefetch_count)
            outputs = pipeline.run(itertools.takewhile(lambda _: not terminated.is_set(), images))
            scoring = map_ahead(score_sample, outputs, ahead=2, threads=1)
            for _ in track_progress(scoring, "Scoring", len(indices)):
                pass
            if indices:
                checkpointer.save(states)
        all_states = checkpointer.restored + processes.all_gather(states)
        if store and predictions:
            processes.run_on_primary_host(lambda: store.write_coco_files(predictions))
    for process_states in all_states:
        for total, state in zip(totals, process_states, strict=True):
            total.merge_state(state)
    return [total.compute_scores() for total in totals]
