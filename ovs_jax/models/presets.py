"""The registry of named models."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax

from ovs_jax.core.checkpoint import Checkpoint
from ovs_jax.core.downloads import Download, Repository, check_shapes
from ovs_jax.core.errors import UserError, create_unknown_name_error
from ovs_jax.models.fcclip import family as fcclip
from ovs_jax.models.interface import Family, Options
from ovs_jax.models.release import File, Release
from ovs_jax.models.san import family as san
from ovs_jax.models.siglip.family import Siglip, SiglipConfig
from ovs_jax.models.xdecoder import family as xdecoder

DEFAULT = "siglip"
_ASSETS = Path(__file__).parents[1] / "assets"


@dataclasses.dataclass(frozen=True)
class Preset:
    """A model with this package's weights. Domains depend on them, so a preset never changes.

    Attributes:
        series: The unversioned name, which resolves to the newest preset of the series.
        build: Creates the family.
        checkpoint: The path of the trained weights.
    """

    series: str
    build: Callable[[Options], Family]
    checkpoint: Path

    def open(self, name: str, options: Options, path: Path | None) -> tuple[Family, Checkpoint]:
        """Returns the family and the checkpoint at `path`, by default `self.checkpoint`."""
        family, base = self.build(options), Checkpoint.load(path or self.checkpoint)
        if base.model != name:
            raise UserError(f"{path} is a checkpoint of model {base.model}, not of {name}.")
        if path:
            expected = jax.eval_shape(family.initial_decoder, jax.random.key(0), base.constants)
            check_shapes(base.decoder, expected, path)
        return family, base


_FCCLIP = Download(
    "bytedance/fc-clip",
    "https://drive.usercontent.google.com/download"
    "?id=1-91PIns86vyNaL3CzMmDD39zKGnPMtvj&export=download&confirm=t",
    "241c141e0fec7f3be7e06915daee60807502de3b7ae8b8cbef2560d6df346257",
)
_LAION = Repository("laion/CLIP-convnext_large_d_320.laion2B-s29B-b131K-ft-soup", "main")
_SAN, _XDECODER = Repository("Mendel192/san", "main"), Repository("xdecoder/X-Decoder", "main")

PRESETS: dict[str, Preset | Release] = {  # Oldest first.
    "siglip_v1": Preset(
        "siglip", functools.partial(Siglip, SiglipConfig()), _ASSETS / "siglip_v1.safetensors"
    ),
    "fcclip_l": Release(
        fcclip.FcClip,
        fcclip.LARGE,
        File(_FCCLIP, "fcclip_cocopan.pth"),
        clip=File(_LAION, "open_clip_pytorch_model.bin"),
    ),
    "san_b16": Release(san.San, san.B16, File(_SAN, "san_vit_b_16.pth")),
    "san_l14": Release(san.San, san.L14, File(_SAN, "san_vit_large_14.pth")),
    "xdecoder_t": Release(
        xdecoder.XDecoder, xdecoder.TINY, File(_XDECODER, "xdecoder_focalt_best_openseg.pt")
    ),
    "xdecoder_l": Release(
        xdecoder.XDecoder, xdecoder.LARGE, File(_XDECODER, "xdecoder_focall_bestseg.pt")
    ),
}


def resolve_preset(name: str | None, preferred: str | None = None) -> str:
    """Returns a key of `PRESETS`. A series resolves to its `preferred` or newest version."""
    if name in PRESETS:
        return name
    if name is None and preferred in PRESETS:
        return preferred
    series = {key: preset.series for key, preset in PRESETS.items() if isinstance(preset, Preset)}
    versions = [key for key in series if series[key] == (name or DEFAULT)]
    if not versions:
        raise create_unknown_name_error("model", name, sorted({*PRESETS, *series.values()}))
    return preferred if preferred in versions else versions[-1]
