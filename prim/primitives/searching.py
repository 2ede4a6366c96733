"""Ops that find positions. They have no gradient; a `gather` at the positions does."""

from typing import Any

import numpy as np

from prim.axis_maps import AxisMap, broadcast_axes, leading_axes, other_axes
from prim.dims import Dim, Size
from prim.dtypes import int64
from prim.errors import DTypeError, ShapeError
from prim.families import primitive
from prim.families.elementwise import ORDERED, common_dtype
from prim.layout import batch_all
from prim.op import Flags, Op
from prim.samples import Sample
from prim.shapes import Type, broadcast_shapes, normalise_axis
from prim.value import Value

__all__ = ["argmax", "argsort", "last_write", "nonzero", "running_argmax", "searchsorted"]


def _positions_in(x: Type, **_: Any) -> Type:
    common_dtype([x], ORDERED)
    return Type(x.shape, int64)


def _infer_argmax(x: Type, *, axis: int) -> Type:
    common_dtype([x], ORDERED)
    axis = normalise_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise ShapeError("an axis of size 0 has no extreme element")
    return Type((*x.shape[:axis], *x.shape[axis + 1 :]), int64)


argmax: Op = primitive(
    "argmax",
    doc="Find the first largest element along an axis. A NaN counts as the largest.",
    numpy=lambda x, *, axis: np.asarray(x.argmax(axis), int64),
    infer=_infer_argmax,
    axis_map=lambda x, *, axis: tuple((k,) for k in range(x.ndim) if k != axis % x.ndim),
    batch=lambda _, x, *, axis: argmax(x, axis=axis + 1 if axis >= 0 else axis),
    samples=[Sample((2, 3), axis=1)],
)


def _running_argmax(x: np.ndarray, *, axis: int) -> np.ndarray:
    is_record = (x == np.maximum.accumulate(x, axis)) | (x != x)
    positions: np.ndarray = np.indices(x.shape, int64, sparse=True)[axis]
    return np.maximum.accumulate(is_record * positions, axis)


running_argmax: Op = primitive(
    "running_argmax",
    doc="Find the last largest element so far along an axis. A NaN counts as the largest.",
    numpy=_running_argmax,
    infer=_positions_in,
    axis_map=other_axes,
    batch=lambda _, x, *, axis: running_argmax(x, axis=axis + 1),
    samples=[Sample((2, 4), axis=1)],
)


def _argsort(x: np.ndarray, *, axis: int, descending: bool) -> np.ndarray:
    if not descending:
        return np.argsort(x, axis, kind="stable")
    # Sorted from the far end, so that ties keep their order once the result is reversed.
    from_end = np.argsort(np.flip(x, axis), axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(from_end, axis)


argsort: Op = primitive(
    "argsort",
    doc="Find the positions that sort an axis. Ties keep their order, and a NaN counts as the "
    "largest.",
    numpy=_argsort,
    infer=_positions_in,
    axis_map=other_axes,
    batch=lambda _, x, *, axis, descending: argsort(x, axis=axis + 1, descending=descending),
    samples=[Sample((2, 3), axis=1, descending=False), Sample((3, 2), axis=0, descending=True)],
)


def _searchsorted(edges: np.ndarray, values: np.ndarray, *, right: bool) -> np.ndarray:
    out = np.empty(_infer_searchsorted(edges, values, right=right).shape, int64)
    edges = np.broadcast_to(edges, (*out.shape[:-1], edges.shape[-1]))
    values = np.broadcast_to(values, out.shape)
    for row in np.ndindex(out.shape[:-1]):
        out[row] = np.searchsorted(edges[row], values[row], "right" if right else "left")
    return out


def _infer_searchsorted(edges: Any, values: Any, *, right: bool) -> Any:
    common_dtype((edges, values), ORDERED)
    if not edges.ndim or edges.ndim != values.ndim:
        raise ShapeError("the operands must have the same number of dimensions, at least 1")
    return Type((*broadcast_shapes(edges.shape[:-1], values.shape[:-1]), values.shape[-1]), int64)


def _searchsorted_axes(edges: Type, values: Type, *, right: bool) -> AxisMap:
    return (*broadcast_axes([edges.shape[:-1], values.shape[:-1]]), (None, values.ndim - 1))


searchsorted: Op = primitive(
    "searchsorted",
    doc="Find where each value of a row would go in the matching sorted row of the first operand.",
    numpy=_searchsorted,
    infer=_infer_searchsorted,
    axis_map=_searchsorted_axes,
    batch=lambda batched, *operands, right: searchsorted(
        *batch_all(operands, batched), right=right
    ),
    samples=[Sample(np.array([[-1.0, 0.0, 1.0], [-0.5, 0.5, 1.5]]), (2, 4), right=False)],
)


def _last_write(positions: np.ndarray, *, size: int) -> np.ndarray:
    out = np.full((*positions.shape[:-1], size), -1, int64)
    grid: list[np.ndarray] = list(np.indices(positions.shape, sparse=True))
    np.maximum.at(out, (*grid[:-1], positions), np.broadcast_to(grid[-1], positions.shape))
    return out


def _infer_last_write(positions: Type, *, size: Size) -> Type:
    if positions.dtype.kind not in "iu":
        raise DTypeError("indices must be integers")
    return Type((*positions.shape[:-1], size), int64)


last_write: Op = primitive(
    "last_write",
    doc="Find, for each of `size` places, the last position in a row of indices that names it, "
    "or -1.",
    numpy=_last_write,
    infer=_infer_last_write,
    axis_map=lambda positions, *, size: leading_axes(positions.ndim - 1, positions.ndim),
    batch=lambda _, positions, *, size: last_write(positions, size=size),
    samples=[Sample(np.array([2, 0, 2, -1]), size=5), Sample(np.array([[1, 1], [2, 0]]), size=3)],
)


def _batch_nonzero(_: Flags, x: Value) -> Value:
    raise ShapeError(
        "nonzero: under vmap each example would have a size of its own. "
        "Use where(mask, x, 0) in place of a boolean index."
    )


nonzero = primitive(
    "nonzero",
    doc="List a row of coordinates for each element that is not zero. The data decide how many "
    "rows there are.",
    numpy=lambda x: np.argwhere(x).astype(int64, copy=False),
    infer=lambda x: Type((Dim.fresh(), x.ndim), int64),
    batch=_batch_nonzero,
    samples=[Sample(np.array([[True, False, True], [False, False, True]]))],
)
