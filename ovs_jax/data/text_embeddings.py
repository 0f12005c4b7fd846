"""A vocabulary's embeddings, which the models and the closed-form solvers share."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Bool, Float, Int, PyTree, ndarray
from ovs_jax.data.vocabulary import BACKGROUND, normalize_name

Embed = Callable[[Sequence[str]], Float[ndarray, "names dim"]]
"""Maps names to unit embeddings."""


class TextEmbeddings(NamedTuple):
    """The embedded vocabulary, as a model takes it.

    Attributes:
        embeddings: A unit vector for each name.
        synonyms: Each class's rows of `embeddings`. Short lists repeat their first entry.
        is_background: Which names mean "none of the classes".
        exhaustive: Whether every pixel gets one of the classes.
        extra: Other inputs of the family's `classify`, in its own layout.
        finetuned_weights: The weight in [0, 1] of decoders that were fine-tuned on each class.
        is_padding: Which classes only pad the vocabulary to a compiled size, if any do.
    """

    embeddings: Float[Array, "names dim"]
    synonyms: Int[Array, "classes synonyms"]
    is_background: Bool[Array, " names"]
    exhaustive: Bool[Array, ""]
    extra: PyTree = None
    finetuned_weights: Float[Array, " classes"] | None = None
    is_padding: Bool[Array, " classes"] | None = None

    @classmethod
    def create(
        cls, groups: Sequence[tuple[str, ...]], embed: Embed, *, exhaustive: bool
    ) -> "TextEmbeddings":
        """Embeds each class's synonyms."""
        names = sorted({name for group in groups for name in group})
        row_by_name = {name: i for i, name in enumerate(names)}
        synonym_count = max(map(len, groups))
        padded = [group + group[:1] * (synonym_count - len(group)) for group in groups]
        return cls(
            embed(names),
            np.array([[row_by_name[name] for name in group] for group in padded], np.int32),
            np.array([normalize_name(name) == BACKGROUND for name in names]),
            np.array(exhaustive),
        )

    def pad(self, capacity: int) -> "TextEmbeddings":
        """Pads to `capacity` classes, and to few distinct numbers of names and of synonyms."""
        class_count, synonym_count = self.synonyms.shape
        name_count = next(
            n for i in itertools.count(1) if (n := (capacity + 1) * 2**i) >= len(self.embeddings)
        )
        width = next(n for i in itertools.count(3) if (n := 2**i) >= synonym_count)
        name_padding = 0, name_count - len(self.embeddings)
        return self._replace(
            embeddings=np.pad(self.embeddings, [name_padding, (0, 0)]),
            synonyms=np.pad(
                self.synonyms, [(0, capacity - class_count), (0, width - synonym_count)], "edge"
            ),
            is_background=np.pad(self.is_background, name_padding),
            is_padding=np.arange(capacity) >= class_count,
        )

    def mask_padding(self, x: Array, value: float | bool) -> Array:
        """Returns `x`, whose last axis is the classes, with `value` for those that are padding."""
        return x if self.is_padding is None else jnp.where(self.is_padding, value, x)


class NegativeClasses(NamedTuple):
    """The other names, and the background, that compete with the requested classes."""

    embeddings: Float[Array, "negatives dim"]
    scale: Float[Array, " views"]  # The factor from cosine similarity to logit.


def compute_class_embeddings(
    text: TextEmbeddings, classes: Sequence[int] | slice = slice(None)
) -> Float[ndarray, "classes dim"]:
    """Returns the normalised mean of each class's synonym embeddings."""
    embeddings = np.asarray(text.embeddings)
    means = np.stack(
        [embeddings[np.unique(rows)].sum(axis=0) for rows in np.asarray(text.synonyms)[classes]]
    )
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def compute_mean_embedding(
    text: TextEmbeddings, classes: Sequence[int] | slice = slice(None)
) -> Float[ndarray, " dim"]:
    """Returns the mean class embedding, which is the text feature for routing."""
    return compute_class_embeddings(text, classes).mean(axis=0)
