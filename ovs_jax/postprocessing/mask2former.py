"""Mask2Former's post-processing (Cheng et al., 2022), for FC-CLIP, SAN and X-Decoder.

Mask logits are resized to the output size before any threshold or argmax.
"""

import dataclasses

import jax.numpy as jnp

from ovs_jax.core.device import get_activation_dtype
from ovs_jax.core.types import Array, Bool, Float
from ovs_jax.ops.linear import ALIGNMENT
from ovs_jax.ops.resize import Kernel
from ovs_jax.postprocessing.bounds import flag_undominated_rows
from ovs_jax.postprocessing.candidates import (
    InstanceMasks,
    PanopticMasks,
    SemanticMasks,
    select_instances,
)
from ovs_jax.postprocessing.interface import (
    NONE,
    Candidates,
    ClassFlags,
    Postprocessor,
    Prediction,
    Task,
    get_semantic_weights,
)

_MIN_INSTANCE_SCORE = 0.3  # Not applied with `exhaustive`.


@dataclasses.dataclass(frozen=True)
class MaskPostprocessor(Postprocessor):
    """A family's thresholds.

    Attributes:
        kernel: The kernel that resizes masks.
        min_score: The probability that a panoptic segment must exceed.
        min_overlap: The minimum fraction of its mask that must be assigned to a panoptic segment.
        max_instances: The maximum number of (proposal, class) pairs considered as instances.
        exact: Whether exhaustive results include empty instances, as in the official code.
        dtype: The compute dtype.
    """

    kernel: Kernel = "linear"
    min_score: float = 0.8
    min_overlap: float = 0.8
    max_instances: int = 100
    exact: bool = False
    dtype: str = "float32"

    def select(self, prediction: Prediction, flags: ClassFlags, task: Task) -> Candidates:
        logits = prediction.mask_logits.astype(get_activation_dtype(self.dtype))
        prediction = prediction._replace(mask_logits=logits)
        if task.name == "semantic":
            return self._select_semantic(prediction, flags)
        if task.name == "panoptic":
            return self._select_panoptic(prediction, flags)
        return self._select_instances(prediction, flags, task.max_instances or self.max_instances)

    def _select_semantic(self, prediction: Prediction, flags: ClassFlags) -> SemanticMasks:
        weights = get_semantic_weights(prediction, flags).astype(self.dtype)
        padding = 0, -len(prediction.mask_logits) % ALIGNMENT
        return SemanticMasks(
            jnp.pad(prediction.mask_logits, [padding, (0, 0), (0, 0)]),
            jnp.pad(weights, [(0, 0), padding]),
            flag_undominated_rows(weights),
            prediction.valid_size,
        )

    def _select_panoptic(self, prediction: Prediction, flags: ClassFlags) -> PanopticMasks:
        probabilities = prediction.probabilities
        labels, scores = probabilities[:, :-1].argmax(axis=1), probabilities.max(axis=1)
        return PanopticMasks(
            prediction.mask_logits,
            jnp.where(_is_foreground(probabilities) & (scores > self.min_score), labels, NONE),
            scores,
            flags.is_thing[labels],
            jnp.float32(self.min_overlap),
            prediction.valid_size,
        )

    def _select_instances(
        self, prediction: Prediction, flags: ClassFlags, limit: int
    ) -> InstanceMasks:
        probabilities = prediction.probabilities
        pairs = probabilities[:, :-1]
        is_best = pairs == probabilities.max(axis=1, keepdims=True)
        is_best &= _is_foreground(probabilities)[:, None]
        pairs *= flags.exhaustive | (is_best & (pairs > _MIN_INSTANCE_SCORE))
        return InstanceMasks(
            *select_instances(prediction.mask_logits, pairs, flags.is_thing, limit, self.kernel),
            min_score=jnp.where(flags.exhaustive, -1, jnp.float32(_MIN_INSTANCE_SCORE)),
            keep_empty=flags.exhaustive & self.exact,
            valid_size=prediction.valid_size,
        )


def _is_foreground(probabilities: Float[Array, "proposals classes+1"]) -> Bool[Array, " proposals"]:
    """Flags the proposals whose best class is at least as probable as background and no-object."""
    threshold = jnp.maximum(probabilities[:, -1], 1 - probabilities.sum(axis=1))
    return probabilities[:, :-1].max(axis=1) >= threshold
