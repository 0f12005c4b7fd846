"""The training loop of a decoder, for any family, on all devices of all processes.

The host dispatches steps without waiting for their results. At a synchronization point it fetches
the metrics of all steps since the previous one, and may then validate, save or stop.
"""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.distributed import processes, sharding
from ovs_jax.core.errors import UserError
from ovs_jax.core.progress import track_progress
from ovs_jax.core.types import Params
from ovs_jax.core.workdir import SaveTimer
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import TrainConfig, Weights
from ovs_jax.training.checkpointer import (
    CheckpointArrays,
    ScalarWriter,
    TrainingCheckpointer,
    TrainProgress,
)
from ovs_jax.training.inputs.batches import Batch, WeightedDataSource
from ovs_jax.training.train_step import Objective, Regularizer, StepMetrics, TrainStep

_log = logging.getLogger(__name__)

_VALIDATION_COUNT = 6
"""The number of validations in a run, in addition to that of the initial weights."""

_MAX_NONFINITE_STEPS = 10

_MAX_STEPS_IN_FLIGHT = 3
"""Dispatched steps that have not finished. Each holds its batches in device memory."""

_MAX_SYNC_STEPS = 100
_SYNC_SECONDS = 2.0
"""The limits of the interval between synchronization points, which is at least one step."""

_stack_arrays = jax.jit(jnp.stack)


class DivergenceError(UserError):
    """The training loss is not finite."""

    @classmethod
    def at_step(cls, step: int) -> "DivergenceError":
        return cls(
            f"The loss is not finite at step {step}, so training has stopped and those weights "
            "are discarded. Use a lower learning_rate, or dtype float32."
        )


class TrainResult(NamedTuple):
    """The best step of a run, and the validation scores if there are any."""

    delta: Params  # The step's decoder minus the initial one.
    step: int  # 0 if no step improved on the initial weights.
    initial_score: float | None
    best_score: float | None


class _TrainRun:
    """The state of a run, and the metrics of its steps that the host has not fetched yet."""

    def __init__(self, objective: Objective, recipe: TrainConfig, writer: ScalarWriter) -> None:
        self._objective, self._step_count, self._writer = objective, recipe.steps, writer
        self._train_step = TrainStep(objective, recipe)
        self.best_delta = objective.make_zero_delta()
        self.progress = TrainProgress()
        self.loader = objective.make_loader(recipe.steps)
        self._pending_metrics: list[StepMetrics] = []
        self._recent_terms = collections.defaultdict[str, list[float]](list)
        self._latest_batches: list[Batch] = []
        self._unchecked_step: int | None = None  # The latest update, until `check_loss_finite`.

    def run_step(self, batches: list[Batch]) -> None:
        """Dispatches a step, once fewer than `_MAX_STEPS_IN_FLIGHT` are unfinished."""
        if len(self._pending_metrics) >= _MAX_STEPS_IN_FLIGHT:
            jax.block_until_ready(self._pending_metrics[-_MAX_STEPS_IN_FLIGHT])
        self._pending_metrics.append(self._train_step(batches))
        self._latest_batches = batches
        self.progress.step += 1
        # Writing a whole interval's scalars at once would leave the device idle.
        self._writer.write_queued(2)

    def fetch_metrics(self) -> None:
        """Waits for all dispatched steps, and records their metrics from a single transfer.

        Raises:
            Diverged: If `_MAX_NONFINITE_STEPS` consecutive steps, or all steps, were skipped.
        """
        pending, self._pending_metrics = self._pending_metrics, []
        padded = pending + pending[:1] * (_MAX_SYNC_STEPS - len(pending))  # For one compilation.
        rows = sharding.fetch_to_host(_stack_arrays([x.values for x in padded]))[: len(pending)]
        first_step = self.progress.step - len(pending) + 1
        for step, (nonfinite_step_count, *values) in enumerate(rows.tolist(), first_step):
            self.progress.nonfinite_step_count = int(nonfinite_step_count)
            if nonfinite_step_count >= min(_MAX_NONFINITE_STEPS, self._step_count):
                raise DivergenceError.at_step(step)
            if nonfinite_step_count:
                _log.warning("Step %d is skipped: its loss or its gradient is not finite.", step)
                continue
            self._unchecked_step = step
            terms = dict(zip(pending[0].names, values, strict=True))
            for name, value in terms.items():
                self._recent_terms[name].append(value)
            scalars = {f"loss/{name}": value for name, value in terms.items()}
            self._writer.enqueue_scalars(step, scalars | {"loss/total": sum(values)})

    def check_loss_finite(self) -> None:
        """Raises `DivergenceError` unless the current weights' loss on the last batch is finite.

        Finite weights can be large enough to overflow the loss.
        """
        step, self._unchecked_step = self._unchecked_step, None
        if step is None:
            return
        is_latest = step == self.progress.step
        batches = self._latest_batches if is_latest else self.loader.load_step(step - 1)
        metrics = self._train_step(batches, is_update=False)
        if not np.isfinite(sharding.fetch_to_host(metrics.values)).all():
            raise DivergenceError.at_step(self.progress.step)

    def fetch_decoder(self) -> Params:
        """Returns the current decoder on the host."""
        parts = self._objective.start.decoder, self._train_step.state.delta
        return jax.tree.map(np.add, *sharding.fetch_to_host(parts))

    def validate_step(self, score_fn: Callable[[Params, int], float] | None) -> None:
        """Scores the current step, keeps it if it is the best, and logs the recent mean losses."""
        progress, step = self.progress, self.progress.step
        score = score_fn(self.fetch_decoder(), step) if score_fn else None
        if score is None:
            is_best = step == self._step_count
        else:  # Scores saturate on a small validation set, so a tie goes to the later step.
            is_best = score > (progress.initial_score or 0) and score >= (progress.best_score or 0)
            self._writer.enqueue_scalars(step, {"left_out_miou": score})
        if is_best:
            self.check_loss_finite()
            self.best_delta = jax.tree.map(jnp.copy, self._train_step.state.delta)
            progress.best_step, progress.best_score = step, score
        means = ", ".join(f"{name} {np.mean(x):.3f}" for name, x in self._recent_terms.items())
        self._recent_terms.clear()
        suffix = "" if score is None else f"; validation mIoU {score:.1f}"
        _log.info("step %d: %s%s", step, means, suffix)

    def save_checkpoint(self, checkpointer: TrainingCheckpointer) -> None:
        self.check_loss_finite()
        self._writer.flush()
        checkpointer.save(self._get_checkpoint_arrays(), self.progress)

    def restore_checkpoint(self, checkpointer: TrainingCheckpointer) -> None:
        arrays, self.progress = checkpointer.restore(self._get_checkpoint_arrays())
        self.best_delta = arrays.best
        self._train_step.restore_state(
            arrays.delta, arrays.optimiser, self.progress.step, self.progress.nonfinite_step_count
        )

    def _get_checkpoint_arrays(self) -> CheckpointArrays:
        state = self._train_step.state
        return CheckpointArrays(state.delta, state.optimizer_state, self.best_delta)


