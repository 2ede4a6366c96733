"""Sliding windows and their transpose, on which convolution and pooling stand.

Both act on the axes just before the last, which holds the channels. Along each of them, element `k`
of window `i` is at position `i * stride + k * dilation - padding`. Outside the operand are zeros.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from prim.axis_maps import AxisMap, leading_axes
from prim.errors import ShapeError
from prim.families import LinearOp, linear
from prim.samples import Sample
from prim.shapes import Shape, Type
from prim.value import HasType, Value

__all__ = ["extract_windows", "overlap_add"]

Ints = tuple[int, ...]


def _padded_sizes(
    sizes: Ints, counts: Ints, window: Ints, stride: Ints, dilation: Ints, padding: Ints
) -> Ints:
    geometry = zip(sizes, counts, window, stride, dilation, padding, strict=True)
    padded = []
    for size, count, width, step, spacing, before in geometry:
        reach = (count - 1) * step + (width - 1) * spacing + 1
        padded.append(max(before + size, reach))
    return tuple(padded)


def _interior(sizes: Sequence[int], padding: Ints) -> tuple[Any, ...]:
    return (..., *(slice(p, p + size) for size, p in zip(sizes, padding, strict=True)), slice(None))


def _window_view(
    x: np.ndarray, counts: Ints, window: Ints, stride: Ints, dilation: Ints
) -> np.ndarray:
    lead = x.ndim - len(window) - 1
    steps = [
        step * factor
        for by in (stride, dilation)
        for step, factor in zip(x.strides[lead:-1], by, strict=True)
    ]
    return as_strided(
        x,
        (*x.shape[:lead], *counts, *window, x.shape[-1]),
        (*x.strides[:lead], *steps, x.strides[-1]),
    )


def _check_geometry(x: HasType, axes: int, stride: Ints, dilation: Ints, padding: Ints) -> None:
    # The kernels address memory by strides, so they rely on this too.
    if x.ndim <= axes or min(*stride, *dilation) < 1 or min(padding) < 0:
        raise ShapeError(
            f"needs over {axes} dimensions, positive strides and dilations, and no negative padding"
        )


def _extract_windows(
    x: np.ndarray, *, counts: Ints, window: Ints, stride: Ints, dilation: Ints, padding: Ints
) -> np.ndarray:
    _check_geometry(x, len(window), stride, dilation, padding)
    lead = x.ndim - len(window) - 1
    sizes = x.shape[lead:-1]
    padded_sizes = _padded_sizes(sizes, counts, window, stride, dilation, padding)
    if padded_sizes != sizes:
        padded = np.zeros((*x.shape[:lead], *padded_sizes, x.shape[-1]), x.dtype)
        padded[_interior(sizes, padding)] = x
        x = padded
    return _window_view(x, counts, window, stride, dilation).copy()


def _infer_extract_windows(x: Type, *, counts: Shape, window: Ints, **geometry: Ints) -> Type:
    _check_geometry(x, len(window), **geometry)
    return Type((*x.shape[: -len(window) - 1], *counts, *window, x.shape[-1]), x.dtype)


def _outer_axes(x: Type, spatial: int, result_spatial: int) -> AxisMap:
    """Map the axes before the spatial ones, and the channels after them."""
    lead = x.ndim - spatial - 1
    return (*leading_axes(lead, lead + result_spatial), (x.ndim - 1,))


extract_windows: LinearOp = linear(
    "extract_windows",
    doc="Cut `[..., *sizes, channels]` into windows, as `[..., *counts, *window, channels]`.",
    numpy=_extract_windows,
    fills_zeros=True,
    infer=_infer_extract_windows,
    axis_map=lambda x, *, window, **_: _outer_axes(x, len(window), 2 * len(window)),
    transpose=lambda g, x, *, counts, window, **geometry: overlap_add(
        g, sizes=x.shape[-len(window) - 1 : -1], **geometry
    ),
    batch=lambda _, x, **attrs: extract_windows(x, **attrs),
    samples=[
        Sample((2, 4, 1), counts=(3,), window=(2,), stride=(2,), dilation=(1,), padding=(1,)),
        Sample(
            (3, 3, 2), counts=(2, 1), window=(2, 2), stride=(1, 1), dilation=(1, 2), padding=(0, 0)
        ),
    ],
)


def _split(shape: Shape, axes: int) -> tuple[Any, Any, Any]:
    """Split the shape of an array of windows into the leading sizes, the counts and the window."""
    lead = len(shape) - 2 * axes - 1
    return shape[:lead], shape[lead : lead + axes], shape[lead + axes : -1]


def _overlap_add(
    x: np.ndarray, *, sizes: Ints, stride: Ints, dilation: Ints, padding: Ints
) -> np.ndarray:
    _check_geometry(x, 2 * len(sizes), stride, dilation, padding)
    lead, counts, window = _split(x.shape, len(sizes))
    padded_sizes = _padded_sizes(sizes, counts, window, stride, dilation, padding)
    padded = np.zeros((*lead, *padded_sizes, x.shape[-1]), x.dtype)
    view = _window_view(padded, counts, window, stride, dilation)
    # One offset of every window at a time, because those never overlap.
    for offset in np.ndindex(*window):
        target = view[..., *offset, :]
        np.add(target, x[..., *offset, :], out=target)
    return padded[_interior(sizes, padding)]


def _infer_overlap_add(x: Type, *, sizes: Shape, **geometry: Ints) -> Type:
    _check_geometry(x, 2 * len(sizes), **geometry)
    return Type((*_split(x.shape, len(sizes))[0], *sizes, x.shape[-1]), x.dtype)


def _transpose_overlap_add(g: Value, x: Type, *, sizes: Shape, **geometry: Ints) -> Value:
    _, counts, window = _split(x.shape, len(sizes))
    return extract_windows(g, counts=counts, window=window, **geometry)


overlap_add: LinearOp = linear(
    "overlap_add",
    doc="Add windows into zeros of the given sizes: the transpose of `extract_windows`.",
    numpy=_overlap_add,
    fills_zeros=True,
    infer=_infer_overlap_add,
    axis_map=lambda x, *, sizes, **_: _outer_axes(x, 2 * len(sizes), len(sizes)),
    transpose=_transpose_overlap_add,
    batch=lambda _, x, **attrs: overlap_add(x, **attrs),
    samples=[Sample((2, 3, 3, 1), sizes=(5,), stride=(2,), dilation=(1,), padding=(1,))],
)
