"""The open-set classifier of `siglip`.

Cosine similarities have no absolute threshold, so the requested names compete with negative
classes: the source vocabulary and one learned vector. Their log-sum-exp is the background logit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ovs_jax.core.types import Array, Float, Params
from ovs_jax.data.text_embeddings import NegativeClasses, TextEmbeddings
from ovs_jax.ops.linear import einsum, normalize

# A negative class is disabled as a synonym of a requested name if their cosine similarity is high
# and near the name's maximum: "motorbike" has 0.99 with "motorcycle", but 0.95 with "bicycle".
_SYNONYM_SIMILARITY = 0.94
_SYNONYM_MARGIN = 0.04


class Logits(NamedTuple):
    """`joint` is over all classes and, last, background; `binary` is each class's against it."""

    joint: Float[Array, "proposals classes+1"]
    binary: Float[Array, "proposals classes"]


def init_params(negatives: Float[Array, "names dim"]) -> Params:
    """Returns the classifier's initial parameters.

    "leniency" is the logit margin subtracted from the negative classes. It cannot be learned, since
    the source classes are the negatives, so `configs/train_source.py` sets it.
    """
    return {"log_scale": jnp.log(60.0), "void": negatives.mean(axis=0), "leniency": jnp.zeros(())}


def get_negative_classes(params: Params, negatives: Float[Array, "names dim"]) -> NegativeClasses:
    embeddings = jnp.concat([negatives, params["void"][None]])
    return NegativeClasses(embeddings, jnp.exp(params["log_scale"])[None])


def compute_class_logits(
    params: Params, negatives: Array, embeddings: Float[Array, "_ dim"], text: TextEmbeddings
) -> Logits:
    """Scores `embeddings` against `text`. A class's logit is the maximum over its synonyms."""
    negatives_and_void, scale = get_negative_classes(params, negatives)
    embeddings = scale * normalize(embeddings)
    by_name = einsum("qd,nd->qn", embeddings, text.embeddings)
    by_negative = einsum("qd,rd->qr", embeddings, negatives_and_void)
    by_negative -= jax.lax.stop_gradient(params["leniency"])

    similarity = einsum("nd,rd->nr", text.embeddings, negatives) * ~text.is_background[:, None]
    threshold = jnp.maximum(_SYNONYM_SIMILARITY, similarity.max(1, keepdims=True) - _SYNONYM_MARGIN)
    is_synonym = (similarity > threshold)[text.synonyms].any(axis=1)
    is_active = jnp.pad(~is_synonym, ((0, 0), (0, 1)), constant_values=True)
    background = jax.nn.logsumexp(by_negative, axis=1, keepdims=True, where=is_active.all(axis=0))
    maximum = jax.lax.stop_gradient(by_negative.max(axis=1, keepdims=True))
    sums = einsum("qr,cr->qc", jnp.exp(by_negative - maximum), is_active)
    background_by_class = maximum + jnp.log(sums + 1e-30)

    by_synonym = jnp.where(text.is_background, background, by_name)[:, text.synonyms]
    classes = text.mask_padding(by_synonym.max(axis=2), -jnp.inf)
    has_extra_column = ~(text.exhaustive | text.is_background.any())
    joint = jnp.concat([classes, jnp.where(has_extra_column, background, -jnp.inf)], axis=1)
    return Logits(joint, classes - background_by_class)
