"""Declared inputs: `data` for a Program, and `InputSpec` for a function."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from framework.core.conversion import dtype_or_default
from framework.core.program import current_program
from framework.core.tensor import Tensor, wrap
from framework.programs.program import Program
from prim.dims import Dim, Size, as_size
from prim.dtypes import DType
from prim.errors import ShapeError
from prim.shapes import MAX_RANK, Type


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
        symbolic = _symbolic_shape("InputSpec", shape)
        sizes = tuple(-1 if isinstance(size, Dim) else size for size in symbolic)
        vars(self).update(
            shape=sizes, dtype=dtype_or_default(dtype), name=name, stop_gradient=stop_gradient
        )

    @classmethod
    def from_tensor(cls, tensor: Tensor, name: str | None = None) -> "InputSpec":
        """Make the spec that a tensor meets exactly."""
        return cls(tensor.shape, tensor.dtype, name or tensor.name, tensor.stop_gradient)

    @classmethod
    def from_numpy(cls, ndarray: np.ndarray, name: str | None = None) -> "InputSpec":
        """Make the spec that an array meets exactly."""
        return cls(ndarray.shape, ndarray.dtype, name)

    def batch(self, batch_size: int | Sequence[int | None] | None) -> "InputSpec":
        """Put a batch size in front of the shape, in place, and return the spec."""
        sizes = batch_size if isinstance(batch_size, Sequence) else [batch_size]
        if len(sizes) != 1:
            raise ValueError(f"InputSpec.batch: expected one size, but got {batch_size!r}.")
        vars(self)["shape"] = InputSpec([*sizes, *self.shape]).shape
        return self

    def unbatch(self) -> "InputSpec":
        """Remove the first size of the shape, in place, and return the spec."""
        if not self.shape:
            raise ShapeError("InputSpec.unbatch: the shape is empty.")
        vars(self)["shape"] = self.shape[1:]
        return self

    def as_type(self) -> Type:
        """Return the type, with a new symbolic dimension for each open size."""
        return Type(_symbolic_shape("InputSpec", self.shape), self.dtype)


def data(name: str, shape: Sequence[int | None], dtype: Any = None, lod_level: int = 0) -> Tensor:
    """Declare an input that each run is fed under `name`.

    A size of None or -1 may differ between runs. A size taken from another input's `shape` stays
    tied to it.
    """
    program = current_program()
    if not isinstance(program, Program):
        raise RuntimeError(
            "static.data: no Program is being built. Call fw.enable_static(), or use program_guard."
        )
    if not isinstance(name, str):
        raise TypeError(f"static.data: the name must be a string, not a {type(name).__name__}.")
    if lod_level:
        raise ValueError("static.data: ragged inputs (lod_level > 0) are not supported; pad them.")
    input_type = Type(_symbolic_shape("static.data", shape), dtype_or_default(dtype))
    tensor = wrap(program.declare(name, input_type))
    tensor.name = name
    return tensor


def positional_names(function: Callable[..., Any]) -> list[str]:
    """List the names of the parameters that the entries of an `input_spec` stand for."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _symbolic_shape(caller: str, shape: Any) -> tuple[Size, ...]:
    """Check a declared shape, and give each None or -1 in it a new symbolic dimension."""
    if not isinstance(shape, Sequence) or isinstance(shape, str):
        raise TypeError(f"{caller}: the shape must be a list of sizes, not {shape!r}.")
    if len(shape) > MAX_RANK:
        raise ShapeError(
            f"{caller}: {len(shape)} dimensions are more than the limit of {MAX_RANK}."
        )

    def symbolic_size(size: Any) -> Size:
        if isinstance(size, Dim):
            return as_size(size) if size.variable else Dim.fresh()
        if size is None or operator.index(size) == -1:
            return Dim.fresh()
        if size < 0:
            raise ShapeError(
                f"{caller}: a size is None, -1 or at least 0, but the shape is {list(shape)}."
            )
        return operator.index(size)

    return tuple(map(symbolic_size, shape))
