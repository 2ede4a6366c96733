"""Arithmetic on coordinates: for each sparse axis, an int64 vector with each value's index."""

from collections.abc import Sequence
from typing import TypeAlias

import prim
from prim.dims import Size
from prim.dtypes import int64
from prim.layout import astype, broadcast, drop_axes, expand_dims, full, reshaped
from prim.shapes import Shape, element_count
from prim.value import Value

Coordinates: TypeAlias = Sequence[Value]


def number(size: Size) -> Value:
    """Turn a size, which may be symbolic, into an operand."""
    return prim.size_value(size=size, dtype=int64)


def part(x: Value, start: int, size: Size, axis: int = 0) -> Value:
    """Take `size` consecutive slices along an axis."""
    return prim.slice_axis(x, axis=axis, start=start, size=size, step=1)


def unstack(x: Value, axis: int) -> list[Value]:
    """Split a matrix into its rows, for axis 0, or its columns."""
    return [drop_axes(part(x, k, 1, axis), axis) for k in range(x.shape[axis])]


def ravel(coordinates: Coordinates, shape: Shape) -> Value:
    """Number the coordinates in row-major order."""
    positions = coordinates[0]
    for index, size in zip(coordinates[1:], shape[1:], strict=False):
        positions = positions * number(size) + index
    return positions


def unravel(positions: Value, shape: Shape) -> list[Value]:
    """Undo `ravel`."""
    coordinates = []
    for size in shape[:0:-1]:
        coordinates.append(prim.remainder(positions, number(size)))
        positions = prim.floor_divide(positions, number(size))
    return [positions, *coordinates[::-1]]


def every_position(shape: Shape) -> list[Value]:
    """List the coordinates of all the elements, in row-major order."""
    return unravel(prim.iota(size=element_count(shape), dtype=int64), shape)


def true_positions(flags: Value) -> Value:
    """List the positions at which a vector of bools is true."""
    return drop_axes(prim.nonzero(flags), 1)


def sort_order(positions: Value) -> Value:
    """Find the order that sorts a vector, and keeps equal elements as they were."""
    return prim.argsort(positions, axis=0, descending=False)


def distinct(coordinates: Coordinates, shape: Shape) -> tuple[list[Value], Value]:
    """Return the distinct coordinates in row-major order, and each given one's rank among them."""
    positions = ravel(coordinates, shape)
    (count,) = positions.shape
    order = sort_order(positions)
    ordered = prim.gather(positions, order)
    previous = part(prim.concat(full((1,), -1, int64), ordered, axis=0), 0, count)
    is_first = prim.not_equal(ordered, previous)
    ranks = prim.cumsum(astype(is_first, int64), axis=0) - 1
    firsts = prim.gather(order, true_positions(is_first))
    kept = [prim.gather(index, firsts) for index in coordinates]
    return kept, prim.scatter_add(ranks, order, shape=(count,))


def extended(coordinates: Coordinates, shape: Shape) -> list[Value]:
    """Follow each of the coordinates with every position in further axes of this shape."""
    grid = (coordinates[0].shape[0], element_count(shape))
    outer = [expand_dims(index, 1) for index in coordinates]
    return [
        reshaped(broadcast(index, grid), [element_count(grid)])
        for index in (*outer, *every_position(shape))
    ]
