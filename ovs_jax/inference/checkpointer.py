"""Saves an evaluation's progress: the metric states and the predictions."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from flax import serialization

from ovs_jax.core.distributed import processes
from ovs_jax.core.distributed.processes import Serializable
from ovs_jax.core.errors import UserError
from ovs_jax.core.files import atomic_file
from ovs_jax.core.workdir import SaveTimer
from ovs_jax.data.dataset import Dataset
from ovs_jax.metrics.coco_output import (
    check_prediction_paths,
    check_tasks,
    encode_result,
    write_coco,
)
from ovs_jax.ops.segments import Size
from ovs_jax.postprocessing.segmentation import Segmentation


class EvaluationCheckpointer:
    """Each process of each run writes one file, so a run can resume with any process count.

    `restored` holds the metric states of earlier runs. `timer` restarts at each `save`.
    """

    def __init__(self, directory: Path | None) -> None:
        self._path, self.timer = directory and directory / f"{uuid.uuid4().hex}.tally", SaveTimer()
        self.restored: list[Serializable] = []
        if directory:
            paths = directory.glob("[!.]*.tally")
            self.restored = processes.run_on_primary_host(lambda: list(map(_read_msgpack, paths)))

    def save(self, states: Serializable) -> None:
        """Replaces this process's file. Without a directory, it does nothing."""
        if self._path:
            _write_msgpack(self._path, states)
            self.timer.reset()


class PredictionStore:
    """Holds one file per image. `restored_indices` are those of the images already stored."""

    def __init__(self, directory: Path, dataset: Dataset, tasks: list[str]) -> None:
        self._directory, self._dataset, self._tasks = directory, dataset, tasks
        self._category_ids = dataset.category_ids or range(len(dataset.vocabulary))
        indices = (int(path.stem) for path in directory.glob("[0-9]*.prediction"))
        self.restored_indices = set(processes.run_on_primary_host(lambda: list(indices)))

    def add(self, index: int, results: Mapping[str, Segmentation], size: Size) -> None:
        """Stores the results, by task, of the image at `index` in the dataset."""
        records = {x: encode_result(x, results[x], size, self._category_ids) for x in self._tasks}
        _write_msgpack(self._directory / f"{index}.prediction", records)

    def write_coco_files(self, output: Path) -> None:
        """Writes all predictions to the directory `output`, in dataset order."""
        for task in self._tasks:
            with write_coco(output, task, self._dataset.vocabulary, self._category_ids) as writer:
                for index, reader in enumerate(self._dataset.readers):
                    record = _read_msgpack(self._directory / f"{index}.prediction")[task]
                    writer.add(reader.id, reader.name, record)


@contextlib.contextmanager
def open_prediction_store(
    output: Path, checkpoint_directory: Path | None, dataset: Dataset, tasks: Sequence[str]
) -> Iterator[PredictionStore]:
    """Yields a store in `checkpoint_directory` or, if that is None, a temporary one in `output`."""
    tasks, parent = check_tasks(tasks), checkpoint_directory or output

    def create_directory() -> str:
        check_prediction_paths(output, tasks, (reader.name for reader in dataset.readers))
        output.mkdir(parents=True, exist_ok=True)
        name = "predictions" if checkpoint_directory else f".{uuid.uuid4().hex}.partial"
        (parent / name).mkdir(parents=True, exist_ok=True)
        return name

    directory = parent / processes.run_on_primary_host(create_directory)
    try:
        if not all(processes.all_gather(directory.is_dir())):
            raise UserError(f"Not all processes can access {output}. Use a shared file system.")
        yield PredictionStore(directory, dataset, tasks)
    finally:
        if not checkpoint_directory and processes.is_primary_host():
            shutil.rmtree(directory, ignore_errors=True)


def _write_msgpack(path: Path, value: Serializable) -> None:
    with atomic_file(path) as temporary_path:
        temporary_path.write_bytes(serialization.msgpack_serialize(value))


def _read_msgpack(path: Path) -> Serializable:
    return serialization.msgpack_restore(path.read_bytes())
