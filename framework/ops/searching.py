"""Sorting, and finding positions. A NaN counts as the largest element, and ties keep their order."""

from typing import Any

import numpy as np

import prim
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import (
    Axis,
    TensorLike,
    along,
    as_floating,
    as_value,
    promote,
    reduced_axes,
)
from framework.ops.checking import checked
from prim.dims import as_size
from prim.dtypes import as_dtype, float64, int32, int64
from prim.errors import ShapeError
from prim.layout import astype, drop_axes, expand_dims, reshaped
from prim.shapes import element_count, normalise_axes
from prim.value import Value

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "bucketize",
    "cummax",
    "cummin",
    "isin",
    "kthvalue",
    "median",
    "nonzero",
    "quantile",
    "searchsorted",
    "sort",
    "topk",
]


@checked
def argmax(
    x: TensorLike,
    axis: int | None = None,
    keepdim: bool = False,
    dtype: Any = "int64",
    name: str | None = None,
) -> Tensor:
    """Position of the first largest element along an axis, or in the flattened tensor."""
    value = as_value(x)
    line, position = along(value, axis)
    found = prim.argmax(line, axis=position)
    if keepdim and value.ndim:
        found = expand_dims(found, range(value.ndim) if axis is None else position)
    return wrap(astype(found, as_dtype(dtype)))


@checked
def argmin(
    x: TensorLike,
    axis: int | None = None,
    keepdim: bool = False,
    dtype: Any = "int64",
    name: str | None = None,
) -> Tensor:
    """Position of the first smallest element along an axis, or in the flattened tensor."""
    return argmax(_reversed_order(as_value(x)), axis, keepdim, dtype)


def _reversed_order(x: Value) -> Value:
    # Negating would overflow for the lowest integer; the complement reverses the order too.
    return -x if x.dtype.kind == "f" else ~x


