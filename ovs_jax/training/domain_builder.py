"""The routing statistics and metadata that `adapt` and `finetune` give every new domain."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ovs_jax.adaptation.domain import Domain
from ovs_jax.adaptation.routing.density import Densities, Embeddings
from ovs_jax.adaptation.routing.support import SupportEstimator
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.errors import UserError
from ovs_jax.core.types import Float, ndarray
from ovs_jax.data.dataset import Dataset
from ovs_jax.data.formats.discovery import get_split_kind
from ovs_jax.data.images import read_image
from ovs_jax.data.text_embeddings import TextEmbeddings, compute_mean_embedding
from ovs_jax.data.vocabulary import normalize_name
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.training.inputs.examples import Example

_log = logging.getLogger(__name__)

_UNRELATED_IMAGES_PATH = Path(__file__).parents[1] / "assets" / "unrelated.jpg"
_DISTANCE_FRACTION = 0.35  # Of their mean distance. Closer images count as one distribution.


class ImageSummary(NamedTuple):
    embedding: Float[ndarray, " channels"]
    classes: tuple[int, ...]
    has_labels: bool  # Whether any pixel is labelled, as a class or as background.


def collect_embeddings(
    images: Sequence[Example | ImageSummary], text: TextEmbeddings
) -> Embeddings:
    """Returns the embeddings that routing is fitted to. `images` must not be augmented."""
    means = [compute_mean_embedding(text, list(image.classes)) for image in images if image.classes]
    text_embeddings = np.array(means, np.float32).reshape(-1, text.embeddings.shape[1])
    return Embeddings(np.stack([image.embedding for image in images]), text_embeddings)


def create_no_labels_error(dataset: Dataset) -> UserError:
    return UserError(f"{dataset.name} has no labelled pixel of a class. Run `ovs inspect` on it.")


def measure_distance_scale(engine: InferenceEngine) -> float:
    """Estimates `Family.distance_scale` from the cosine distances of 4 unrelated images."""
    images = map(engine.family.prepare, np.split(read_image(_UNRELATED_IMAGES_PATH), 4))
    embeddings = np.stack([engine.encode([image], 1)[0].embedding for image in images])
    similarities = (embeddings @ embeddings.T)[np.triu_indices(len(embeddings), 1)]
    return _DISTANCE_FRACTION * float(np.mean(1 - similarities))


def build_domain(
    engine: InferenceEngine,
    base: Checkpoint,
    dataset: Dataset,
    embeddings: Embeddings,
    report: dict[str, Any],
    on: Domain | None,
) -> Domain:
    """Returns a domain without delta or projection, whose support covers `embeddings` and `on`."""
    family, classes, path = engine.family, dataset.vocabulary.classes, Path(dataset.name).resolve()
    name = path.parent.name if get_split_kind(path.name) == "train" else path.name
    sizes = {"short_edge": family.options.short_edge, "long_edge": family.options.long_edge}
    if on:
        classes = tuple({normalize_name(x[0]): x for x in on.classes + classes}.values())
        embeddings = Embeddings(*map(np.concatenate, zip(on.embeddings, embeddings, strict=True)))
        if (stored_sizes := {key: on.report.get(key) for key in sizes}) != sizes:
            _log.warning("Domain %r was fitted with %s. Use those values.", on.name, stored_sizes)
    source = Densities.from_arrays(base.source).image if base.source else None
    distance_scale = family.distance_scale or measure_distance_scale(engine)
    return Domain(
        name=on.name if on else name,
        model=base.model,
        fingerprint=base.fingerprint,
        classes=classes,
        report=report | sizes,
        embeddings=embeddings,
        densities=Densities.fit(embeddings),
        support=SupportEstimator.fit(embeddings.image, distance_scale, source),
    )
