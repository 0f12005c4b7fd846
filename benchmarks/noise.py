"""Tests whether rows of a finished study differ from the default row beyond sampling noise.

python benchmarks/noise.py WORKDIR DATASET --rows "k-means" "joint training"

Prints each row's mIoU gain, averaged over the seeds, with a paired bootstrap's 95 % interval.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from ovs_jax.data.dataset import Dataset
from ovs_jax.experiments.common import load_model, open_split
from ovs_jax.experiments.rows import DEFAULT
from ovs_jax.experiments.study.table_builder import TableBuilder
from ovs_jax.experiments.study.trainer import StudyTrainer
from ovs_jax.inference.pipeline import Pipeline, PreparedImage
from ovs_jax.metrics.segmentation import compute_iou, count_pixels
from ovs_jax.training.inputs.feature_cache import FeatureCache

_RESAMPLE_COUNT = 2000


def count_pixels_per_image(cache: FeatureCache, mixtures: list, dataset: Dataset) -> np.ndarray:
    """Returns `count_pixels` for each image and mixture."""
    engine, vocabulary, encode = cache.engine, dataset.vocabulary, cache.encode_large_dataset
    pipeline = Pipeline(engine, mixtures, vocabulary, exhaustive=True, encode=encode)
    samples = (dataset[index] for index in range(len(dataset)))
    inputs = ((x.labels, PreparedImage.read(engine.family, x.image)) for x in samples)
    counts = [
        [count_pixels(x.results[0].labels, labels, len(vocabulary)) for x in outcomes]
        for labels, outcomes in pipeline.run(inputs)
    ]
    return np.array(counts)


def compute_gains(counts: np.ndarray, image_weights: np.ndarray) -> np.ndarray:
    """Returns each row's mIoU minus the first row's, with images repeated by `image_weights`."""
    iou = compute_iou(np.tensordot(image_weights, counts, 1))
    miou = 100 * np.nanmean(iou, axis=-1).mean(axis=0)
    return miou[1:] - miou[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("dataset")
    parser.add_argument("--rows", nargs="+", required=True, help="of the main table or ablations")
    arguments = parser.parse_args()
    config = ConfigDict(json.loads((arguments.workdir / "config.json").read_text()))
    model, names = load_model(config), (config.source, *config.domains)
    train_splits = {x: open_split(config, x, "train", config.training_images) for x in names}
    trainer = StudyTrainer(config, arguments.workdir, model, train_splits)
    decoder, titles = model.engine.shard_params(trainer.base.decoder), (DEFAULT, *arguments.rows)
    mixtures = []
    for seed in config.seeds:
        builder = TableBuilder(trainer, decoder, seed)
        rows = builder.build_table("main") | builder.build_table("ablations")
        mixtures += [rows[title].mixture for title in titles]

    dataset = open_split(config, arguments.dataset, "val", config.images)
    counts, image_count = count_pixels_per_image(trainer.cache, mixtures, dataset), len(dataset)
    counts = counts.reshape(image_count, -1, len(titles), *counts.shape[2:])
    uniform = np.full(image_count, 1 / image_count)
    resamples = np.random.default_rng(0).multinomial(image_count, uniform, _RESAMPLE_COUNT)
    bounds = np.percentile([compute_gains(counts, x) for x in resamples], [2.5, 97.5], axis=0)
    gains = compute_gains(counts, np.ones(image_count))
    for title, gain, low, high in zip(arguments.rows, gains, *bounds, strict=True):
        print(f"{title}: {gain:+.2f} ({low:+.2f} to {high:+.2f})")


if __name__ == "__main__":
    main()
