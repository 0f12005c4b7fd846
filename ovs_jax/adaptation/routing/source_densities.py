"""Source files: the densities of a base model's training data.

Official checkpoints lack them, and only `PaperRouter` requires them.
"""

from pathlib import Path

from ovs_jax.adaptation.routing.density import Densities, Embeddings
from ovs_jax.adaptation.stored_keys import to_stored
from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.ownership import SOURCE_FORMAT
from ovs_jax.core.tensors import read_tree, write_tree
from ovs_jax.core.types import Params

_MAX_SAMPLE_COUNT = 1000


def build_source_arrays(embeddings: Embeddings) -> Params:
    """Returns a `Checkpoint.source`, with a subsample of `embeddings` for `GaussianMixture`."""
    subsample = Embeddings(*(x[:: -(-len(x) // _MAX_SAMPLE_COUNT)] for x in embeddings))
    return Densities.fit(embeddings).to_arrays() | {"embeddings": to_stored(subsample)}


def save_source(path: Path, embeddings: Embeddings, base: Checkpoint) -> None:
    arrays = build_source_arrays(embeddings)
    write_tree(path, arrays, format=SOURCE_FORMAT, model=base.model, fingerprint=base.fingerprint)


def load_source(path: Path, base: Checkpoint) -> Params:
    """Returns a `Checkpoint.source`. Raises a `UserError` unless it was fitted for `base`."""
    hint = "Pass the source densities that `ovs fit-source` wrote for this model and checkpoint."
    return read_tree(path, hint, format=SOURCE_FORMAT, fingerprint=base.fingerprint)[0]
