"""The interface of the closed-form solvers, and the statistics that they use.

The last index of every `classes+1` axis is the background class.
"""

import abc
import dataclasses
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.adaptation.solvers.projection import Projection
from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.core.types import Array, Float, Int, ndarray
from ovs_jax.data.text_embeddings import NegativeClasses, TextEmbeddings
from ovs_jax.ops.linear import einsum


class ProposalStatistics(NamedTuple):
    """One image's proposals and their overlap with its labels. Areas are fractions of the image.

    Attributes:
        probabilities: The model's class probabilities.
        mask_areas: The area of each class inside each proposal's mask.
        assignment_weights: The area of each class that the semantic result assigns to a proposal.
        areas: The area of each class.
        ignored_areas: The ignored area that the semantic result assigns to each proposal.
    """

    embeddings: Float[Array, "proposals views dim"]
    auxiliary_features: Float[Array, "proposals auxiliary"]
    probabilities: Float[Array, "proposals classes+1"]
    mask_areas: Float[Array, "proposals classes+1"]
    assignment_weights: Float[Array, "proposals classes+1"]
    areas: Float[Array, " classes+1"]
    ignored_areas: Float[Array, " proposals"]


def compute_class_areas(
    maps: Float[Array, "maps rows cols"], labels: Int[Array, "rows cols"], classes: int
) -> Float[Array, "maps classes+1"]:
    """Sums each map over the pixels of each class, as a fraction of the image. It skips -1."""
    pixels = maps.reshape(len(maps), -1).T.astype(jnp.float32)
    return jax.ops.segment_sum(pixels, labels.reshape(-1), classes + 1).T / labels.size


class SufficientStatistics(NamedTuple):
    """The sums over images from which a projection is solved.

    Attributes:
        class_image_counts: The number of images that contain each class.
        cross: The terms that are linear in the features.
        gram: The term that is quadratic in the features, if the solver has one.
    """

    class_image_counts: Int[Array, " classes+1"]
    cross: Float[Array, "terms views classes+1 features"]
    gram: Float[Array, "views features features"] | None = None

    def merge(self, other: "SufficientStatistics | None") -> "SufficientStatistics":
        return self if other is None else jax.tree.map(operator.add, self, other)

    def reindex_classes(self, indices: Sequence[int], class_count: int) -> "SufficientStatistics":
        """Moves class `i` to `indices[i]` of `class_count` classes. The others get zeros."""
        rows = [*indices, class_count]
        counts = np.zeros(class_count + 1, np.int32)
        cross = np.zeros((*self.cross.shape[:2], class_count + 1, self.cross.shape[3]), np.float32)
        counts[rows], cross[:, :, rows] = self.class_image_counts, self.cross
        return SufficientStatistics(counts, cross, self.gram)


@dataclasses.dataclass(frozen=True)
class ClosedForm(abc.ABC):
    """A solver whose fields are its hyperparameters. The first field affects only `size`.

    Attributes:
        name: The value of the `method` option.
        limits: The minimum and maximum of each hyperparameter.
        accumulated_settings: The hyperparameters that the statistics depend on.
        max_gated_size: The largest `size` at which a `PresenceGate` suppresses false positives.
            It is None unless the down projection produces logit changes.
    """

    name: ClassVar[str]
    limits: ClassVar[dict[str, tuple[float, float]]]
    accumulated_settings: ClassVar[tuple[str, ...]] = ()
    max_gated_size: ClassVar[float | None] = None

    @classmethod
    def validate_settings(cls, settings: Mapping[str, object]) -> dict[str, float]:
        """Returns `settings` as floats. Raises a `UserError` unless each is within `limits`."""
        values = {}
        for name, value in settings.items():
            if name not in cls.limits:
                raise create_unknown_name_error(f"setting of {cls.name}:", name, cls.limits)
            low, high = cls.limits[name]
            values[name] = float(value) if isinstance(value, numbers.Real) else math.nan
            if not low <= values[name] <= high:
                raise UserError(f"{name} is {value!r}. Use a number from {low:g} to {high:g}.")
        return values

    @classmethod
    @abc.abstractmethod
    def list_candidates(cls, image_count: int) -> list[Self]:
        """Returns the configs to cross-validate, in order of increasing `size`."""

    @classmethod
    @abc.abstractmethod
    def get_fallback_config(cls, image_count: int) -> Self:
        """Returns a conservative config, for when `image_count` is too small to cross-validate."""

    @classmethod
    def get_default_config(cls, image_count: int, miou: float) -> Self | None:
        """Returns a config so reliable at base `miou` that any validation gain selects it."""
        return None

    def scale_config(self, factor: float) -> Self:
        """Returns the config with the same effect on `factor` times as many images."""
        return self

    @abc.abstractmethod
    def get_selection_margin(self, image_count: int, miou: float) -> float:
        """Returns the gain over `miou` on `image_count` validation images that may be noise."""

    @property
    @abc.abstractmethod
    def size(self) -> float:
        """The factor on P - I."""

    @abc.abstractmethod
    def compute_targets(
        self, image: ProposalStatistics
    ) -> tuple[Float[Array, "terms proposals classes+1"], Float[Array, " proposals"] | None]:
        """Returns the factors on the features in `cross`, and the proposals' weights in `gram`."""

    def compute_statistics(self, batch: ProposalStatistics) -> SufficientStatistics:
        """Sums over a `batch` of images. An image without labelled pixels adds nothing."""
        targets, weights = jax.vmap(self.compute_targets)(batch)
        features = self.get_features(batch) * jnp.any(batch.areas, axis=1)[:, None, None, None]
        cross, gram = einsum("btqc,bqvf->tvcf", targets, features), None
        if weights is not None:
            gram = einsum("bqvf,bqvg->vfg", features * weights[:, :, None, None], features)
        return SufficientStatistics(jnp.sum(batch.areas > 0, axis=0), cross, gram)

    def get_features(self, batch: ProposalStatistics) -> Float[Array, "*proposals views features"]:
        """Returns the input of the down projection."""
        return batch.embeddings

    @abc.abstractmethod
    def compute_down_projection(
        self, statistics: SufficientStatistics
    ) -> Float[Array, "views classes+1 features"]:
        """Returns `Projection.down_projection` before it is multiplied by `size`."""

    @classmethod
    @abc.abstractmethod
    def compute_up_projection(
        cls, text: TextEmbeddings, negatives: NegativeClasses
    ) -> Float[ndarray, "views classes+1 dim"]:
        """Returns `Projection.up_projection`, which depends only on the class names."""

    def solve(
        self, statistics: SufficientStatistics, up_projection: Float[Array, "views classes+1 dim"]
    ) -> Projection:
        return Projection(self.size * self.compute_down_projection(statistics), up_projection)
