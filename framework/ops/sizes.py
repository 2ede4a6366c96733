"""How public functions read sizes, shapes and axes, which may be given as tensors."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.core.conversion import refuse_masked
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor
from prim.dims import Size, as_size
from prim.errors import ShapeError
from prim.shapes import check_rank
from prim.value import Value

Axis: TypeAlias = int | Sequence[int] | None

# The kernels of these ops work on arrays of Python objects, and so on symbolic sizes.
_SIZE_ARITHMETIC = {
    prim.add,
    prim.concat,
    prim.floor_divide,
    prim.multiply,
    prim.reshape,
    prim.slice_axis,
    prim.subtract,
}
_INT = frozenset({int})
_PASS_THROUGH = {prim.cast, prim.identity, prim.stop_gradient}


def as_sizes(sizes: Any) -> tuple[Size, ...]:
    """Convert one size, or a sequence of them, to a tuple of ints and symbolic sizes."""
    if type(sizes) in (list, tuple) and _INT.issuperset(map(type, sizes)):
        return tuple(sizes)
    if isinstance(sizes, Tensor | np.ndarray):
        refuse_masked(sizes)
        sizes = _to_list(sizes) if isinstance(sizes, Tensor) else sizes.tolist()
    if not isinstance(sizes, Sequence):
        sizes = [sizes]
    return tuple([size if type(size) is int else as_single_size(size) for size in sizes])


def as_single_size(size: Any) -> Size:
    """Convert an int, a tensor of one element or a symbolic size."""
    if not isinstance(size, Tensor):
        return as_size(size)
    if size.size != 1:
        raise ShapeError(f"a size must be one number, not a tensor of shape {size.shape}")
    return as_size(np.array(_to_list(size), object).item())


def is_sequence(sizes: Any) -> bool:
    """Tell a sequence, array or tensor of numbers from a single number."""
    return isinstance(sizes, Sequence) or getattr(sizes, "ndim", 0) > 0


def as_shape(shape: Any) -> tuple[Size, ...]:
    """Convert the shape of a new tensor, refusing negative sizes and too many axes."""
    sizes = as_sizes(shape)
    check_rank(len(sizes))
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ShapeError(f"a shape cannot have negative sizes, but got {list(sizes)}")
    return sizes


def as_axes(axis: Axis) -> tuple[int, ...]:
    """Convert one axis, or a sequence of them, to a tuple of ints."""
    return tuple(map(int, as_sizes(axis)))


def reduced_axes(axis: Axis, ndim: int) -> Axis:
    """Convert the `axis` argument of a reduction. A result of None means all axes.

    An empty list also means all axes, and so do 0 and -1 for a 0-d tensor.
    """
    if axis is None:
        return None
    if isinstance(axis, Tensor) and axis.dtype.kind == "f":
        raise TypeError(
            "The second argument is the axis. To compare two tensors, write maximum or minimum."
        )
    if isinstance(axis, bool):
        raise TypeError(f"The second argument is the axis, not {axis}. Give flags by keyword.")
    axes: Any = as_sizes(axis)
    if not axes or (ndim == 0 and axes in ((0,), (-1,))):
        return None
    return axes


def _to_list(sizes: Tensor) -> Any:
    """Return `sizes.tolist()`, which in a Program may hold symbolic sizes."""
    symbolic = _evaluate(sizes.value)
    return (sizes if symbolic is None else symbolic).tolist()


def _evaluate(value: Value) -> np.ndarray | None:
    """Evaluate an expression such as `fw.shape(x)[0] * 2` to an array of symbolic sizes.

    Returns None if `value` is anything other than arithmetic on sizes and constants.
    """
    if type(value) is not Symbol or value.dtype.kind != "i":
        return None
    node = value.node
    if node.op is prim.size_value:
        return np.array(node.attrs["size"], object)
    if node.op is prim.constant:
        return np.array(node.attrs["value"], object)
    if node.op not in _SIZE_ARITHMETIC and node.op not in _PASS_THROUGH:
        return None
    operands = [_evaluate(operand) for operand in node.inputs]
    if any(operand is None for operand in operands):
        return None
    if node.op in _PASS_THROUGH:
        return operands[0]
    return np.asarray(node.op.kernel(*operands, **node.attrs), object)
