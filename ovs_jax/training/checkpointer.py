"""The files of a training run: checkpoints to resume from, and scalars for TensorBoard."""

import collections
import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ovs_jax.core.distributed import processes
from ovs_jax.core.errors import UserError, summarize_error
from ovs_jax.core.types import Params, PyTree

_log = logging.getLogger(__name__)

_PROGRESS_KEYS = {
    "step": "step",
    "best_step": "best_step",
    "initial_score": "before",
    "best_score": "after",
    "nonfinite_step_count": "unsound",
}
"""The stored key of each field of `TrainProgress`."""


@dataclasses.dataclass
class TrainProgress:
    """The counters of a run. The seed and `step` determine the random state and the next batch."""

    step: int = 0  # The number of completed steps.
    best_step: int = 0  # By validation score, or 0 if no step improved on the initial weights.
    initial_score: float | None = None
    best_score: float | None = None
    nonfinite_step_count: int = 0  # Consecutive skipped steps, up to the latest.


class CheckpointArrays(NamedTuple):
    """The arrays of a checkpoint. The field names are the stored keys."""

    delta: Params
    optimiser: PyTree
    best: Params  # The delta of `TrainProgress.best_step`.


class TrainingCheckpointer:
    """Saves and restores the latest checkpoint in `directory`."""

    def __init__(self, directory: Path) -> None:
        import orbax.checkpoint as ocp

        self._directory, self._args = directory, ocp.args
        # Asynchronous directory creation requires that all processes have made the same number of
        # saves, but only the primary one saves domains.
        async_options = ocp.AsyncOptions(create_directories_asynchronously=False)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, cleanup_tmp_directories=True, async_options=async_options
        )
        with self._translate_errors("write"):
            path = directory.resolve() / "checkpoints"
            self._manager = ocp.CheckpointManager(path, options=options)
        self.initial_step: int = self._manager.latest_step() or 0  # Where a run resumes.

    @contextlib.contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises plain exceptions.
            advice = (
                "Remove that directory to restart." if action == "read" else "Is the disk full?"
            )
            raise UserError(
                f"Cannot {action} the checkpoint in {self._directory} ({summarize_error(error)}). "
                + advice
            ) from error

    def restore(self, template: CheckpointArrays) -> tuple[CheckpointArrays, TrainProgress]:
        """Returns the checkpoint of `initial_step`, with the shardings of `template`."""
        args = self._args
        items = args.Composite(state=args.StandardRestore(template), position=args.JsonRestore())
        with self._translate_errors("read"):
            restored = self._manager.restore(self.initial_step, args=items)
        _log.info("Resuming from step %d", self.initial_step)
        fields = {field: restored["position"][key] for field, key in _PROGRESS_KEYS.items()}
        return restored["state"], TrainProgress(**fields)

    def save(self, arrays: CheckpointArrays, progress: TrainProgress) -> None:
        """Returns once `arrays` are on the host and may be donated. A thread writes the files."""
        args = self._args
        stored = {key: getattr(progress, field) for field, key in _PROGRESS_KEYS.items()}
        items = args.Composite(state=args.StandardSave(arrays), position=args.JsonSave(stored))
        with self._translate_errors("write"):
            self._manager.save(progress.step, args=items)

    def close(self) -> None:
        """Waits until the last checkpoint is written."""
        with self._translate_errors("write"):
            self._manager.close()


class ScalarWriter:
    """A queue of scalars for TensorBoard, so that the caller can write them between steps.

    Only the primary process writes, and only if `directory` is given. Scalars that an interrupted
    run logged after `initial_step` are discarded.
    """

    def __init__(self, directory: Path | None, initial_step: int) -> None:
        self._queue: collections.deque[tuple[int, Mapping[str, float]]] = collections.deque()
        self._writer: Any = None
        if directory and processes.is_primary_host():
            import tensorboardX

            self._writer = tensorboardX.SummaryWriter(
                str(directory), purge_step=initial_step + 1, flush_secs=10
            )

    def enqueue_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        if self._writer:
            self._queue.append((step, scalars))

    def write_queued(self, max_step_count: int) -> None:
        """Writes the scalars of the oldest `max_step_count` steps in the queue."""
        for _ in range(min(max_step_count, len(self._queue))):
            step, scalars = self._queue.popleft()
            for name, value in scalars.items():
                self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        if self._writer:
            self.write_queued(len(self._queue))
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self.flush()
            self._writer.close()
