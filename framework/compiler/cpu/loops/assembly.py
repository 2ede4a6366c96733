"""Ops whose results are put together from pieces, as strided writes into one buffer."""

import math
from collections.abc import Callable, Sequence

import numpy as np

import prim
from framework.compiler.cpu.loops.fusion import Fuser, Located
from framework.compiler.cpu.loops.views import Buffer, Sizes, View

# Overlapping windows take a launch for each of their elements.
_LARGEST_WINDOW = 128


def _zeros(fuser: Fuser, shape: Sizes, like: Located) -> View:
    out = Buffer(shape, like.dtype).view()
    fuser.write(fuser.constant(np.zeros((), like.dtype)), out)
    return out


def _concat(fuser: Fuser, shape: Sizes, *pieces: Located, axis: int) -> View:
    out, start = Buffer(shape, pieces[0].dtype).view(), 0
    for piece in pieces:
        fuser.write(piece, out.window(axis, start, piece.shape[axis], 1))
        start += piece.shape[axis]
    return out


def _unslice(
    fuser: Fuser, shape: Sizes, x: Located, *, axis: int, start: int, length: int, step: int
) -> View:
    out = _zeros(fuser, shape, x)
    fuser.write(x, out.window(axis, start, x.shape[axis], step))
    return out


class _Windows:
    """The geometry that `extract_windows` and `overlap_add` share."""

    def __init__(
        self, image: Sizes, windows: Sizes, stride: Sizes, dilation: Sizes, padding: Sizes
    ) -> None:
        self.image, self.windows, self.padding = image, windows, padding
        self.stride, self.dilation, self.lead = stride, dilation, len(image) - len(stride) - 1
        counts, self.window = windows[self.lead : len(image) - 1], windows[len(image) - 1 : -1]
        extents = [(k - 1) * d + 1 for k, d in zip(self.window, dilation, strict=True)]
        self.overlap = any(extent > step for extent, step in zip(extents, stride, strict=True))
        axes = zip(image[self.lead : -1], padding, counts, stride, extents, strict=True)
        self.padded = (
            *image[: self.lead],
            *(max(p + n, (c - 1) * s + e) for n, p, c, s, e in axes),
            image[-1],
        )

    def interior(self, padded: View) -> View:
        for axis, start in enumerate(self.padding, self.lead):
            padded = padded.window(axis, start, self.image[axis], 1)
        return padded

    def over(self, padded: View) -> View:
        spatial: Sequence[int] = padded.strides[self.lead : -1]
        steps = [
            a * b
            for factors in (self.stride, self.dilation)
            for a, b in zip(spatial, factors, strict=True)
        ]
        return padded._replace(
            shape=self.windows, strides=(*padded.strides[: self.lead], *steps, padded.strides[-1])
        )


def _extract_windows(
    fuser: Fuser, shape: Sizes, x: Located, *, counts: Sizes, window: Sizes, **spacing: Sizes
) -> View:
    geometry = _Windows(x.shape, shape, **spacing)
    if geometry.padded == x.shape:
        # Windows read each element many times, so it pays to put the channels side by side first.
        image = fuser.in_memory(x)
        return geometry.over(
            image if image.strides[-1] == 1 else fuser.in_memory(fuser.copy(image))
        )
    padded = _zeros(fuser, geometry.padded, x)
    fuser.write(x, geometry.interior(padded))
    return geometry.over(padded)


def _overlap_add(
    fuser: Fuser, shape: Sizes, x: Located, *, sizes: Sizes, **spacing: Sizes
) -> View | None:
    geometry = _Windows(shape, x.shape, **spacing)
    if x.dtype.kind == "b" or (geometry.overlap and math.prod(geometry.window) > _LARGEST_WINDOW):
        return None
    padded = _zeros(fuser, geometry.padded, x)
    if not geometry.overlap:
        fuser.write(x, geometry.over(padded))
        return geometry.interior(padded)
    # One element of every window at a time, because those never meet.
    for position in np.ndindex(*geometry.window):
        total, piece = geometry.over(padded), fuser.in_memory(x)
        for axis, start in enumerate(position, len(shape) - 1):
            total, piece = total.window(axis, start, 1, 1), piece.window(axis, start, 1, 1)
        fuser.write(fuser.apply(prim.add, [total, piece], {}, total.shape, x.dtype), total)
    return geometry.interior(padded)


# Each takes the fuser, the result's shape, and the op's operands and attributes. It may decline with None.
ASSEMBLERS: dict[str, Callable[..., View | None]] = {
    "concat": _concat,
    "unslice": _unslice,
    "extract_windows": _extract_windows,
    "overlap_add": _overlap_add,
}
