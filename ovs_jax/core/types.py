"""Array type annotations, and the axis names that they use.

batch:            samples
height, width:    pixels of an image, padded or not
rows, cols:       cells of a feature map or a mask
tokens, channels: a transformer's sequence length and width
proposals:        mask proposals of one image
views:            embeddings per proposal (FC-CLIP has two)
dim:              the joint image and text embedding space
names, classes:   synonyms, and the classes that they belong to
domains:          loaded domains, excluding the source
"""

from typing import Any

import jax
from jax.typing import DTypeLike  # noqa: F401
from jaxtyping import Bool, Float, Int, UInt8, UInt32  # noqa: F401
from numpy import ndarray

type Array = jax.Array | ndarray
"""A device or host array. `ndarray` annotates arrays that are only on the host."""

type Params = dict[str, Any]
"""Nested dictionaries of arrays, as Flax stores parameters."""

type PyTree = Any
