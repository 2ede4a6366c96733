"""Ops whose results are put together from pieces, as strided writes into one buffer."""

import math
from collections.abc import Callable

import numpy as np

import prim
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import Buffer, Sizes, View
from prim.dtypes import DType

# Overlapping windows take a launch for each of their elements.
LARGEST_WINDOW = 128


def has_large_overlap(image: Sizes, windows: Sizes, *, sizes: Sizes, **spacing: Sizes) -> bool:
    """Whether an `overlap_add` with these attributes would take too many launches."""
    geometry = _WindowGeometry(image, windows, **spacing)
    return geometry.overlaps and math.prod(geometry.window) > LARGEST_WINDOW


def _zeros(fuser: Fuser, shape: Sizes, dtype: DType) -> View:
    out = Buffer(shape, dtype).view()
    fuser.write(fuser.constant(np.zeros((), dtype)), out)
    return out


def add_to_zeros(
    fuser: Fuser, updates: Located, rows: Located, *, shape: Sizes, dtype: DType
) -> View:
    """Lower an `add_at` node."""
    out = _zeros(fuser, shape, dtype)
    fuser.add_at(updates, rows, out)
    return out


def _concat(fuser: Fuser, shape: Sizes, *pieces: Located, axis: int) -> View:
    out = Buffer(shape, pieces[0].dtype).view()
    start = 0
    for piece in pieces:
        fuser.write(piece, out.window(axis, start, piece.shape[axis], 1))
        start += piece.shape[axis]
    return out


def _unslice(
    fuser: Fuser, shape: Sizes, x: Located, *, axis: int, start: int, length: int, step: int
) -> View:
    out = _zeros(fuser, shape, x.dtype)
    fuser.write(x, out.window(axis, start, x.shape[axis], step))
    return out


class _WindowGeometry:
    """What `extract_windows` and `overlap_add` share.

    An image is `[*batch, *sizes, channels]`. Windows are `[*batch, *counts, *window, channels]`.
    """

    def __init__(
        self, image: Sizes, windows: Sizes, stride: Sizes, dilation: Sizes, padding: Sizes
    ) -> None:
        self.image = image
        self.windows = windows
        self.stride = stride
        self.dilation = dilation
        self.padding = padding
        self.batch_rank = len(image) - len(stride) - 1
        self.window = windows[len(image) - 1 : -1]
        counts = windows[self.batch_rank : len(image) - 1]
        extents = [(size - 1) * gap + 1 for size, gap in zip(self.window, dilation, strict=True)]
        self.overlaps = any(extent > step for extent, step in zip(extents, stride, strict=True))
        axes = zip(image[self.batch_rank : -1], padding, counts, stride, extents, strict=True)
        padded_sizes = [
            max(before + size, (count - 1) * step + extent)
            for size, before, count, step, extent in axes
        ]
        self.padded = (*image[: self.batch_rank], *padded_sizes, image[-1])

    def interior(self, padded: View) -> View:
        """View the image within its padding."""
        for axis, start in enumerate(self.padding, self.batch_rank):
            padded = padded.window(axis, start, self.image[axis], 1)
        return padded

    def windows_of(self, padded: View) -> View:
        """View the padded image as its windows."""
        spatial = padded.strides[self.batch_rank : -1]
        between = [stride * step for stride, step in zip(spatial, self.stride, strict=True)]
        within = [stride * gap for stride, gap in zip(spatial, self.dilation, strict=True)]
        strides = (*padded.strides[: self.batch_rank], *between, *within, padded.strides[-1])
        return padded._replace(shape=self.windows, strides=strides)


def _extract_windows(
    fuser: Fuser, shape: Sizes, x: Located, *, counts: Sizes, window: Sizes, **spacing: Sizes
) -> View:
    geometry = _WindowGeometry(x.shape, shape, **spacing)
    if geometry.padded != x.shape:
        padded = _zeros(fuser, geometry.padded, x.dtype)
        fuser.write(x, geometry.interior(padded))
        return geometry.windows_of(padded)
    image = fuser.in_memory(x)
    if image.strides[-1] != 1:
        # Windows read each element many times, so it pays to put the channels side by side first.
        image = fuser.in_memory(fuser.copy(image))
    return geometry.windows_of(image)


def _overlap_add(fuser: Fuser, shape: Sizes, x: Located, *, sizes: Sizes, **spacing: Sizes) -> View:
    geometry = _WindowGeometry(shape, x.shape, **spacing)
    padded = _zeros(fuser, geometry.padded, x.dtype)
    if not geometry.overlaps:
        fuser.write(x, geometry.windows_of(padded))
        return geometry.interior(padded)
    # One element of every window at a time, because those never meet.
    for position in np.ndindex(*geometry.window):
        total = geometry.windows_of(padded)
        piece = fuser.in_memory(x)
        for axis, start in enumerate(position, len(shape) - 1):
            total = total.window(axis, start, 1, 1)
            piece = piece.window(axis, start, 1, 1)
        fuser.write(fuser.apply(prim.add, [total, piece], {}, total.shape, x.dtype), total)
    return geometry.interior(padded)


# Each takes the fuser, the result's shape, and the op's operands and attributes.
ASSEMBLERS: dict[str, Callable[..., View]] = {
    "concat": _concat,
    "unslice": _unslice,
    "extract_windows": _extract_windows,
    "overlap_add": _overlap_add,
}
