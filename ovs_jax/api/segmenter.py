"""`Segmenter`, the entry point for inference, evaluation, adaptation and export."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

from ovs_jax.adaptation.domain import Domain, DomainLike
from ovs_jax.adaptation.routing.routers import Routing, make_router
from ovs_jax.adaptation.stored_keys import STORED_KEYS
from ovs_jax.api.overlay import PreviewSource
from ovs_jax.api.result import Result
from ovs_jax.api.streaming import stream_outputs
from ovs_jax.api.workdirs import describe_base_model, lock_job_workdir
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.distributed import processes
from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.core.files import create_temporary_directory, hash_arrays
from ovs_jax.core.paths import reject_urls, to_local_path
from ovs_jax.data.checks import OnError, check_dataset, check_scorable_labels
from ovs_jax.data.images import ImageLike, expand_images, validate_size
from ovs_jax.data.opening import Data, open_and_log
from ovs_jax.data.tiles import tile_dataset
from ovs_jax.data.vocabulary import Classes, Vocabulary
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.inference.evaluator import evaluate
from ovs_jax.inference.mixture import DecoderMixture
from ovs_jax.inference.pipeline import ImageOutput, Pipeline, get_tile_side
from ovs_jax.inference.predict_fn import PredictFn, PredictParams, create_params, create_predict_fn
from ovs_jax.metrics.score_table import ScoreTable


class Segmenter:
    """A base model with any number of domains. Create one with `ovs_jax.load`.

    Attributes:
        engine: The base model's compiled programs and frozen weights.
        base: The base model's checkpoint.
        domains: The loaded domains, by name.
        mixture: The decoders and the router, on the devices.
    """

    def __init__(
        self, engine: InferenceEngine, base: Checkpoint, domains: Sequence[Domain], routing: Routing
    ) -> None:
        self.engine, self.base = engine, base
        self.domains = {domain.name: domain for domain in domains}
        router = make_router(routing, domains, base.source)
        self.mixture = engine.shard_params(DecoderMixture.create(base.decoder, domains, router))

    def __repr__(self) -> str:
        dtype = self.engine.family.options.dtype
        return f"Segmenter({self.base.model!r}, domains={list(self.domains)}, dtype={dtype!r})"

    def describe(self) -> dict[str, Any]:
        """Returns the names, options and hashes that determine the model's results."""
        digest = hash_arrays(self.mixture._replace(decoder={}), STORED_KEYS)
        base = describe_base_model(self.base, self.engine.family)
        return base | {"domains": list(self.domains), "mix": digest}

    def segment(
        self,
        image: ImageLike,
        classes: Classes | Vocabulary,
        *,
        task: str = "semantic",
        things: Iterable[int] | None = None,
        exhaustive: bool = False,
        output_size: tuple[int, int] | None = None,
        tile: int | bool | None = None,
    ) -> Result:
        """Segments one image into the named classes.

        Args:
            image: A path, a PIL image, or a uint8 RGB array of shape [height, width, 3].
            classes: Class names. A string is one name. A tuple holds synonyms, of which the highest
                score counts. The name "background" matches whatever the others do not.
            task: "semantic", "panoptic" or "instance".
            things: Indices of the countable classes. Defaults to all.
            exhaustive: If true, every pixel gets one of the classes, as in benchmarks. If false,
                pixels that match no class get the label -1.
            output_size: The result's (height, width). Defaults to the image's.
            tile: Segments overlapping tiles with this side in pixels, which preserves detail in
                large images. True selects the model's input size.

        Example:
            >>> result = model.segment("photo.jpg", ["cat", ("sofa", "couch")])
            >>> result.overlay().show()
        """
        if isinstance(image, str | os.PathLike) and Path(image).is_dir():
            raise UserError(f"{image} is a directory. Use segment_many.")
        (result,) = self.segment_many(
            [image],
            classes,
            task=task,
            things=things,
            exhaustive=exhaustive,
            output_size=output_size,
            tile=tile,
        )
        return result

    def segment_many(
        self,
        images: ImageLike | Iterable[ImageLike],
        classes: Classes | Vocabulary,
        *,
        batch_size: int | None = None,
        task: str = "semantic",
        things: Iterable[int] | None = None,
        exhaustive: bool = False,
        output_size: tuple[int, int] | None = None,
        tile: int | bool | None = None,
        on_error: Callable[[int, UserError], None] | None = None,
    ) -> Iterator[Result]:
        """Runs `segment` on a directory or an iterable of images: lazily, in batches, and in order.

        A directory is read in the order of `find_images`. An unreadable image raises a `UserError`
        after the results before it. With `on_error`, it is skipped and `on_error(index, error)` is
        called. The default `batch_size` depends on the model and the device.
        """
        engine, vocabulary = self.engine, Vocabulary.of(classes, things)
        self._check_task(task)
        batch_size = engine.get_batch_size(batch_size, len(vocabulary))
        tile_side = get_tile_side(engine.family, tile)
        if output_size is not None:
            if tile_side:
                raise UserError("Cannot use output_size with tile: tiling keeps the image's size.")
            output_size = validate_size(output_size, "output_size")
        reject_urls(images, "image")
        images = expand_images(images)
        if isinstance(images, Sized) and len(images) == 1 and not tile_side:
            batch_size = 1
        options: dict[str, Any] = {"exhaustive": bool(exhaustive), "batch_size": batch_size}
        pipeline = Pipeline(engine, [self.mixture], vocabulary, [task], **options)

        def create_result(source: PreviewSource, output: ImageOutput) -> Result:
            weights = dict(zip(self.domains, output.weights.tolist(), strict=True))
            return Result(output.results[0], weights, task, vocabulary, source)

        outputs = stream_outputs(pipeline, images, output_size, tile_side, on_error)
        return (create_result(source, output) for source, (output,) in outputs)

    def make_predict_fn(
        self,
        classes: Classes | Vocabulary,
        *,
        task: str = "semantic",
        things: Iterable[int] | None = None,
        exhaustive: bool = False,
        platform: str | None = None,
    ) -> tuple[PredictFn, PredictParams]:
        """Returns `(predict, params)`: a pure function for `jax.jit`, `vmap` or `shard_map`.

        `predict(params, images)` takes a uint8 RGB array of shape [batch, height, width, 3], and
        returns a `PredictOutput` at that size. It includes resizing, routing, per-image decoder
        merging and post-processing. `classes`, `task`, `things` and `exhaustive` are as in
        `segment`. `platform` ("cpu", "cuda" or "tpu"; by default the current one) selects the
        implementations to trace, which differ only in rounding.

        Example:
            >>> predict, params = model.make_predict_fn(["cat", "sofa"])
            >>> labels = jax.jit(predict)(params, images).labels
        """
        self._check_task(task)
        predict = create_predict_fn(self.engine, task, platform)
        vocabulary = Vocabulary.of(classes, things)
        params = create_params(self.engine, self.mixture, vocabulary, exhaustive=bool(exhaustive))
        return predict, params

    def evaluate(
        self,
        data: Data,
        *,
        tasks: str | Sequence[str] | None = None,
        ignore: str | Sequence[str] = (),
        classes: Classes | Vocabulary | None = None,
        format: str | None = None,
        split: str | None = None,
        tile: int | bool | None = None,
        predictions: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        on_error: OnError | None = None,
        workdir: str | os.PathLike[str] | None = None,
    ) -> ScoreTable:
        """Scores the model on a labelled dataset, with `exhaustive=True` and at the labels' size.

        Args:
            data: The directory of a dataset or of one split, such as "camvid/val".
            tasks: Any of "semantic" (mIoU), "panoptic" (PQ) and "instance" (mask AP). Defaults to
                a known benchmark's tasks, otherwise "semantic".
            ignore: Classes to remove from the vocabulary. Their pixels are not scored.
            classes: Replacement names for the dataset's classes. See `open_dataset`.
            format: See `open_dataset`.
            split: Defaults to the validation split.
            tile: As in `segment`.
            predictions: A directory for the panoptic and instance results, in COCO format.
            batch_size: Images per call. The default depends on the model and the device.
            on_error: Called with the error of each unreadable image, which is then skipped.
                Without it, the error is raised.
            workdir: A directory for progress, so that repeating an interrupted call resumes it.

        Returns:
            `miou`, `pq` and `ap` in percent for the requested tasks, the same by class name in
            `per_class`, the number of `images`, and each domain's mean λ in `weights`.
        """
        family = self.engine.family
        directory = None if workdir is None else to_local_path(workdir, "workdir")
        reject_urls(predictions, "predictions")
        dataset = open_and_log(data, format=format, split=split, classes=classes)
        dataset = dataset.ignore_classes([ignore] if isinstance(ignore, str) else ignore)
        if tasks is None:
            tasks = [task for task in dataset.protocol.tasks if task in family.tasks] or "semantic"
        tasks, tile_side = [tasks] if isinstance(tasks, str) else tasks, get_tile_side(family, tile)
        for task in tasks:
            self._check_task(task)
        batch_size = self.engine.get_batch_size(batch_size, len(dataset.vocabulary))
        dataset = check_dataset(dataset, on_error)
        if "semantic" in tasks:
            check_scorable_labels(dataset)
        job, settings = "Segmenter.evaluate", {"tasks": list(tasks), "tile": tile_side}
        with lock_job_workdir(directory, job, dataset, lambda: self.describe() | settings):
            (scores,) = evaluate(
                self.engine,
                [self.mixture],
                dataset,
                tasks=tasks,
                batch_size=batch_size,
                domains=[list(self.domains)],
                tile=tile_side,
                predictions=None if predictions is None else Path(predictions),
                checkpoint_directory=directory and directory / "scores",
            )
        return ScoreTable(scores)

    def adapt(
        self,
        data: Data,
        *,
        shots: int | None = None,
        method: str | None = None,
        seed: int = 0,
        on: DomainLike | None = None,
        batch_size: int | None = None,
        format: str | None = None,
        split: str | None = None,
        tile: int | bool | None = None,
        on_error: OnError | None = None,
        **settings: float,
    ) -> Domain:
        """Learns a new domain in closed form, from the base model. Loaded domains have no effect.

        It takes about as long as segmenting the images. Hyperparameters are selected by
        cross-validation; if no setting improves the mIoU, the domain leaves predictions unchanged.
        `batch_size`, `format` and `on_error` are as in `evaluate`.

        Args:
            data: The directory of a dataset or of one split, such as "camvid/train".
            shots: The number of images to use, selected to cover the classes. Defaults to all.
            method: "ridge" (the default) or "mada".
            seed: Seeds the image selection and the cross-validation folds.
            on: A domain to extend: its decoder is used, and its images' statistics are included.
            split: Defaults to the training split.
            tile: Learns from tiles with this side, for a domain that will be used with `tile`.
            **settings: Hyperparameters to fix: `strength` and `damping` for ridge; `mu1`,
                `penalty` and `alpha` for MADA.

        Returns:
            The domain, to `save` or to pass to `load`. Its `report` has the cross-validated mIoU.

        Example:
            >>> model.adapt("data/shop/train", shots=50).save("domains/shop")
        """
        from ovs_jax.training.closed_form.adapt import adapt

        return adapt(
            self.engine,
            self.base,
            open_and_log(data, format=format, split=split, purpose="train"),
            shots=shots,
            method=method,
            settings=settings,
            seed=seed,
            on=None if on is None else Domain.load(on),
            batch_size=batch_size,
            tile=get_tile_side(self.engine.family, tile),
            on_error=on_error,
        )

    def finetune(
        self,
        data: Data,
        *,
        steps: int | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        on: DomainLike | None = None,
        format: str | None = None,
        split: str | None = None,
        tile: int | bool | None = None,
        on_error: OnError | None = None,
        workdir: str | os.PathLike[str] | None = None,
    ) -> Domain:
        """Learns a new domain by fine-tuning the base decoder. Loaded domains have no effect.

        `data`, `format`, `split`, `tile` and `on_error` are as in `adapt`.

        Args:
            steps: Optimiser steps. The default depends on the number of images.
            seed: Seeds the validation split, the augmentation and the data order.
            batch_size: Images per step. The default depends on the model.
            on: A domain to extend: training starts from its decoder, and images like its own are
                routed to the new domain. Its projection is discarded.
            workdir: A directory for checkpoints, scalars and features, so that repeating an
                interrupted call resumes it. Multi-process runs require a shared one.

        Returns:
            The domain, to `save` or to pass to `load`. Its `report` has the validation mIoU.
        """
        from ovs_jax.training.finetune import finetune
        from ovs_jax.training.inputs.feature_cache import FeatureCache

        tile_side = get_tile_side(self.engine.family, tile)
        directory = to_local_path(workdir, "workdir") if workdir else None
        if processes.is_multi_process() and not directory:
            raise UserError("Multi-process fine-tuning requires a workdir on a shared file system.")
        parent = None if on is None else Domain.load(on)
        dataset = open_and_log(data, format=format, split=split, purpose="train")
        dataset = check_dataset(dataset, on_error)
        training: dict[str, Any] = {"steps": steps, "batch_size": batch_size, "seed": seed}

        def get_settings() -> dict[str, Any]:
            base = describe_base_model(self.base, self.engine.family)
            parent_digest = parent and hash_arrays(parent.delta)
            return base | {"training": training, "tile": tile_side, "on": parent_digest}

        lock = lock_job_workdir(directory, "finetune", dataset, get_settings)
        persistent = directory and contextlib.nullcontext(directory / "features")
        with lock, persistent or create_temporary_directory("features") as feature_directory:
            domain = finetune(
                FeatureCache(self.engine, feature_directory, batch_size),
                self.base,
                tile_dataset(dataset, tile_side) if tile_side else dataset,
                on=parent,
                output_directory=directory and directory / "training",
                **training,
            )
        return dataclasses.replace(domain, report=domain.report | {"tile": tile_side})

    def fit_source(
        self,
        data: Data,
        path: str | os.PathLike[str],
        *,
        images: int = 5000,
        batch_size: int | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Fits densities to the base model's training data, and writes them for `load(source=)`.

        Args:
            data: The directory of that data, such as COCO's training split.
            path: The output file.
            images: The maximum number of images, sampled at random.
            batch_size: As in `evaluate`.
            overwrite: Whether to replace an existing source file at `path`.
        """
        from ovs_jax.training.source_densities import fit_source

        path, dataset = to_local_path(path, "path"), open_and_log(data, purpose="train")
        fit_source(self.engine, self.base, dataset, path, images, batch_size, overwrite)
        return path

    def export(
        self,
        folder: str | os.PathLike[str],
        classes: Classes | Vocabulary,
        *,
        things: Iterable[int] | None = None,
        exhaustive: bool = False,
        platform: str | None = None,
        batch_size: int | None = None,
    ) -> Path:
        """Exports all tasks and the loaded domains to a directory that runs without this package.

        Args:
            folder: A new or empty directory. Its `serve.Model` segments images of any size.
            classes: As in `segment`, as are `things` and `exhaustive`. They are fixed at export.
            platform: The target: "cpu", "cuda" or "tpu". Defaults to the current platform.
            batch_size: Images per call of the exported programs. Defaults to 8, or 1 on a CPU.
        """
        from ovs_jax.inference.export.exporter import export_model

        export_model(
            to_local_path(folder, "folder"),
            self.engine,
            self.mixture,
            Vocabulary.of(classes, things),
            model=self.base.model,
            domains=list(self.domains),
            exhaustive=bool(exhaustive),
            platform=platform,
            batch_size=batch_size,
        )
        return Path(folder)

    def _check_task(self, task: str) -> None:
        if task not in (tasks := self.engine.family.tasks):
            raise create_unknown_name_error(f"task for {self.base.model}:", task, tasks)
