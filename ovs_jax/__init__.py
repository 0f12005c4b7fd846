"""Open-vocabulary segmentation that learns new domains without forgetting old ones.

>>> import ovs_jax
>>> result = ovs_jax.load().segment("photo.jpg", ["cat", ("sofa", "couch")])
"""

import importlib
from typing import TYPE_CHECKING, Any

from ovs_jax.core.errors import UserError
from ovs_jax.core.version import __version__ as __version__

if TYPE_CHECKING:
    from ovs_jax.adaptation.domain import Domain
    from ovs_jax.adaptation.routing.routers import PaperRouting
    from ovs_jax.api.inspection import inspect
    from ovs_jax.api.loading import load
    from ovs_jax.api.result import Result
    from ovs_jax.api.segmenter import Segmenter
    from ovs_jax.core.device import get_compiler_options
    from ovs_jax.data.example import example_set
    from ovs_jax.data.listing import find_images
    from ovs_jax.data.opening import open_dataset
    from ovs_jax.ops.segments import Segment

__all__ = [
    "Domain",
    "PaperRouting",
    "Result",
    "Segment",
    "Segmenter",
    "UserError",
    "example_set",
    "find_images",
    "get_compiler_options",
    "inspect",
    "load",
    "open_dataset",
]

# Imported on first use, so that `ovs --help` does not import JAX.
_MODULES = {
    "Domain": "adaptation.domain",
    "PaperRouting": "adaptation.routing.routers",
    "Result": "api.result",
    "Segment": "ops.segments",
    "Segmenter": "api.segmenter",
    "example_set": "data.example",
    "find_images": "data.listing",
    "get_compiler_options": "core.device",
    "inspect": "api.inspection",
    "load": "api.loading",
    "open_dataset": "data.opening",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ovs_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ovs_jax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
