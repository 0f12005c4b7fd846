"""Embeds class names, with a disk cache."""

import functools
import io
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from ovs_jax.core import device
from ovs_jax.core.checksums import read_entry, write_entry
from ovs_jax.core.files import get_cache_directory, hash_values
from ovs_jax.core.progress import track_progress
from ovs_jax.core.types import Float, Params, ndarray
from ovs_jax.data.batching import map_batches
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.data.vocabulary import Vocabulary
from ovs_jax.models.interface import Family

_BATCH_SIZE = 4
"""Fixed, so that a name's embedding does not depend on how many names are encoded with it."""


class TextEncoder:
    """Embeds vocabularies. The encoder's parameters are loaded only on a cache miss."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._encode = device.jit(jax.vmap(family.encode_text, in_axes=(None, 0)))
        self._embeddings: dict[str, Float[ndarray, " dim"]] = {}

    def __call__(self, vocabulary: Vocabulary, *, exhaustive: bool) -> TextEmbeddings:
        return self._family.create_text_embeddings(vocabulary, self._embed, exhaustive=exhaustive)

    @functools.cached_property
    def _params(self) -> Params:
        return jax.device_put(self._family.load_text_tower())

    def _get_cache_path(self, name: str) -> Path:
        key = hash_values(self._family.encoder_id, self._family.options.dtype, name)
        return get_cache_directory("text") / key

    def store_embedding(self, name: str, embedding: Float[ndarray, " dim"]) -> None:
        self._embeddings[name] = embedding
        np.save(buffer := io.BytesIO(), embedding)
        write_entry(self._get_cache_path(name), buffer.getvalue())

    def _encode_batch(self, tokens: list[ndarray]) -> list[Float[ndarray, " dim"]]:
        padded = np.stack(tokens + tokens[-1:] * (_BATCH_SIZE - len(tokens)))
        return list(np.asarray(self._encode(self._params, padded))[: len(tokens)])

    def _embed(self, names: Sequence[str]) -> Float[ndarray, "names dim"]:
        uncached = []
        for name in names:
            if name not in self._embeddings:
                if content := read_entry(self._get_cache_path(name)):
                    self._embeddings[name] = np.load(io.BytesIO(content))
                else:
                    uncached.append(name)
        tokens = self._family.tokenize(uncached) if uncached else []
        embedded = map_batches(self._encode_batch, tokens, key=np.shape, batch_size=_BATCH_SIZE)
        embeddings = track_progress(embedded, "Encoding class names", len(uncached))
        for name, embedding in zip(uncached, embeddings, strict=True):
            self.store_embedding(name, embedding)
        return np.stack([self._embeddings[name] for name in names])
