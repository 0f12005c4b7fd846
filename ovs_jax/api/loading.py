"""Builds a `Segmenter` from a model name, a checkpoint and domains."""

import collections
import dataclasses
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from ovs_jax.adaptation.domain import Domain, DomainLike
from ovs_jax.adaptation.routing.routers import Routing
from ovs_jax.adaptation.routing.source_densities import load_source
from ovs_jax.api.segmenter import Segmenter
from ovs_jax.core import device
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.compilation_cache import cache_compilations
from ovs_jax.core.distributed import sharding
from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.core.paths import reject_urls, to_local_path
from ovs_jax.inference.engine import InferenceEngine
from ovs_jax.models.interface import Options
from ovs_jax.models.presets import PRESETS, Preset, resolve_preset

_log = logging.getLogger(__name__)

DTYPES = ("float32", "bfloat16")


def load(
    name: str | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    domains: DomainLike | Iterable[DomainLike] = (),
    routing: Routing = None,
    dtype: str | None = None,
    exact: bool = False,
    short_edge: int | None = None,
    long_edge: int | None = None,
    seen_classes: str | os.PathLike[str] | None = None,
    source: str | os.PathLike[str] | None = None,
    shard_weights: bool = False,
    micro_batch: int | None = None,
    remat: bool = False,
) -> Segmenter:
    """Loads a model. The first call downloads its weights.

    Args:
        name: "siglip" (the default), which is the version that `domains` were learned on, or else
            the newest; a version such as "siglip_v1"; or "fcclip_l", "san_b16", "san_l14",
            "xdecoder_t" or "xdecoder_l".
        checkpoint: Replaces the default weights: an official file for a published model, or an
            output of `configs/train_source.py` for siglip.
        domains: Domain directories, or domains returned by `adapt` or `finetune`.
        routing: None for the default router, "paper" or a `PaperRouting` for the paper's, or a
            mapping from domain names to fixed weights.
        dtype: "float32" or "bfloat16". Defaults to the faster one on this device.
        exact: Reproduces the authors' benchmark protocol exactly. For siglip, that is the default.
        short_edge: The short side that images are resized to. Defaults to the authors' value; for
            siglip, 384 on the 4:3 canvas.
        long_edge: The maximum long side of the resized image.
        seen_classes: FC-CLIP's training vocabulary file. By default the authors' is downloaded.
        source: A file from `Segmenter.fit_source`, for "paper" routing with a published model.
        shard_weights: Splits weights, deltas and optimiser state across devices, instead of
            replicating them.
        micro_batch: The maximum images per device in one training pass. Gradients accumulate.
        remat: Recomputes activations in the backward pass, to save training memory.

    Example:
        >>> model = ovs_jax.load("siglip", domains=["domains/street"])
    """
    if isinstance(domains, str | os.PathLike | Domain):
        domains = [domains]
    loaded = [Domain.load(domain) for domain in domains]
    layout = sharding.Layout(shard_weights, micro_batch, remat)
    path = None if checkpoint is None else to_local_path(checkpoint, "checkpoint")
    reject_urls(seen_classes, "seen_classes")
    reject_urls(source, "source")
    version = next((domain.model for domain in loaded), None)
    if path and isinstance(PRESETS[resolve_preset(name, version)], Preset):
        version = Checkpoint.load(path).model
    preset = resolve_preset(name, version)
    sizes = {"short_edge": short_edge, "long_edge": long_edge}
    options = create_options(dtype, exact=bool(exact), seen_classes=seen_classes, **sizes)
    family, base = PRESETS[preset].open(preset, options, path)
    if source is not None:
        base = dataclasses.replace(base, source=load_source(Path(source), base))
    _check_domains(loaded, base, options)
    frozen = family.load_frozen(base.constants)
    engine = InferenceEngine(family, frozen, sharding.make_mesh(), layout)
    return Segmenter(engine, base, loaded, routing)


def create_options(dtype: str | None = None, **options: Any) -> Options:
    """Returns `Options`, with this device's default `dtype`, and enables the compilation cache."""
    if dtype not in (None, *DTYPES):
        raise create_unknown_name_error("dtype", dtype, DTYPES)
    cache_compilations()
    return Options(dtype or device.get_fastest_dtype(jax.local_devices()[0]), **options)


def _check_domains(domains: list[Domain], base: Checkpoint, options: Options) -> None:
    for name, count in collections.Counter(domain.name for domain in domains).items():
        if count > 1:
            raise UserError(f"Two domains are named {name!r}. Rename one of the directories.")
    for domain in domains:
        domain.check_base(base)
        for option in ("short_edge", "long_edge"):
            if (value := domain.report.get(option)) != getattr(options, option):
                message = "Domain %r was learned with %s=%s, and is most accurate with that value."
                _log.warning(message, domain.name, option, value)