@checked
def argsort(
    x: TensorLike,
    axis: int = -1,
    descending: bool = False,
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """Positions that sort an axis. The sort is always stable."""
    value = as_value(x)
    line, position = along(value, axis)
    return wrap(
        reshaped(prim.argsort(line, axis=position, descending=bool(descending)), value.shape)
    )


@checked
def sort(
    x: TensorLike,
    axis: int = -1,
    descending: bool = False,
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """The elements in order along an axis."""
    value = as_value(x)
    line, position = along(value, axis)
    return wrap(
        reshaped(
            prim.take_along_axis(line, argsort(line, axis, descending).value, axis=position),
            value.shape,
        )
    )


def _ranked(
    x: TensorLike, axis: int | None, start: Any, count: Any, descending: bool, keep: bool
) -> Any:
    """The values and positions of `count` elements from rank `start` on."""
    value = as_value(x)
    line, position = along(value, -1 if axis is None else axis)
    if isinstance(count, int) and count < 0:
        raise ShapeError(f"k must be at least 0, not {count}")
    order = prim.argsort(line, axis=position, descending=descending)
    indices = prim.slice_axis(order, axis=position, start=start, size=count, step=1)
    pair = prim.take_along_axis(line, indices, axis=position), indices
    return tuple(wrap(part if keep and value.ndim else drop_axes(part, position)) for part in pair)


@checked
def topk(
    x: TensorLike,
    k: Any,
    axis: int | None = None,
    largest: bool = True,
    sorted: bool = True,
    name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, the last by default, and their positions."""
    return _ranked(x, axis, 0, as_size(k), bool(largest), keep=True)


@checked
def kthvalue(
    x: TensorLike, k: int, axis: int | None = None, keepdim: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The k-th smallest element along an axis, the last by default, and its position. `k` starts at 1."""
    return _ranked(x, axis, as_size(k) - 1, 1, False, keepdim)


@checked
def quantile(
    x: TensorLike,
    q: Any,
    axis: Axis = None,
    keepdim: bool = False,
    interpolation: str = "linear",
    name: str | None = None,
) -> Tensor:
    """The value below which a share `q` of the elements lie. A list of shares adds a leading axis."""
    value, shares = as_floating(x), np.asarray(q, float64)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"quantile: q must be between 0 and 1, not {q}.")
    axes = normalise_axes(reduced_axes(axis, value.ndim), value.ndim)
    others = [a for a in range(value.ndim) if a not in axes]
    count = element_count(value.shape[a] for a in axes)
    rest = [
        1 if a in axes else size for a, size in enumerate(value.shape) if keepdim or a in others
    ]
    ordered = sort(reshaped(prim.transpose(value, perm=(*axes, *others)), [count, *rest]), 0)
    place = wrap(as_value(shares)) * (count - 1)
    below, above = place.floor(), place.ceil()
    places = {"linear": place, "lower": below, "higher": above, "nearest": place.round()}
    places["midpoint"] = (below + above) / 2
    if interpolation not in places:
        raise ValueError(
            f"quantile: interpolation must be one of {', '.join(places)}, not {interpolation!r}."
        )
    place = places[interpolation]
    low, high = ordered[place.floor().astype(int64)], ordered[place.ceil().astype(int64)]
    weight = place.frac().astype(value.dtype)[..., *[None] * len(rest)]
    between = prim.where((weight == 0).value, low.value, low.lerp(high, weight).value)
    return wrap(prim.select(ordered[-1].isnan().value, ordered[-1].value, between))


@checked
def median(
    x: TensorLike, axis: Axis = None, keepdim: bool = False, *, name: str | None = None
) -> Tensor:
    """The middle element over axes, or the mean of the middle two."""
    return quantile(x, 0.5, axis, keepdim)


@checked
def searchsorted(
    sorted_sequence: TensorLike,
    values: TensorLike,
    out_int32: bool = False,
    right: bool = False,
    name: str | None = None,
) -> Tensor:
    """Where each value would go in a sorted vector, or in the matching row of a sorted tensor."""
    edges, wanted = prim.searchsorted.typed(promote(as_value(sorted_sequence), values))
    rows = reshaped(wanted, [element_count(wanted.shape)]) if edges.ndim == 1 else wanted
    found = prim.searchsorted(edges, rows, right=bool(right))
    return wrap(astype(reshaped(found, wanted.shape), int32 if out_int32 else int64))


@checked
def bucketize(
    x: TensorLike,
    sorted_sequence: TensorLike,
    out_int32: bool = False,
    right: bool = False,
    name: str | None = None,
) -> Tensor:
    """`searchsorted`, with the values first."""
    return searchsorted(sorted_sequence, x, out_int32, right)


@checked
def isin(
    x: TensorLike,
    test_x: TensorLike,
    assume_unique: bool = False,
    invert: bool = False,
    name: str | None = None,
) -> Tensor:
    """Whether each element is among those of `test_x`."""
    wanted, known = promote(as_value(x), as_value(test_x))
    edges = sort(along(known, None)[0])
    found = (searchsorted(edges, wanted, right=True) > searchsorted(edges, wanted)) & prim.equal(
        wanted, wanted
    )
    return ~found if invert else found


def _running_best(
    x: TensorLike, axis: int | None, dtype: Any, largest: bool
) -> tuple[Tensor, Tensor]:
    value = as_value(x)
    line, position = along(value, axis)
    found = prim.running_argmax(line if largest else _reversed_order(line), axis=position)
    shape = line.shape if axis is None else value.shape
    best = prim.take_along_axis(line, found, axis=position)
    return wrap(reshaped(best, shape)), wrap(astype(reshaped(found, shape), as_dtype(dtype)))


@checked
def cummax(
    x: TensorLike, axis: int | None = None, dtype: Any = "int64", name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The largest element so far along an axis, and its position, the latest of any tie."""
    return _running_best(x, axis, dtype, largest=True)


@checked
def cummin(
    x: TensorLike, axis: int | None = None, dtype: Any = "int64", name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The smallest element so far along an axis, and its position, the latest of any tie."""
    return _running_best(x, axis, dtype, largest=False)


def nonzero(x: TensorLike, as_tuple: bool = False) -> Any:
    """A row of coordinates for each element that is not zero, or a vector of them for each axis."""
    found = wrap(prim.nonzero(as_value(x)))
    return tuple(found[:, axis] for axis in range(found.shape[1])) if as_tuple else found
