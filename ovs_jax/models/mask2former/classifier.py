"""The open-set classifier of the published families.

Their void class only means "no object": queried for "cat" alone, they label a dog as a cat. So a
non-exhaustive vocabulary is extended with the COCO training classes as negative classes, whose
total probability is reported as background.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ovs_jax.core.types import Array, Bool, Float, ndarray
from ovs_jax.data.text_embeddings import TextEmbeddings
from ovs_jax.models.layers import MASKED_LOGIT
from ovs_jax.ops.linear import einsum, normalize

_MARGIN = 1e-3


class TextExtra(NamedTuple):
    """`TextEmbeddings.extra`.

    Attributes:
        negatives: The unit embeddings of the negative classes. Empty if there is no background.
        is_active: Which negative classes are not synonyms of a requested name.
        seen: Which classes are in the training vocabulary. Only FC-CLIP uses it.
        void: The embedding of the void class, if that is a text embedding.
    """

    negatives: Float[Array, "negatives dim"]
    is_active: Bool[Array, " negatives"]
    seen: Bool[Array, " classes"] | None = None
    void: Float[Array, " dim"] | None = None


def select_competing_negatives(
    names: Float[ndarray, "names dim"], negatives: Float[ndarray, "negatives dim"]
) -> Bool[ndarray, " negatives"]:
    """Returns False for each negative class that is nearer to a name than to any other negative.

    The negatives are distinct classes, so their similarities calibrate any text encoder.
    """
    similarities = negatives @ negatives.T - 2 * np.eye(len(negatives))
    nearest_name = np.max(negatives @ names.T, axis=1, initial=-1)
    return nearest_name < np.minimum(similarities.max(axis=1, initial=-1) + _MARGIN, 1 - 1e-6)


def compute_class_logits(
    embeddings: Float[Array, "proposals dim"],
    scale: Array,
    void: Float[Array, " dim"],
    text: TextEmbeddings,
) -> Float[Array, "proposals classes+negatives+1"]:
    """Returns the logits of each class (the maximum over its synonyms), each negative and void."""
    embeddings = scale * normalize(embeddings)
    by_name = einsum("qd,nd->qn", embeddings, text.embeddings)
    by_name = jnp.where(text.is_background, MASKED_LOGIT, by_name)
    negatives = jnp.concat([text.extra.negatives, normalize(void)[None]])
    others = einsum("qd,rd->qr", embeddings, negatives)
    others = jnp.where(jnp.append(text.extra.is_active, True), others, MASKED_LOGIT)
    classes = text.mask_padding(by_name[:, text.synonyms].max(axis=2), MASKED_LOGIT)
    return jnp.concat([classes, others], axis=1)


def flag_background_logits(text: TextEmbeddings) -> Bool[Array, " classes"]:
    """Returns which classes have a synonym that means background."""
    return text.mask_padding(jnp.asarray(text.is_background)[text.synonyms].any(axis=1), False)


def merge_negatives(
    probabilities: Float[Array, "proposals classes+negatives"], text: TextEmbeddings
) -> Float[Array, "proposals classes+1"]:
    """Adds the negatives' probability to the background class or, without one, to a new column."""
    classes, negatives = jnp.split(probabilities, [len(text.synonyms)], axis=1)
    is_background = jnp.append(flag_background_logits(text), ~text.is_background.any())
    return jnp.pad(classes, ((0, 0), (0, 1))) + is_background * negatives.sum(1, keepdims=True)


def compute_log_probabilities(
    logits: Float[Array, "proposals classes+negatives+1"], classes: int
) -> Float[Array, "proposals classes+2"]:
    """Returns the log probabilities of each class, of background and of void, for the loss."""
    requested, negatives, void = jnp.split(logits, [classes, logits.shape[1] - 1], axis=1)
    negatives = jnp.pad(negatives, ((0, 0), (0, 1)), constant_values=MASKED_LOGIT)
    background = jax.nn.logsumexp(negatives, axis=1, keepdims=True)
    return jax.nn.log_softmax(jnp.concat([requested, background, void], axis=1))
