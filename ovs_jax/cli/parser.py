"""The argument parser of the `ovs` command. It must not import JAX."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import ovs_jax
from ovs_jax.cli import commands
from ovs_jax.data.formats import FORMATS
from ovs_jax.ops import TASKS


def _add_model_options(parser: ArgumentParser, *, batching: bool = True) -> None:
    add = parser.add_argument_group("model options").add_argument
    models = "siglip (default), fcclip_l, san_b16, san_l14, xdecoder_t or xdecoder_l"
    add("--model", metavar="NAME", help=models)
    add("--checkpoint", metavar="FILE", help="an official checkpoint, or one that you trained")
    add("--domain", action="append", default=[], help="a domain directory; can be repeated")
    add("--routing", metavar="RULE", help='"paper", or fixed weights such as "street=1,shop=0.5"')
    add("--dtype", metavar="D", help="float32 or bfloat16 (default: the faster on this device)")
    add("--exact", action="store_true", help="reproduce the model authors' benchmark protocol")
    add("--short-edge", type=int, metavar="N", help="resize images to this short side")
    add("--long-edge", type=int, metavar="N", help="the maximum long side after resizing")
    add("--seen-classes", metavar="FILE", help="FC-CLIP's training vocabulary")
    add("--source", metavar="FILE", help="densities from fit-source, for --routing paper")
    if batching:
        add("--batch-size", type=int, metavar="N", help="images per call")
        add("--shard-weights", action="store_true", help="split the weights across devices")


def _add_class_options(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--classes", help='commas separate classes, | separates synonyms: "cat,sofa|couch"')
    add("--classes-file", metavar="FILE", help="one class per line; commas separate synonyms")
    add = parser.add_argument
    add("--things", metavar="NAMES", help="the countable classes (default: all)")
    add("--exhaustive", action="store_true", help="every pixel gets one of the classes")


def _add_data_options(parser: ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a dataset's directory or file, or tfds:NAME")
    add = parser.add_argument_group("data options").add_argument
    add("--format", metavar="NAME", help=f"overrides format detection: {', '.join(FORMATS)}")
    add("--split", metavar="NAME", help="default: train for learning, val for scoring")
    add("--classes-file", metavar="FILE", help="replacement class names, or fcclip:NAME")


def create_parser() -> ArgumentParser:
    parser = ArgumentParser("ovs", description="Segment images into any classes that you name.")
    parser.add_argument("--version", action="version", version=ovs_jax.__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(
        run: Callable[[Namespace], None], *option_groups: Callable[[ArgumentParser], None]
    ) -> ArgumentParser:
        name = run.__name__.removeprefix("run_").replace("_", "-")
        command = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        for add_options in option_groups:
            add_options(command)
        return command

    segment = add_command(commands.run_segment, _add_class_options, _add_model_options)
    adapt = add_command(commands.run_adapt, _add_data_options, _add_model_options)
    finetune = add_command(commands.run_finetune, _add_data_options, _add_model_options)
    compress = add_command(commands.run_compress)
    evaluate = add_command(commands.run_evaluate, _add_data_options, _add_model_options)
    inspect = add_command(commands.run_inspect, _add_data_options)
    export = add_command(commands.run_export, _add_class_options)
    fit_source = add_command(commands.run_fit_source, _add_data_options, _add_model_options)

    for add in (x.add_argument for x in (segment, adapt, finetune, evaluate)):
        text = "split images into tiles of N pixels (without N: the model's input size)"
        add("--tile", type=int, nargs="?", const=True, metavar="N", help=text)
    for add in (x.add_argument for x in (adapt, finetune, compress)):
        add("--out", type=Path, required=True, metavar="DOMAIN", help="the output directory")
        add("--overwrite", action="store_true", help="replace an existing domain")
    for add in (adapt.add_argument, finetune.add_argument):
        add("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")
        add("--on", metavar="DOMAIN", help="start from this domain instead of the base model")
    for add in (finetune.add_argument, evaluate.add_argument):
        add("--workdir", type=Path, metavar="DIR", help="save progress here; rerun to resume")

    add = segment.add_argument
    add("images", nargs="+", type=Path, metavar="IMAGE_OR_DIRECTORY")
    add("--out", type=Path, required=True, metavar="DIR", help="for labels, overlays and JSON")
    add("--task", choices=TASKS, default="semantic", help="default: semantic")
    add("--no-overlay", dest="overlay", action="store_false", help="write only labels and JSON")
    add("--coco", action="store_true", help="also write the objects as COCO JSON")

    adapt.add_argument("--shots", type=int, metavar="N", help="use N images that cover the classes")
    adapt.add_argument("--method", choices=("ridge", "mada"), help="default: ridge")
    add = adapt.add_argument_group("hyperparameters (default: cross-validated)").add_argument
    for name, text in commands.HYPERPARAMETERS.items():
        add(f"--{name}", type=float, metavar="X", help=text)

    add = finetune.add_argument
    add("--steps", type=int, metavar="N", help="optimiser steps (default: set by the image count)")
    add("--micro-batch", type=int, metavar="N", help="the maximum images per device in one pass")
    add("--remat", action="store_true", help="recompute activations to save memory")

    add = compress.add_argument
    add("domain", type=Path, metavar="DOMAIN")
    add("--factor", type=float, default=10, metavar="X", help="the compression ratio (default: 10)")
    add("--method", choices=("low_rank", "pruned"), default="low_rank", help="default: low_rank")

    add = evaluate.add_argument
    text = "can be repeated (default: a known benchmark's tasks, otherwise semantic)"
    add("--task", choices=TASKS, action="append", help=text)
    add("--ignore", action="append", default=[], metavar="CLASS", help="do not score this class")
    add("--json", type=Path, metavar="FILE", help="also write the scores to this file")
    add("--predictions", type=Path, metavar="DIR", help="also write the results as COCO JSON")

    add = inspect.add_argument
    add("--out", type=Path, default=Path(), metavar="DIR", help="for the contact sheets")
    add("--json", type=Path, metavar="FILE", help="also write the report to this file")

    _add_model_options(export, batching=False)
    add = export.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    add("--platform", metavar="NAME", help="cpu, cuda or tpu (default: the current platform)")
    add("--batch-size", type=int, metavar="N", help="images per call (default: 8, or 1 on a CPU)")

    add = fit_source.add_argument
    add("--out", type=Path, required=True, metavar="FILE", help="the output file, for --source")
    add("--images", type=int, default=5000, metavar="N", help="use at most N (default: 5000)")
    add("--overwrite", action="store_true", help="replace an existing source file")
    return parser
