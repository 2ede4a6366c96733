"""Convolution and pooling, with the channels last.

`padding` holds a (before, after) pair for each axis.
"""

import math
from typing import Any

import numpy as np

from prim.dims import Size
from prim.dtypes import bool_
from prim.errors import ShapeError
from prim.families import composite
from prim.layout import astype, full, matrix_transpose, move_axis, reshaped, widened
from prim.primitives import extract_windows, matmul, overlap_add, reduce_max, reduce_sum, select
from prim.samples import Sample
from prim.shapes import Shape, element_count
from prim.value import Value

__all__ = ["avg_pool", "convolution", "convolution_transpose", "max_pool"]

Ints = tuple[int, ...]
Padding = tuple[tuple[Size, Size], ...]


def window_counts(
    sizes: Shape, window: Ints, stride: Ints, padding: Padding, dilation: Ints
) -> Shape:
    """Count the windows that fit along each axis once it is padded."""
    geometry = zip(sizes, window, stride, dilation, padding, strict=True)
    counts = tuple(
        (size + before + after - (k - 1) * d - 1) // s + 1
        for size, k, s, d, (before, after) in geometry
    )
    if any(isinstance(count, int) and count < 1 for count in counts):
        raise ShapeError(
            f"a window of {list(window)} with dilation {list(dilation)} does not fit in "
            f"{list(sizes)}"
        )
    return counts


def windows_of(
    x: Value, window: Ints, stride: Ints, padding: Padding, dilation: Ints | None = None
) -> Value:
    """Extract all the windows that fit in `x` once it is padded."""
    dilation = dilation or (1,) * len(window)
    counts = window_counts(x.shape[-len(window) - 1 : -1], window, stride, padding, dilation)
    starts = tuple(before for before, _ in padding)
    return extract_windows(
        x, counts=counts, window=window, stride=stride, dilation=dilation, padding=starts
    )


def _kernel_matrix(weight: Value, groups: int) -> Value:
    """Lay [filters, channels, *window] out as [groups, filters in a group, window * channels]."""
    shape = (weight.shape[0] // groups, element_count(weight.shape[1:]))
    return reshaped(move_axis(weight, 1, -1), shape if groups == 1 else (groups, *shape))


def _product_by_groups(
    x: Value, rows: Size, places: Size, matrix: Value, new_places: Size
) -> Value:
    """Multiply each group of channels by its own matrix.

    Rows of [places, groups, channels] become rows of [new_places, groups, new channels].
    """
    if matrix.ndim == 2:
        return matmul(reshaped(x, (rows, matrix.shape[0])), matrix)
    groups, inner, outer = matrix.shape
    by_group = move_axis(reshaped(x, (rows, places, groups, inner // places)), 2, 0)
    product = matmul(reshaped(by_group, (groups, rows, inner)), matrix)
    return move_axis(reshaped(product, (groups, rows, new_places, outer // new_places)), 0, 2)


@composite(
    samples=[
        Sample(
            (1, 3, 3, 2),
            (2, 2, 2, 2),
            stride=(1, 2),
            padding=((0, 0), (1, 0)),
            dilation=(1, 1),
            groups=1,
        ),
        Sample((2, 4, 2), (4, 1, 2), stride=(1,), padding=((0, 0),), dilation=(2,), groups=2),
    ]
)
def convolution(
    x: Value, weight: Value, *, stride: Ints, padding: Padding, dilation: Ints, groups: int
) -> Value:
    """Cross-correlate with a weight of `[out channels, in channels / groups, *window]`."""
    window = weight.shape[2:]
    windows = windows_of(x, window, stride, padding, dilation)
    places = windows.shape[: x.ndim - 1]
    matrix = matrix_transpose(_kernel_matrix(weight, groups))
    product = _product_by_groups(windows, element_count(places), element_count(window), matrix, 1)
    return reshaped(product, (*places, weight.shape[0]))


@composite(
    samples=[
        Sample(
            (1, 2, 2, 2),
            (2, 1, 2, 2),
            sizes=(3, 3),
            stride=(1, 2),
            start=(0, 1),
            dilation=(1, 1),
            groups=1,
        ),
        Sample((2, 2, 2), (2, 2, 2), sizes=(4,), stride=(1,), start=(0,), dilation=(2,), groups=2),
    ]
)
def convolution_transpose(
    x: Value, weight: Value, *, sizes: Shape, stride: Ints, start: Ints, dilation: Ints, groups: int
) -> Value:
    """Apply the transpose of `convolution`, giving `sizes` elements from `start` on each axis."""
    window = weight.shape[2:]
    places = x.shape[:-1]
    matrix = _kernel_matrix(weight, groups)
    product = _product_by_groups(x, element_count(places), 1, matrix, element_count(window))
    windows = reshaped(product, (*places, *window, weight.shape[1] * groups))
    return overlap_add(windows, sizes=sizes, stride=stride, dilation=dilation, padding=start)


def _window_axes(x: Value, window: Ints) -> range:
    return range(x.ndim - 1, x.ndim - 1 + len(window))


def _inside(x: Value, window: Ints, stride: Ints, padding: Padding) -> Value:
    """Mark the elements of each window that are not padding."""
    sizes = x.shape[-len(window) - 1 : -1]
    return windows_of(full((*sizes, 1), True, bool_), window, stride, padding)


def _is_padded(padding: Padding) -> bool:
    return any(pair != (0, 0) for pair in padding)


def _pool_samples(**more: Any) -> list[Sample]:
    # Distinct values, so that no window has a tie.
    image = (np.arange(12.0) * 5 % 12).reshape(1, 4, 3, 1) / 6 - 1
    return [
        Sample(image, window=(2, 2), stride=(2, 1), padding=((0, 0), (0, 0)), **more),
        Sample(image.reshape(2, 3, 2), window=(3,), stride=(2,), padding=((1, 1),), **more),
    ]


@composite(samples=_pool_samples())
def max_pool(x: Value, *, window: Ints, stride: Ints, padding: Padding) -> Value:
    """Take the largest element of each window. Ties share the gradient equally."""
    windows = windows_of(x, window, stride, padding)
    if _is_padded(padding):
        windows = select(_inside(x, window, stride, padding), windows, -math.inf)
    return reduce_max(windows, _window_axes(x, window))


@composite(samples=_pool_samples(exclusive=True))
def avg_pool(x: Value, *, window: Ints, stride: Ints, padding: Padding, exclusive: bool) -> Value:
    """Average each window. Padding counts as zeros unless `exclusive`."""
    wide = widened(x)
    total = reduce_sum(windows_of(wide, window, stride, padding), _window_axes(x, window))
    count: Value | int = math.prod(window)
    if exclusive and _is_padded(padding):
        inside = astype(_inside(x, window, stride, padding), wide.dtype)
        count = reduce_sum(inside, range(-len(window) - 1, -1))
    return astype(total / count, x.dtype)
