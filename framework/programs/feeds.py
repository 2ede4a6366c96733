"""Checks what is fed to a Program or a stored model against its declared inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from framework.core.conversion import to_declared_array
from framework.core.symbol import Symbol
from prim.dims import Dim, Size, may_equal
from prim.dtypes import is_inexact
from prim.errors import DTypeError, ShapeError
from prim.layout import astype
from prim.value import Value


class MissingFeedError(KeyError, ValueError):
    """A run needs an input that was not fed."""

    def __str__(self) -> str:
        return str(self.args[0])


def fed_arrays(
    caller: str, declared: Mapping[str, Symbol], feed: Mapping[str, Any]
) -> list[np.ndarray]:
    """Return an array for each declared input, checked against its declaration."""
    for name, symbol in declared.items():
        if name not in feed:
            raise MissingFeedError(
                f"{caller}: {_describe(name, symbol)} is not fed. The feed has {list(feed)}."
            )
    arrays = [
        to_declared_array(feed[name], symbol.dtype, f"{caller}: the input {name!r}")
        for name, symbol in declared.items()
    ]
    _check_shapes(caller, declared, arrays)
    return arrays


def checked_inputs(
    caller: str, declared: Mapping[str, Symbol], values: Sequence[Value]
) -> list[Value]:
    """Do as `fed_arrays` for any engine's values, given in order."""
    for (name, symbol), value in zip(declared.items(), values, strict=True):
        casting: Any = "same_kind" if is_inexact(symbol.dtype) else "safe"
        if not np.can_cast(value.dtype, symbol.dtype, casting):
            raise DTypeError(f"{caller}: {_describe(name, symbol)} was given {value.dtype} values.")
    _check_shapes(caller, declared, values)
    return [
        astype(value, symbol.dtype) for value, symbol in zip(values, declared.values(), strict=True)
    ]


def _check_shapes(caller: str, declared: Mapping[str, Symbol], values: Sequence[Value]) -> None:
    sizes: dict[Size, Size] = {}
    for (name, symbol), value in zip(declared.items(), values, strict=True):
        is_tied = any(size in sizes for size in symbol.shape)
        fits = value.ndim == symbol.ndim and all(
            may_equal(given, sizes.setdefault(size, given) if isinstance(size, Dim) else size)
            for given, size in zip(value.shape, symbol.shape, strict=True)
        )
        if not fits:
            hint = " Inputs declared with one another's sizes must agree in them." * is_tied
            raise ShapeError(
                f"{caller}: {_describe(name, symbol)} was given shape {list(value.shape)}.{hint}"
            )


def _describe(name: str, symbol: Symbol) -> str:
    shape = [None if isinstance(size, Dim) else size for size in symbol.shape]
    place = f" at {symbol.node.line}" if symbol.node.line else ""
    return f"the input {name!r} (declared {symbol.dtype} {shape}{place})"
