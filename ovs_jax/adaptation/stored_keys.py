"""The stored key of every record field that is written to a file or hashed.

Domains, checkpoints and source files hold these keys, and a workdir holds a hash of those inside
`DecoderMixture`. To rename a field, change its name here. A key never changes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

_UNCHANGED_NAMES = (
    *("image", "text", "mean", "axes", "variances", "centres", "variance", "radius"),
    *("cross", "gram", "presence", "weights", "densities", "temperature", "decision"),
    *("decoder", "deltas", "projections", "router"),
)
STORED_KEYS = {name: name for name in _UNCHANGED_NAMES} | {
    "class_image_counts": "pictures",
    "class_index": "row",
    "distance_scale": "reach",
    "down_projection": "read",
    "finetuned_classes": "taught",
    "lda_coefficients": "contest",
    "log_weights": "log_shares",
    "modality_mask": "uses",
    "noise_variance": "floor",
    "prototypes": "landmarks",
    "reference_scores": "known",
    "source_discriminant": "border",
    "supports": "territories",
    "up_projection": "write",
}


def to_stored(record: NamedTuple) -> dict[str, Any]:
    """Returns the fields of `record` by stored key. Raises a `KeyError` for an unlisted field."""
    return {STORED_KEYS[name]: value for name, value in record._asdict().items()}


def from_stored(record_type: Any, values: Mapping[str, Any]) -> Any:
    """Inverts `to_stored`. A field that an older format lacks takes its default."""
    keys = {name: STORED_KEYS[name] for name in record_type._fields}
    return record_type(**{name: values[key] for name, key in keys.items() if key in values})
