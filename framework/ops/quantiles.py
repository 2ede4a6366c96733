"""Quantiles and medians. Those named `nan...` leave NaN out, and the others pass it on."""

from numbers import Integral
from typing import Any

import prim
from framework.core.conversion import as_unmasked_array
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating, as_value
from framework.ops.checking import checked
from framework.ops.searching import argsort, sort
from framework.ops.sizes import Axis, reduced_axes
from prim.composites.lookups import coordinates
from prim.dtypes import float64, int64
from prim.layout import reshaped
from prim.shapes import element_count, normalise_axes
from prim.value import Value

__all__ = ["median", "nanmedian", "nanquantile", "quantile"]


def _reduced_first(x: Value, axis: Axis, keepdim: bool) -> Tensor:
    """Merge the axes that are reduced into axis 0. The others have the shape of the result."""
    axes = normalise_axes(reduced_axes(axis, x.ndim), x.ndim)
    others = [a for a in range(x.ndim) if a not in axes]
    count = element_count(x.shape[a] for a in axes)
    result_shape = [
        1 if a in axes else size for a, size in enumerate(x.shape) if keepdim or a in others
    ]
    return wrap(reshaped(prim.transpose(x, perm=(*axes, *others)), [count, *result_shape]))


def _pick(samples: Tensor, position: Tensor) -> Tensor:
    """Take from axis 0, at a position of its own for each element of the result."""
    shape = samples.value.shape[1:]
    return samples[position, *(coordinates(shape, a) for a in range(len(shape)))]


def _quantile(
    x: TensorLike, q: Any, axis: Axis, keepdim: bool, interpolation: str, skips_nan: bool
) -> Tensor:
    value = as_floating(x)
    fractions = as_unmasked_array(q, float64)
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError(f"quantile: q must be between 0 and 1, not {q}.")
    # A NaN sorts last.
    ordered = sort(_reduced_first(value, axis, keepdim), 0)
    last = ((~ordered.isnan()).sum(0) - 1).clip(0) if skips_nan else ordered.value.shape[0] - 1
    rank = _quantile_rank(
        wrap(as_value(fractions))[..., *[None] * (ordered.ndim - 1)] * last, interpolation
    )
    low = _pick(ordered, rank.floor().astype(int64))
    high = _pick(ordered, rank.ceil().astype(int64))
    weight = rank.frac().astype(value.dtype)
    # Interpolating with a weight of 0 would turn an infinite element into NaN.
    result = prim.where((weight == 0).value, low.value, low.lerp(high, weight).value)
    if skips_nan:
        return wrap(result)
    return wrap(prim.select(ordered[-1].isnan().value, ordered[-1].value, result))


def _quantile_rank(rank: Tensor, interpolation: str) -> Tensor:
    """Move a fractional rank to where `interpolation` reads the sorted elements."""
    below = rank.floor()
    above = rank.ceil()
    choices = {
        "linear": rank,
        "lower": below,
        "higher": above,
        "nearest": rank.round(),
        "midpoint": (below + above) / 2,
    }
    if interpolation not in choices:
        raise ValueError(
            f"quantile: interpolation must be one of {', '.join(choices)}, not {interpolation!r}."
        )
    return choices[interpolation]


@checked
def quantile(
    x: TensorLike,
    q: Any,
    axis: Axis = None,
    keepdim: bool = False,
    interpolation: str = "linear",
    name: str | None = None,
) -> Tensor:
    """Compute the value below which a fraction `q` of the elements over `axis` lie.

    A list of fractions adds a leading axis. `interpolation` chooses a value between two elements:
    "linear", "lower", "higher", "nearest" or "midpoint". A NaN among the elements gives NaN.
    """
    return _quantile(x, q, axis, keepdim, interpolation, skips_nan=False)


@checked
def nanquantile(
    x: TensorLike,
    q: Any,
    axis: Axis = None,
    keepdim: bool = False,
    interpolation: str = "linear",
    name: str | None = None,
) -> Tensor:
    """Compute `quantile` of the elements that are not NaN. If there are none, the result is NaN."""
    return _quantile(x, q, axis, keepdim, interpolation, skips_nan=True)


def _median(x: TensorLike, axis: Axis, keepdim: bool, mode: str, skips_nan: bool) -> Any:
    if mode == "avg":
        return _quantile(x, 0.5, axis, keepdim, "linear", skips_nan)
    if mode != "min":
        raise ValueError(f"median: mode must be 'avg' or 'min', not {mode!r}.")
    samples = _reduced_first(as_value(x), axis, keepdim)
    is_nan = samples.isnan()
    count = (~is_nan).sum(0)
    rank = ((count - 1) // 2).clip(0)
    if not skips_nan:
        rank = is_nan.any(0).where(count, rank)  # The first NaN sorts just after the numbers.
    position = _pick(argsort(samples, 0), rank)
    middle = _pick(samples, position)
    if not isinstance(axis, Integral):
        return middle
    return middle, (count > 0).where(position, -1) if skips_nan else position


@checked
def median(
    x: TensorLike,
    axis: Axis = None,
    keepdim: bool = False,
    mode: str = "avg",
    name: str | None = None,
) -> Any:
    """Compute the median over `axis`: the middle element, or the mean of the middle two.

    With `mode="min"` it is the lower of the two, and if `axis` is an int its position is returned
    as well.
    """
    return _median(x, axis, keepdim, mode, skips_nan=False)


@checked
def nanmedian(
    x: TensorLike,
    axis: Axis = None,
    keepdim: bool = False,
    mode: str = "avg",
    name: str | None = None,
) -> Any:
    """Compute `median` of the elements that are not NaN. With none, it is NaN at position -1."""
    return _median(x, axis, keepdim, mode, skips_nan=True)
