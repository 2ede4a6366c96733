"""The names that torch spells differently: those that Paddle takes too, and advice for the rest."""

from collections.abc import Sequence

_FAMILIES = (
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "CircularPad",
    "ConstantPad",
    "Conv",
    "LPPool",
    "ReflectionPad",
    "ReplicationPad",
    "UpsamplingBilinear",
    "UpsamplingNearest",
    "ZeroPad",
)
_EQUIVALENTS = {
    "Parameter": "fw.create_parameter(shape, default_initializer=nn.initializer.Assign(value))",
    "ConvTranspose1d": "nn.Conv1DTranspose",
    "ConvTranspose2d": "nn.Conv2DTranspose",
    "ConvTranspose3d": "nn.Conv3DTranspose",
    "init": "nn.initializer",
}


def aliases(offered: Sequence[str]) -> dict[str, str]:
    """Map each of torch's spellings that Paddle has to the name that it stands for."""
    by_rank = {f"{name[:-1]}d": name for name in offered if name[:-2] in _FAMILIES}
    return {"Module": "Layer", "ModuleDict": "LayerDict", "ModuleList": "LayerList", **by_rank}


def missing(name: str, offered: Sequence[str]) -> AttributeError:
    """Make the error for a name that `nn` lacks, with our spelling of it if there is one."""
    by_lower_case = {ours.lower(): f"nn.{ours}" for ours in offered}
    equivalent = _EQUIVALENTS.get(name) or by_lower_case.get(name.lower())
    advice = f"; write {equivalent}." if equivalent else "."
    return AttributeError(f"framework.nn has no {name!r}{advice}")
