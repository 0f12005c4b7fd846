"""The `ovs` subcommands. Each `run_*` function's docstring is its help text."""

import collections
import contextlib
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import ovs_jax
from ovs_jax.core.errors import UserError, format_count, format_list
from ovs_jax.core.ownership import SHEET_PREFIX, OutputKind, check_replaceable
from ovs_jax.core.paths import check_writable_directory
from ovs_jax.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ovs_jax.data.dataset import Dataset

HYPERPARAMETERS = {
    "strength": "ridge: the scale of the logit correction",
    "damping": "ridge: the L2 regularisation weight",
    "mu1": "mada: the regularisation weight towards the identity",
    "penalty": "mada: the weight of masks that do not overlap a class",
    "alpha": "mada: how strongly masks are weighted by area (default: 1)",
}
_LOAD_OPTIONS = (
    *("checkpoint", "dtype", "exact", "short_edge", "long_edge", "seen_classes", "source"),
    *("shard_weights", "micro_batch", "remat"),
)
_MIN_USED_WEIGHT = 0.05  # A domain whose λ is below this for every image is reported as unused.
_MAX_LISTED_CLASSES = 12


def _get_options(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Returns those of the named options that the command has and that are not None."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _load_model(arguments: Namespace) -> "ovs_jax.Segmenter":
    from ovs_jax.adaptation.routing.routers import parse_routing

    options, routing = _get_options(arguments, *_LOAD_OPTIONS), parse_routing(arguments.routing)
    return ovs_jax.load(arguments.model, domains=arguments.domain, routing=routing, **options)


def run_segment(arguments: Namespace) -> None:
    """Segment images into the named classes."""
    from ovs_jax.cli.output_paths import assign_coco_ids, plan_outputs
    from ovs_jax.core import device
    from ovs_jax.data.batching import map_ahead
    from ovs_jax.metrics import coco_output
    from ovs_jax.postprocessing.segmentation import Segmentation

    if arguments.coco:
        coco_output.check_tasks([arguments.task])
    vocabulary = _parse_vocabulary(arguments)
    stems = plan_outputs(arguments.images, arguments.out)
    if arguments.coco:
        coco_output.check_prediction_paths(arguments.out, [arguments.task], (x.name for x in stems))
    model = _load_model(arguments)
    errors: dict[int, UserError] = {}
    options = _get_options(arguments, "task", "exhaustive", "tile", "batch_size")
    results = model.segment_many(list(stems), vocabulary, on_error=errors.__setitem__, **options)
    image_counts: collections.Counter[str] = collections.Counter()
    unused = set(model.domains)
    # Images are prefetched, so each error is recorded before the results after it arrive.
    planned = zip(stems.items(), assign_coco_ids(list(stems)), strict=True)
    readable = (x for i, x in enumerate(planned) if i not in errors)
    categories = range(1, len(vocabulary) + 1)
    coco = coco_output.write_coco(arguments.out, arguments.task, vocabulary, categories)

    def save_result(item: tuple["ovs_jax.Result", Any]) -> tuple["ovs_jax.Result", Any]:
        result, ((_, stem), _) = item
        result.save(stem, overlay=arguments.overlay)
        return item

    threads, items = device.get_host_thread_count(), zip(results, readable, strict=True)
    saved = map_ahead(save_result, items, ahead=2 * threads, threads=threads)
    with coco if arguments.coco else contextlib.nullcontext() as writer:
        for result, ((path, stem), image_id) in saved:
            if writer:
                name = stem.with_name(path.name).relative_to(arguments.out).as_posix()
                objects, size = Segmentation(result.labels, result.segments), result.labels.shape
                record = coco_output.encode_result(arguments.task, objects, size, categories)
                writer.add(image_id, name, record)
            image_counts.update(sorted({segment.name for segment in result.segments}))
            unused -= {name for name, x in result.weights.items() if x >= _MIN_USED_WEIGHT}

    messages = [str(errors[i]) for i in sorted(errors)]
    if len(errors) == len(stems):
        raise UserError("\n".join(messages))
    counts = image_counts.most_common(_MAX_LISTED_CLASSES)
    names = [f"{name} (in {count})" if len(stems) > 1 else name for name, count in counts]
    ellipsis = ", ..." * (len(image_counts) > len(counts))
    print(f"Found: {', '.join(names) or 'none of the classes'}{ellipsis}")
    if len(stems) > 1:
        print(f"Wrote {len(stems) - len(errors)} results to {arguments.out}")
    else:
        print(f"See {stem}.{'overlay' if arguments.overlay else 'labels'}.png")
    for name in sorted(unused):
        reason = "" if arguments.routing else ": no image resembled its training images"
        if reason and len(unused) < len(model.domains):
            reason += ", or another domain matched better"
        if (tile := model.domains[name].report.get("tile")) and not arguments.tile:
            reason = f": it was learned with --tile {tile}"
        print(f'Domain {name!r} was not used{reason}. To use it alone, add --routing "{name}=1".')
    if errors:
        summary = f"Skipped {len(errors)} of {format_count(len(stems), 'image')}."
        raise UserError("\n".join([summary, *messages]))


def _read_classes_file(arguments: Namespace) -> Vocabulary | None:
    from ovs_jax.data.fcclip_vocabularies import read_classes

    return None if arguments.classes_file is None else read_classes(arguments.classes_file)


def _parse_vocabulary(arguments: Namespace) -> Vocabulary:
    vocabulary = _read_classes_file(arguments) or Vocabulary.parse(arguments.classes)
    vocabulary.check_ids_are_indices(arguments.classes_file)
    if arguments.things is None:
        return vocabulary
    things = [name.split("|")[0] for name in arguments.things.split(",") if name.strip()]
    return Vocabulary.of(vocabulary, map(vocabulary.index, things))


def _open_dataset(arguments: Namespace, purpose: str) -> "Dataset":
    options = {"format": arguments.format, "split": arguments.split, "purpose": purpose}
    dataset = ovs_jax.open_dataset(arguments.data, classes=_read_classes_file(arguments), **options)
    split = f", split {dataset.split}" * bool(dataset.split)
    print(f"Reading {format_count(len(dataset), 'image')} as {dataset.format}{split}.", flush=True)
    for note in dataset.notes:
        print(f"note: {note}", flush=True)
    return dataset


@contextlib.contextmanager
def _create_job_options(arguments: Namespace, *names: str) -> Iterator[dict[str, Any]]:
    """Yields a job's options. Unreadable images are skipped, and raise an error at the end."""
    skipped: list[str] = []

    def skip_image(error: UserError) -> None:
        skipped.append(str(error))
        print(f"Skipping an image. {error}", flush=True)

    yield _get_options(arguments, "tile", "batch_size", *names) | {"on_error": skip_image}
    if skipped:
        summary = f"The job finished, but skipped {format_count(len(skipped), 'image')}."
        raise UserError("\n".join([summary, *skipped]))


def _open_training_dataset(arguments: Namespace) -> "Dataset":
    from ovs_jax.adaptation.domain import Domain
    from ovs_jax.adaptation.domain_io import check_destination

    check_destination(arguments.out, overwrite=arguments.overwrite)
    if arguments.on:  # The parent domain supplies the default model and sizes.
        arguments.on = Domain.load(arguments.on)
        arguments.model = arguments.model or arguments.on.model
        for size in ("short_edge", "long_edge", "tile"):
            setattr(arguments, size, getattr(arguments, size) or arguments.on.report.get(size))
    return _open_dataset(arguments, "train")


def _format_scores(kind: str, report: dict[str, Any]) -> str:
    scores = f"{report['miou_before']:.1f} before, {report['miou_after']:.1f} after"
    return f"{kind} mIoU on {format_count(report['left_out'], 'image')}: {scores}"


def run_adapt(arguments: Namespace) -> None:
    """Learn a domain from a few labelled images, in closed form."""
    dataset = _open_training_dataset(arguments)
    option_names = "shots", "method", "seed", "on", *HYPERPARAMETERS
    with _create_job_options(arguments, *option_names) as options:
        domain = _load_model(arguments).adapt(dataset, **options)
        report, images = domain.report, format_count(domain.report["images"], "image")
        settings = ", ".join(f"{name} {value:.4g}" for name, value in report["settings"].items())
        if report["left_out"]:
            print(_format_scores("Cross-validated", report) + ".")
        else:
            print("There are too few images for cross-validation.")
        if settings:
            print(f"Learned from {images} by {report['method']}, with {settings}.")
        else:
            print("No setting clearly improved mIoU, so the domain has no effect. Add images.")
        if missing := report["no_example"]:
            names = format_list(missing, _MAX_LISTED_CLASSES)
            print(f"No image contains {names}. These classes can still be requested.")
        print(f"Wrote {domain.save(arguments.out, overwrite=arguments.overwrite)}")


def run_finetune(arguments: Namespace) -> None:
    """Learn a domain from labelled images, by gradient descent."""
    if arguments.workdir and arguments.workdir.resolve().is_relative_to(arguments.out.resolve()):
        raise UserError(
            f"--workdir {arguments.workdir} is inside --out {arguments.out}, which must hold only "
            "the domain. Choose separate directories."
        )
    dataset = _open_training_dataset(arguments)
    with _create_job_options(arguments, "steps", "seed", "on", "workdir") as options:
        domain = _load_model(arguments).finetune(dataset, **options)
        report, images = domain.report, format_count(domain.report["images"], "image")
        if report["left_out"]:
            detail = f" (step {report['best_step']} of {report['steps']}, trained on {images})."
            print(_format_scores("Validation", report) + detail)
        else:
            print(f"Trained on {images}, too few for a validation split.")
        if report["best_step"] == 0:
            print("No step improved on the initial weights, so they were kept. Add images.")
        print(f"Wrote {domain.save(arguments.out, overwrite=arguments.overwrite)}")


def run_compress(arguments: Namespace) -> None:
    """Write a compressed copy of a fine-tuned domain."""
    from ovs_jax.adaptation.compression import count_bytes
    from ovs_jax.adaptation.domain_io import check_destination

    check_destination(arguments.out, overwrite=arguments.overwrite)
    domain = ovs_jax.Domain.load(arguments.domain)
    compressed = domain.compressed(arguments.factor, arguments.method)
    before, after = (
        count_bytes(domain.compressed_delta or domain.delta),
        count_bytes(compressed.compressed_delta),
    )
    print(f"Compressed the delta from {before / 1e6:.1f} MB to {after / 1e6:.1f} MB.")
    print(f"Wrote {compressed.save(arguments.out, overwrite=arguments.overwrite)}")


def _check_json_option(arguments: Namespace, kind: OutputKind) -> None:
    check_replaceable([arguments.json] if arguments.json else [], kind)


def _write_json_option(arguments: Namespace, kind: OutputKind, value: object) -> None:
    from ovs_jax.core.files import write_json

    if arguments.json:
        _check_json_option(arguments, kind)  # The job itself may have written a file there.
        write_json(arguments.json, value)


def run_evaluate(arguments: Namespace) -> None:
    """Score a model on a labelled dataset."""
    _check_json_option(arguments, OutputKind.SCORES)
    dataset = _open_dataset(arguments, "val").ignore_classes(arguments.ignore)
    with _create_job_options(arguments, "predictions", "workdir") as options:
        scores = _load_model(arguments).evaluate(dataset, tasks=arguments.task, **options)
        print(scores.table())
        _write_json_option(arguments, OutputKind.SCORES, scores)


def run_inspect(arguments: Namespace) -> None:
    """Validate a labelled dataset, count its classes, and draw a contact sheet."""
    from ovs_jax.core.files import atomic_file

    _check_json_option(arguments, OutputKind.INSPECTION)
    check_writable_directory(arguments.out)
    options = _get_options(arguments, "format", "split")
    reports = ovs_jax.inspect(arguments.data, classes=_read_classes_file(arguments), **options)
    for index, report in enumerate(reports):
        print("\n" * bool(index) + str(report))
        if report.images:
            name = re.sub(r"\W+", "-", f"{SHEET_PREFIX} {report.split}").strip("-")
            check_replaceable([path := arguments.out / f"{name}.png"], OutputKind.SHEET)
            with atomic_file(path) as temporary_path:
                report.sheet().save(temporary_path)
            print(f"See {path}")
    _write_json_option(arguments, OutputKind.INSPECTION, [x.summary() for x in reports])
    if count := sum(len(report.problems) for report in reports):
        raise UserError(f"{arguments.data} has {format_count(count, 'problem')}.")


def run_fit_source(arguments: Namespace) -> None:
    """Fit densities to a model's training data, as --routing paper requires."""
    from ovs_jax.training.source_densities import check_source_path

    check_source_path(arguments.out, overwrite=arguments.overwrite)
    dataset = _open_dataset(arguments, "train")
    options = _get_options(arguments, "images", "overwrite", "batch_size")
    print(f"Wrote {_load_model(arguments).fit_source(dataset, arguments.out, **options)}")


def run_export(arguments: Namespace) -> None:
    """Export the model, its domains and fixed classes to run without this package."""
    from ovs_jax.inference.export.exporter import check_export_directory

    check_export_directory(arguments.out)
    vocabulary = _parse_vocabulary(arguments)
    options = _get_options(arguments, "exhaustive", "platform", "batch_size")
    directory = _load_model(arguments).export(arguments.out, vocabulary, **options)
    print(f"Wrote {directory}. Run it with the Model class in its serve.py.")