def _choose_sync_interval(step_count: int, seconds: float) -> int:
    """Returns the steps until the next synchronization, given that `step_count` took `seconds`.

    Processes cannot agree on a time without communicating, so they agree on a number of steps.
    """
    return int(np.clip(step_count * _SYNC_SECONDS / max(seconds, 1e-9), 1, _MAX_SYNC_STEPS))


def train(
    engine: InferenceEngine,
    sources: Sequence[WeightedDataSource],
    start: Weights,
    recipe: TrainConfig,
    *,
    seed: int,
    score_fn: Callable[[Params, int], float] | None = None,
    output_directory: Path | None = None,
    regularizer: Regularizer | None = None,
) -> TrainResult:
    """Trains `start.decoder` with its family's loss.

    The optimized variable is the difference from `start`, so weight decay pulls towards `start`.

    Args:
        sources: The training data. Their weighted losses are summed.
        seed: For the order of examples and for the random numbers of the loss.
        score_fn: Returns the validation score of a decoder, given also its step number. Without
            it, the last step is kept.
        output_directory: For checkpoints and scalars. A run resumes from the checkpoint there.

    Raises:
        Diverged: If 10 consecutive steps are not finite, or the loss of weights to save is not.
        processes.Terminated: After saving a checkpoint on SIGTERM.
    """
    objective = Objective(engine, sources, start, seed, regularizer)
    validation_steps = {
        round(recipe.steps * (i + 1) / _VALIDATION_COUNT) for i in range(_VALIDATION_COUNT)
    }
    with contextlib.ExitStack() as stack:
        sigterm = stack.enter_context(processes.defer_sigterm(bool(output_directory)))
        checkpointer = None
        if output_directory:
            checkpointer = TrainingCheckpointer(output_directory)
            stack.callback(checkpointer.close)
        writer = ScalarWriter(output_directory, checkpointer.initial_step if checkpointer else 0)
        stack.callback(writer.close)

        run, save_timer = _TrainRun(objective, recipe, writer), SaveTimer()
        if checkpointer and checkpointer.initial_step:
            run.restore_checkpoint(checkpointer)
        elif score_fn:
            run.progress.initial_score = run.progress.best_score = score_fn(run.fetch_decoder(), 0)

        def get_requests() -> list[bool]:
            """Returns whether this process has to stop, and whether a checkpoint is due."""
            return [sigterm.is_set(), checkpointer is not None and save_timer.is_due()]

        sync_step, sync_time, sync_interval = run.progress.step, time.monotonic(), 1
        for batches in track_progress(
            run.loader.iterate_steps(sync_step), "Training", recipe.steps - sync_step
        ):
            run.run_step(batches)
            step = run.progress.step
            # A single process needs no agreement, so it handles a request immediately.
            is_requested = not processes.is_multi_process() and any(get_requests())
            if not (is_requested or step in validation_steps or step - sync_step >= sync_interval):
                continue
            run.fetch_metrics()
            local_interval = _choose_sync_interval(step - sync_step, time.monotonic() - sync_time)
            if step in validation_steps:
                run.validate_step(score_fn)
            intervals, stop_flags, save_flags = zip(
                *processes.all_gather([local_interval, *get_requests()]), strict=True
            )
            if checkpointer and (any(stop_flags + save_flags) or step == recipe.steps):
                run.save_checkpoint(checkpointer)
                save_timer.reset()
            if any(stop_flags):
                raise processes.Terminated
            sync_step, sync_time, sync_interval = step, time.monotonic(), min(intervals)
    progress = run.progress
    best_delta = sharding.fetch_to_host(run.best_delta)
    return TrainResult(best_delta, progress.best_step, progress.initial_score, progress.best_score)
