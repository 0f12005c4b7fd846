"""The record of one learned domain. `domain_io` defines its stored formats."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ovs_jax.adaptation.compression import compress_delta, decompress_delta
from ovs_jax.adaptation.domain_io import check_destination, read_domain_fields, write_domain
from ovs_jax.adaptation.routing.density import Densities, Embeddings
from ovs_jax.adaptation.routing.support import SupportEstimator
from ovs_jax.adaptation.solvers.interface import SufficientStatistics
from ovs_jax.adaptation.solvers.projection import Projection
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.downloads import check_shapes
from ovs_jax.core.errors import UserError
from ovs_jax.core.paths import to_local_path
from ovs_jax.core.types import Params


@dataclasses.dataclass(frozen=True, eq=False)
class Domain:
    """A base model's adaptation to one image distribution. It holds embeddings, but no images.

    Attributes:
        name: Its key in `Result.weights`. A loaded domain is named after its directory.
        model: The name of the base model's preset.
        fingerprint: The hash of the base model's weights. Other weights are rejected.
        classes: The training classes, each with its synonyms.
        report: The method, its settings and the validation scores.
        embeddings: Of the training set, for refitting the routers when images are added.
        densities: The parameters of `PaperRouter`.
        support: The parameters of the default router, `SupportRouter`.
        delta: The fine-tuned decoder minus the base decoder, if it was fine-tuned.
        projection: The linear map of proposal embeddings, if it was adapted.
        sums: The statistics that `projection` was solved from, to which images can be added.
        compressed_delta: If set, `delta` was expanded from it, and it is stored instead.
    """

    name: str
    model: str
    fingerprint: str
    classes: tuple[tuple[str, ...], ...] = dataclasses.field(repr=False)
    report: dict[str, Any]
    embeddings: Embeddings = dataclasses.field(repr=False)
    densities: Densities = dataclasses.field(repr=False)
    support: SupportEstimator = dataclasses.field(repr=False)
    delta: Params | None = dataclasses.field(default=None, repr=False)
    projection: Projection | None = dataclasses.field(default=None, repr=False)
    statistics: SufficientStatistics | None = dataclasses.field(default=None, repr=False)
    compressed_delta: Params | None = dataclasses.field(default=None, repr=False)

    def check_base(self, base: Checkpoint) -> None:
        """Raises a `UserError` unless this domain was learned on `base`."""
        if self.fingerprint != base.fingerprint:
            raise UserError(
                f"The domain {self.name!r} was learned on other weights ({self.model}, "
                f"{self.fingerprint[:8]}) than these ({base.model}, {base.fingerprint[:8]}). "
                "Load it with its original model and checkpoint, or train it again."
            )
        if self.delta is not None:
            check_shapes(self.delta, base.decoder, f"The domain {self.name!r}")

    def decoder(self, base: Checkpoint) -> Params:
        """Returns the decoder parameters at λ = 1."""
        return jax.tree.map(np.add, base.decoder, self.delta) if self.delta else base.decoder

    def compressed(self, factor: float = 10, method: str = "low_rank") -> "Domain":
        """Returns a copy with an approximate delta that takes less disk space.

        Args:
            factor: The compression ratio.
            method: "low_rank" or "pruned".
        """
        if not self.delta:
            raise UserError(f"The domain {self.name!r} was not fine-tuned, so it has no delta.")
        compressed = compress_delta(jax.device_get(self.delta), method, factor)
        report = self.report | {"compression": {"method": method, "factor": float(factor)}}
        delta = decompress_delta(compressed)
        return dataclasses.replace(self, delta=delta, compressed_delta=compressed, report=report)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes the domain atomically: a failed save leaves the previous domain intact.

        Args:
            folder: The output directory. It must be new or empty, unless it holds a domain.
            overwrite: Whether an existing domain may be replaced.
        """
        directory = to_local_path(folder, "folder")
        check_destination(directory, overwrite=overwrite)
        write_domain(self, directory.resolve())
        return directory

    @classmethod
    def load(cls, folder: "DomainLike") -> "Domain":
        """Reads a domain's directory. It holds only JSON and arrays, so no code is executed."""
        if isinstance(folder, Domain):
            return folder
        return cls(*read_domain_fields(to_local_path(folder, "domain")))


type DomainLike = str | os.PathLike[str] | Domain
