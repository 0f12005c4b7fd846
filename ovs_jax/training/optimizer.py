"""The optimizer and its learning rate schedules."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ovs_jax.core.types import Array, Float, Int, Params
from ovs_jax.models.interface import TrainConfig

_DECAY_FRACTIONS = 0.889, 0.963
"""The fractions of a run at which the "steps" schedule divides the learning rate by 10."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer's part of a `TrainConfig`, which documents the fields, as a pytree.

    The arrays are arguments of the compiled step, so runs that differ only in learning rate or
    length share one program. `decay_steps` are the boundaries of the "steps" schedule.
    """

    learning_rate: Float[Array, ""]
    step_count: Int[Array, ""]
    decay_steps: Int[Array, " 2"]
    schedule: str = dataclasses.field(metadata={"static": True})
    weight_decay: float = dataclasses.field(metadata={"static": True})
    clip_norm: float = dataclasses.field(metadata={"static": True})
    beta2: float = dataclasses.field(metadata={"static": True})
    undecayed: str | None = dataclasses.field(metadata={"static": True})
    trained: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_recipe(cls, recipe: TrainConfig) -> "OptimizerConfig":
        return cls(
            learning_rate=np.array(recipe.learning_rate, np.float32),
            step_count=np.array(recipe.steps, np.int32),
            decay_steps=np.array([round(recipe.steps * x) for x in _DECAY_FRACTIONS], np.int32),
            schedule=recipe.schedule,
            weight_decay=recipe.weight_decay,
            clip_norm=recipe.clip_norm,
            beta2=recipe.beta2,
            undecayed=recipe.undecayed,
            trained=recipe.trained,
        )

    def compute_learning_rate(self, update_count: Int[Array, ""]) -> Float[Array, ""]:
        """Returns the learning rate after `update_count` updates, from 0 to `step_count - 1`.

        Optax's schedules compute the same values, but reject a traced `step_count`.
        """
        if self.schedule == "steps":
            factor = 0.1 ** jnp.sum(update_count >= self.decay_steps)
        elif self.schedule == "polynomial":
            factor = jnp.power(1 - update_count / self.step_count, 0.9)
        else:
            warmup_steps = self.step_count // 20
            fraction = (update_count - warmup_steps) / (self.step_count - warmup_steps)
            factor = jnp.where(
                update_count < warmup_steps,
                (update_count + 1) / (warmup_steps + 1),
                (1 + jnp.cos(jnp.pi * fraction)) / 2,
            )
        return self.learning_rate * factor


def make_optimizer(config: OptimizerConfig) -> optax.GradientTransformation:
    """Returns AdamW with gradient clipping. The structure of its state is stored in checkpoints."""

    def matches_path(pattern: str, path: jax.tree_util.KeyPath) -> bool:
        return bool(re.search(pattern, jax.tree_util.keystr(path, simple=True, separator=".")))

    def is_decayed(path: jax.tree_util.KeyPath, x: Array) -> bool:
        return not matches_path(config.undecayed, path) if config.undecayed else x.ndim > 1

    def get_frozen_mask(params: Params) -> Params:
        return jax.tree.map_with_path(lambda x, _: not matches_path(config.trained, x), params)

    adamw = optax.adamw(
        config.compute_learning_rate,
        b2=config.beta2,
        weight_decay=config.weight_decay,
        mask=lambda params: jax.tree.map_with_path(is_decayed, params),
    )
    # A delta that never gets a gradient stays 0, so its decay is 0 too.
    freeze = optax.masked(optax.set_to_zero(), get_frozen_mask)
    return optax.chain(freeze, optax.clip_by_global_norm(config.clip_norm), adamw)
