"""The input and output records of post-processing, and the interface that a family implements."""

import abc
import dataclasses
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Bool, Float, Int
from ovs_jax.ops.resize import Kernel

if TYPE_CHECKING:
    from ovs_jax.postprocessing.windows import Window

NONE = -1
"""The label of an unlabeled pixel, and of an unused row of a `SegmentTable`."""


class Prediction(NamedTuple):
    """One image's `Proposals`, with class probabilities in place of embeddings.

    Padding classes have probability 0. The last column is the background.
    """

    mask_logits: Float[Array, "proposals rows cols"]
    probabilities: Float[Array, "proposals classes+1"]
    assignment_weights: Float[Array, "proposals rows cols"] | None = None
    predicted_iou: Float[Array, " proposals"] | None = None
    frame: Int[Array, "2 2"] | None = None

    @property
    def valid_size(self) -> Int[Array, " 2"] | None:
        """The image's height and width without padding, or None if the family never pads."""
        return None if self.frame is None else self.frame[1]


class ClassFlags(NamedTuple):
    """The traced part of a `PostprocessConfig`: changing it causes no recompilation."""

    is_thing: Bool[Array, " classes+1"]
    exhaustive: Bool[Array, ""]


class Task(NamedTuple):
    """The static part of a `PostprocessConfig`."""

    name: str
    max_instances: int | None = None


@dataclasses.dataclass(frozen=True)
class PostprocessConfig:
    """The requested result of each image. `Segmenter.segment` documents the fields."""

    task: str
    names: tuple[str, ...]
    things: frozenset[int]
    exhaustive: bool
    max_instances: int | None = None  # None selects the family's limit.

    def get_task(self) -> Task:
        return Task(self.task, self.max_instances)

    def get_flags(self, class_capacity: int) -> ClassFlags:
        """Returns the flags for a vocabulary that is padded to `class_capacity` classes."""
        is_thing = np.isin(np.arange(class_capacity + 1), list(self.things))
        return ClassFlags(is_thing, np.array(self.exhaustive))


class SegmentTable(NamedTuple):
    """The segments of one image.

    Attributes:
        labels: Each segment's class, or `NONE` for an unused row.
        scores: Each segment's confidence, from 0 to 1.
        indices: In the instance task, each segment's index into the packed masks. Otherwise the
            segment that each rendered id belongs to.
    """

    labels: Int[Array, " segments"]
    scores: Float[Array, " segments"]
    indices: Int[Array, " segments"]

    def count_masks(self) -> Int[Array, "..."]:
        """Returns how many packed masks the instances use, also for a batch."""
        return ((self.labels != NONE) * (self.indices + 1)).max(axis=-1)


class Candidates(Protocol):
    """A pytree of one image's maps on the mask grid, with the methods that render them."""

    @property
    def maps(self) -> Float[Array, "maps rows cols"]: ...

    @property
    def valid_size(self) -> Int[Array, " 2"] | None: ...

    def get_statistics_shape(self) -> tuple[int, int]:
        """Returns the shape of one image's statistics, also if called on a batch."""

    def render(self, window: "Window") -> tuple[Array, Float[Array, "statistics maps"]]:
        """Returns a window's ids or packed masks, and statistics that are summed over windows."""

    def summarize(self, statistics: Float[Array, "statistics maps"]) -> SegmentTable:
        """Returns the segments, given the sum of all windows' statistics."""


class Postprocessor(abc.ABC):
    """A family's mask resize `kernel`, compute `dtype` and selection. It must be hashable."""

    kernel: Kernel = "linear"
    dtype: str = "float32"

    @abc.abstractmethod
    def select(self, prediction: Prediction, flags: ClassFlags, task: Task) -> Candidates:
        """Runs the steps for one image that are independent of the output size."""


def get_semantic_weights(
    prediction: Prediction, flags: ClassFlags
) -> Float[Array, "classes+1 proposals"]:
    """Returns the probabilities by semantic id: 0 is the background, and `i + 1` is class `i`.

    With `exhaustive`, id 0 gets a negative weight, so that it is below even a score of 0.
    """
    weights = jnp.roll(prediction.probabilities.T, 1, axis=0)
    return weights.at[0].set(jnp.where(flags.exhaustive, -1, weights[0]))
