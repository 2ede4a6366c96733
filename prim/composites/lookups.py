"""Look-ups and writes at integer positions."""

import numpy as np

from prim.dtypes import int64
from prim.errors import ShapeError
from prim.families import composite
from prim.layout import expand_dims, full
from prim.primitives import concat, gather, iota, last_write, subtract, where
from prim.samples import Sample
from prim.shapes import Shape, normalise_axis
from prim.value import Value

__all__ = ["scatter_set", "take_along_axis"]


def coordinates(shape: Shape, axis: int) -> Value:
    """Number the positions along `axis`, in a shape that broadcasts against `shape`."""
    others = [a for a in range(len(shape)) if a != axis]
    return expand_dims(iota(size=shape[axis], dtype=int64), others)


def indices_along(shape: Shape, index: Value, axis: int) -> list[Value]:
    """Make an index for every axis of `shape`: `index` for `axis`, and coordinates elsewhere."""
    return [index if a == axis else coordinates(shape, a) for a in range(len(shape))]


@composite(samples=[Sample((2, 3), np.array([[2, 2], [0, 1]]), axis=1)])
def take_along_axis(x: Value, index: Value, *, axis: int) -> Value:
    """Look up, for each place in `index`, the element of `x` at that position along `axis`."""
    return gather(x, *indices_along(x.shape, index, normalise_axis(axis, x.ndim)))


@composite(samples=[Sample((4, 2), np.array([2, 0, 2]), (3, 2))])
def scatter_set(x: Value, index: Value, updates: Value) -> Value:
    """Replace the rows of `x` at `index` by those of `updates`. Of duplicates, the last wins."""
    source = last_write(index, size=x.shape[0])
    # A row that is not written looks up position -1, which must exist even with no updates.
    spare = full((1, *updates.shape[1:]), 0, updates.dtype)
    rows = gather(concat(updates, spare, axis=0), source)
    return where(expand_dims(source >= 0, range(1, x.ndim)), rows, x)


def diagonal_offsets(shape: Shape) -> Value:
    """Compute column less row, for each place in the last two axes of `shape`."""
    if len(shape) < 2:
        raise ShapeError("at least 2 dimensions are needed")
    return subtract(coordinates(shape[-2:], 1), coordinates(shape[-2:], 0))
