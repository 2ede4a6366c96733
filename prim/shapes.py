"""Shapes, axes, and the `Type` of a value."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from prim.dims import Dim, Size, broadcast_size, may_equal
from prim.dtypes import DType
from prim.errors import ShapeError

Shape: TypeAlias = tuple[Size, ...]
Axes: TypeAlias = int | Sequence[int] | None

MAX_RANK = 32


class Type(NamedTuple):
    """All that is known of a value without its data."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def type_of(value: Any) -> Type:
    """Return the type of anything that has a shape and a dtype."""
    # NamedTuple's own constructor is Python code, and slower.
    return tuple.__new__(Type, (tuple(value.shape), value.dtype))


def check_rank(ndim: int) -> None:
    """Refuse more dimensions than a tensor may have."""
    if ndim > MAX_RANK:
        raise ShapeError(f"{ndim} dimensions are more than the limit of {MAX_RANK}")


def element_count(shape: Iterable[Size]) -> Size:
    """Count the elements in an array of this shape."""
    return reduce(operator.mul, shape, 1)


def is_concrete(shape: Iterable[Size]) -> bool:
    """Tell whether every size is a number."""
    return not any(isinstance(size, Dim) for size in shape)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    """Tell whether two shapes are equal, or may turn out so at run time."""
    return len(a) == len(b) and all(map(may_equal, a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that NumPy's broadcasting gives."""
    if len(distinct := {*map(tuple, shapes)} - {()}) < 2:
        return distinct.pop() if distinct else ()
    columns = itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(reduce(broadcast_size, sizes) for sizes in columns)[::-1]


def normalise_axis(axis: int, ndim: int) -> int:
    """Check an axis, and count it from the front."""
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise ShapeError(f"axis {axis} is out of range for {ndim} dimensions")
    return axis % ndim


def normalise_axes(axes: Axes, ndim: int) -> tuple[int, ...]:
    """Check that axes are distinct, sort them and count them from the front. None means all."""
    if axes is None:
        return tuple(range(ndim))
    listed = [
        normalise_axis(axis, ndim) for axis in (axes if isinstance(axes, Sequence) else [axes])
    ]
    if len(set(listed)) != len(listed):
        raise ShapeError(f"axes {axes} name one axis twice")
    return tuple(sorted(listed))


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    """Replace one size of a shape."""
    return (*shape[:axis], size, *shape[axis + 1 :])
