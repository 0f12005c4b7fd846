"""Measures default `segment` and the support of domains on the val splits.

python benchmarks/behaviour.py DATA_ROOT --domain runs/continual/domains/camvid --domain ...
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import ovs_jax
from ovs_jax.adaptation.routing.density import Densities
from ovs_jax.adaptation.routing.support import SupportEstimator
from ovs_jax.core.progress import track_progress
from ovs_jax.data.opening import open_dataset
from ovs_jax.data.sample import IGNORE
from ovs_jax.data.vocabulary import BACKGROUND, Vocabulary
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.inference.pipeline import Pipeline, PreparedImage
from ovs_jax.models.interface import Encoded
from ovs_jax.training.inputs.feature_cache import FeatureCache


def measure_single_class_queries(model: ovs_jax.Segmenter, data: Path) -> None:
    """Segments every image with each class as the only one. Each image is encoded once."""
    dataset, engine = open_dataset(data), model.engine
    ious, false_positive_rates, mixtures = [], [], [DecoderMixture(model.mixture.decoder)]
    encoded: list[Encoded] = []
    pipelines = {
        label: Pipeline(
            engine,
            mixtures,
            Vocabulary.of(name),
            exhaustive=False,
            batch_size=1,
            encode=lambda *_: encoded,
        )
        for label, name in enumerate(dataset.vocabulary.names)
        if name != BACKGROUND
    }
    for index in track_progress(range(len(dataset)), "One class at a time"):
        sample = dataset[index]
        image = PreparedImage.read(engine.family, sample.image)
        encoded[:] = engine.encode(list(image.canvases), 1)
        for label, pipeline in pipelines.items():
            [(_, [outcome])] = pipeline.run([(None, image)])
            predicted, truth = outcome.results[0].labels == 0, sample.labels == label
            if truth.any():
                ious.append(
                    np.sum(predicted & truth)
                    / np.sum((predicted | truth) & (sample.labels != IGNORE))
                )
            else:
                false_positive_rates.append(predicted.mean())
    print(f"One class at a time on {data}:")
    print(f"  mean IoU where the class is present: {100 * np.mean(ious):.1f}")
    print(
        f"  where it is absent: {np.mean(false_positive_rates):.2%} false positive pixels,", end=" "
    )
    print(f"any in {np.mean(np.array(false_positive_rates) > 0):.1%} of cases")


def measure_changed_pixels(
    base: ovs_jax.Segmenter, with_domains: ovs_jax.Segmenter, directory: Path
) -> None:
    print(f"Pixels of {directory} that change when the domains are loaded:")
    for classes in (["dress"], ["car"], ["person", "dog"]):
        pairs = zip(
            *(model.segment_many(directory, classes) for model in (base, with_domains)), strict=True
        )
        changed = [np.mean(a.labels != b.labels) for a, b in pairs]
        print(f"  {', '.join(classes)}: {np.mean(changed):.2%}, worst image {max(changed):.2%}")


def measure_weights_on_other_drives(model: ovs_jax.Segmenter, data: Path) -> None:
    """Routing depends on a domain's images only, so no decoder is trained here."""
    drives = np.array([path.name.split("_")[0] for path in ovs_jax.find_images(data / "images")])
    with tempfile.TemporaryDirectory() as directory:
        examples = FeatureCache(model.engine, Path(directory), 4).add(open_dataset(data))
    embeddings = np.stack([example.embedding for example in examples])
    source = Densities.from_arrays(model.base.source).image
    print("Mean weight on the other CamVid drives:")
    for drive in np.unique(drives):
        support = SupportEstimator.fit(
            embeddings[drives == drive], model.engine.family.distance_scale, source
        )
        memberships = [support.compute_membership(x) for x in embeddings[drives != drive]]
        print(f"  fitted on {drive}: {np.mean(memberships):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--domain", action="append", required=True)
    arguments = parser.parse_args()
    base, root = ovs_jax.load(), arguments.data_root
    measure_single_class_queries(base, root / "voc2012/val")
    with_domains = ovs_jax.Segmenter(
        base.engine, base.base, [*map(ovs_jax.Domain.load, arguments.domain)], None
    )
    measure_changed_pixels(base, with_domains, root / "coco_panoptic/val/images")
    measure_weights_on_other_drives(base, root / "camvid/train")


if __name__ == "__main__":
    main()
