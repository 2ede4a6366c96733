"""What to write for the names that torch spells differently."""

from collections.abc import Sequence

_EQUIVALENTS = {
    "Module": "nn.Layer",
    "ModuleDict": "nn.LayerDict",
    "ModuleList": "nn.LayerList",
    "Parameter": "fw.create_parameter(shape, default_initializer=nn.initializer.Assign(value))",
    "ConvTranspose1d": "nn.Conv1DTranspose",
    "ConvTranspose2d": "nn.Conv2DTranspose",
    "init": "nn.initializer",
}


def missing(name: str, offered: Sequence[str]) -> AttributeError:
    """Make the error for a name that `nn` lacks, with our spelling of it if there is one."""
    by_lower_case = {ours.lower(): f"nn.{ours}" for ours in offered}
    equivalent = _EQUIVALENTS.get(name) or by_lower_case.get(name.lower())
    advice = f"; write {equivalent}." if equivalent else "."
    return AttributeError(f"framework.nn has no {name!r}{advice}")
