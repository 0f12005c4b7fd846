"""Measures `adapt` beyond mIoU: single-class datasets, unlabeled classes, and its duration.

python benchmarks/closed_forms.py DATA_ROOT
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import ovs_jax
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.opening import open_dataset
from ovs_jax.data.sample import IGNORE
from ovs_jax.data.shots import select_shots
from ovs_jax.data.vocabulary import BACKGROUND, Vocabulary
from ovs_jax.experiments.timer import measure_seconds

SINGLE_CLASSES = {
    "clothing": ["bag", "dress", "pants"],
    "aerial_dubai": ["water"],
    "voc2012": ["chair", "car"],
}
UNLABELED_CLASSES = {
    "camvid": ["car", "tree"],
    "clothing": ["hair", "pants"],
    "aerial_dubai": ["water"],
}


def add_domain(base: ovs_jax.Segmenter, domain: ovs_jax.Domain) -> ovs_jax.Segmenter:
    return ovs_jax.Segmenter(base.engine, base.base, [domain], None)


def evaluate_class(model: ovs_jax.Segmenter, val: Dataset, label: int) -> str:
    """Returns the IoU of class `label` with default `segment`, and its false positive rate."""
    samples = [val[i] for i in range(len(val))]
    results = model.segment_many([x.image for x in samples], [val.vocabulary.classes[label]])
    intersection = union = 0
    false_positive_rates = []
    for sample, result in zip(samples, results, strict=True):
        predicted, truth = (result.labels == 0) & (sample.labels != IGNORE), sample.labels == label
        intersection += np.sum(predicted & truth)
        union += np.sum(predicted | truth)
        if not truth.any():
            false_positive_rates.append(predicted.mean())
    false_positive_count = np.count_nonzero(np.array(false_positive_rates) > 0.002)
    return (
        f"IoU {100 * intersection / union:.1f}; "
        f"where absent, {np.mean(false_positive_rates):.2%} false positive pixels, "
        f"and over 0.2 % in {false_positive_count} of {len(false_positive_rates)} images"
    )


def measure_single_class(base: ovs_jax.Segmenter, root: Path) -> None:
    print("One class annotated in 30 images:")
    for name, classes in SINGLE_CLASSES.items():
        train, val = (open_dataset(root / name / part) for part in ("train", "val"))
        for label in map(train.vocabulary.index, classes):
            vocabulary = Vocabulary.of([BACKGROUND, train.vocabulary.classes[label]])
            single_class = train.remap_labels(
                vocabulary, np.arange(len(train.vocabulary) + 1) == label
            )
            has_class = np.array([(reader.labels() == 1).any() for reader in single_class.readers])
            order = np.random.default_rng(0).permutation(len(train))
            positives, negatives = order[has_class[order]], order[~has_class[order]]
            print(f"  {name}, {vocabulary.names[1]}: before: {evaluate_class(base, val, label)}")
            for count in (30, 20):
                indices = [*positives[:count], *negatives[: 30 - count]]
                model = add_domain(base, base.adapt(single_class.select(indices)))
                summary = evaluate_class(model, val, label)
                print(f"    {30 - count} of them lack it: {summary}", flush=True)


def measure_unlabeled_classes(base: ovs_jax.Segmenter, root: Path) -> None:
    print("IoU of classes that are unlabeled in 50 shots, when requested with the labeled ones:")
    for name, classes in UNLABELED_CLASSES.items():
        train, val = (open_dataset(root / name / part) for part in ("train", "val"))
        labels = list(map(train.vocabulary.index, classes))
        ids = np.arange(len(train.vocabulary) + 1)
        ids[labels] = IGNORE
        domain = base.adapt(train.remap_labels(train.vocabulary, ids), shots=50)
        before, after = (x.evaluate(val) for x in (base, add_domain(base, domain)))
        print(f"  {name}: mIoU {before['miou']:.1f} -> {after['miou']:.1f}", end="")
        for key in (train.vocabulary.names[label] for label in labels):
            print(
                f"; {key}", *(f"{x['per_class'][key]['miou']:.1f}" for x in (before, after)), end=""
            )
        print(flush=True)


def time_commands(_: ovs_jax.Segmenter, root: Path) -> None:
    """Each command runs once to fill the caches, and then they alternate."""
    print("`ovs adapt --shots 50` against `ovs segment` on those 50 images:")
    for name in ("camvid", "clothing"):
        train = root / name / "train"
        with tempfile.TemporaryDirectory() as directory:
            for reader in select_shots(open_dataset(train).drop_background(), 50, 0).readers:
                shutil.copy(reader.image, directory)
            commands = (
                ["adapt", train, "--shots", "50", "--overwrite", "--out", f"{directory}/.domain"],
                [
                    "segment",
                    directory,
                    "--classes-file",
                    train.parent / "classes.txt",
                    "--out",
                    f"{directory}/.out",
                ],
            )
            seconds = np.array(
                [[_time_command(command) for command in commands] for _ in range(4)]
            )[1:]
        ratio = np.median(seconds[:, 0] / seconds[:, 1])
        print("  {}: {:.1f} s and {:.1f} s,".format(name, *np.median(seconds, 0)), f"{ratio:.2f} x")


def _time_command(arguments: list) -> float:
    command = [sys.executable, "-m", "ovs_jax.cli", *arguments]
    return measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def main() -> None:
    parts = {
        "one_class": measure_single_class,
        "no_example": measure_unlabeled_classes,
        "timing": time_commands,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    base = ovs_jax.load()
    for name in [arguments.only] if arguments.only else parts:
        parts[name](base, arguments.data_root)


if __name__ == "__main__":
    main()
