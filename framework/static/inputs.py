"""Declared inputs, and the checks on what is fed to them."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from framework.core.conversion import dtype_or_default, to_declared_array
from framework.core.program import current_program
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, wrap
from prim.dims import Dim, Size, as_size, may_equal
from prim.dtypes import DType
from prim.errors import DTypeError, ShapeError
from prim.layout import astype
from prim.shapes import MAX_RANK, Type
from prim.value import Value


class MissingFeedError(KeyError, ValueError):
    """A run needs an input that was not fed."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True, init=False)
class InputSpec:
    """The shape and dtype of an argument. A size of None or -1 may differ from call to call."""

    shape: tuple[int, ...]
    dtype: DType
    name: str | None
    stop_gradient: bool

    def __init__(
        self,
        shape: Sequence[int | None],
        dtype: Any = "float32",
        name: str | None = None,
        stop_gradient: bool = False,
    ) -> None:
        sizes = tuple(
            -1 if isinstance(size, Dim) else size for size in declared_shape("InputSpec", shape)
        )
        vars(self).update(
            shape=sizes, dtype=dtype_or_default(dtype), name=name, stop_gradient=stop_gradient
        )

    @classmethod
    def from_tensor(cls, tensor: Tensor, name: str | None = None) -> "InputSpec":
        """The spec that a tensor meets exactly."""
        return cls(tensor.shape, tensor.dtype, name or tensor.name, tensor.stop_gradient)

    @classmethod
    def from_numpy(cls, ndarray: np.ndarray, name: str | None = None) -> "InputSpec":
        """The spec that an array meets exactly."""
        return cls(ndarray.shape, ndarray.dtype, name)

    def as_type(self) -> Type:
        """The type, with a new symbolic dimension for each open size."""
        return Type(declared_shape("InputSpec", self.shape), self.dtype)


def data(name: str, shape: Sequence[int | None], dtype: Any = None, lod_level: int = 0) -> Tensor:
    """Declare an input that each run is fed under `name`. A size of None or -1 may differ between runs."""
    declare = getattr(current_program(), "declare", None)
    if declare is None:
        raise RuntimeError(
            "static.data: no Program is being built. Call fw.enable_static(), or use program_guard."
        )
    if not isinstance(name, str):
        raise TypeError(f"static.data: the name must be a string, not a {type(name).__name__}.")
    if lod_level:
        raise ValueError("static.data: ragged inputs (lod_level > 0) are not supported; pad them.")
    tensor = wrap(
        declare(name, Type(declared_shape("static.data", shape), dtype_or_default(dtype)))
    )
    tensor.name = name
    return tensor


def declared_shape(caller: str, shape: Any) -> tuple[Size, ...]:
    """A shape with a new symbolic dimension for each None or -1. Another input's dimension stays tied to it."""
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise TypeError(f"{caller}: the shape must be a list of sizes, not {shape!r}.")
    if len(shape) > MAX_RANK:
        raise ShapeError(
            f"{caller}: {len(shape)} dimensions are more than the limit of {MAX_RANK}."
        )

    def declared(size: Any) -> Size:
        if isinstance(size, Dim):
            return as_size(size) if size.variable else Dim.fresh()
        if size is None or operator.index(size) == -1:
            return Dim.fresh()
        if size < 0:
            raise ShapeError(
                f"{caller}: a size is None, -1 or at least 0, but the shape is {list(shape)}."
            )
        return operator.index(size)

    return tuple(map(declared, shape))


def positional_names(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that the entries of an `input_spec` stand for."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def fed_arrays(
    caller: str, declared: Mapping[str, Symbol], feed: Mapping[str, Any]
) -> list[np.ndarray]:
    """An array for each declared input, checked against its declaration."""
    for name, symbol in declared.items():
        if name not in feed:
            raise MissingFeedError(
                f"{caller}: the input {name!r} ({_declaration(symbol)}) is not fed. The feed has {list(feed)}."
            )
    arrays = [
        to_declared_array(feed[name], x.dtype, f"{caller}: the input {name!r}")
        for name, x in declared.items()
    ]
    _check_shapes(caller, declared, arrays)
    return arrays


def checked_inputs(
    caller: str, declared: Mapping[str, Symbol], values: Sequence[Value]
) -> list[Value]:
    """`fed_arrays` for any engine's values, given in order."""
    for (name, symbol), value in zip(declared.items(), values, strict=True):
        if symbol.dtype.kind != "f" and not np.can_cast(value.dtype, symbol.dtype):
            raise DTypeError(
                f"{caller}: the input {name!r} ({_declaration(symbol)}) was given {value.dtype} values."
            )
    _check_shapes(caller, declared, values)
    return [
        astype(value, symbol.dtype) for value, symbol in zip(values, declared.values(), strict=True)
    ]


def _check_shapes(caller: str, declared: Mapping[str, Symbol], values: Sequence[Value]) -> None:
    sizes: dict[Size, Size] = {}
    for (name, symbol), value in zip(declared.items(), values, strict=True):
        tied = any(size in sizes for size in symbol.shape)
        fits = value.ndim == symbol.ndim and all(
            may_equal(given, sizes.setdefault(size, given) if isinstance(size, Dim) else size)
            for given, size in zip(value.shape, symbol.shape, strict=True)
        )
        if not fits:
            raise ShapeError(
                f"{caller}: the input {name!r} ({_declaration(symbol)}) was given shape {list(value.shape)}."
                + (" Inputs declared with one another's sizes must agree in them." if tied else "")
            )


def _declaration(symbol: Symbol) -> str:
    shape = [None if isinstance(size, Dim) else size for size in symbol.shape]
    return f"declared {symbol.dtype} {shape}" + (
        f" at {symbol.node.line}" if symbol.node.line else ""
    )
