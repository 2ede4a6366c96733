"""Blocks of memory, and the strided windows through which values see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from prim.dtypes import DType

Sizes: TypeAlias = tuple[int, ...]
# A walk over elements in row-major order as (size, stride) pairs, innermost first, as few as possible.
Runs: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Buffer:
    """Elements in row-major order: in an array of their own at `slot`, or in scratch at byte `start`."""

    shape: Sizes
    dtype: DType
    slot: int = 0
    start: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, shape: Sizes | None = None) -> View:
        """All the elements, in order."""
        shape = self.shape if shape is None else shape
        return View(self, 0, shape, dense_strides(shape))


class View(NamedTuple):
    """Offset and strides count elements."""

    buffer: Buffer
    offset: int
    shape: Sizes
    strides: Sizes

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def runs(self) -> Runs:
        runs: list[tuple[int, int]] = []
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size == 1:
                continue
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            else:
                runs.append((size, stride))
        return tuple(runs)

    def broadcast(self, shape: Sizes) -> View:
        if shape == self.shape:
            return self
        strides = [
            0 if size == 1 else stride
            for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return View(self.buffer, self.offset, shape, (*[0] * (len(shape) - len(strides)), *strides))

    def transpose(self, perm: Sequence[int]) -> View:
        return self._replace(
            shape=tuple(self.shape[k] for k in perm), strides=tuple(self.strides[k] for k in perm)
        )

    def without_repeats(self) -> View:
        """The view before it was broadcast, at the same rank."""
        pairs = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if stride else 1 for size, stride in pairs))

    def window(self, axis: int, start: int, size: int, step: int) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return View(
            self.buffer, self.offset + start * self.strides[axis], tuple(shape), tuple(strides)
        )

    def reshape(self, shape: Sizes) -> View | None:
        """The same elements in another shape, or None if that needs a copy."""
        runs = self.runs()
        if not cuts_of(runs) <= {1, math.prod(shape), *dense_strides(shape)}:
            return None
        return self._replace(shape=shape, strides=strides_along(runs, shape))

    def of(self, array: np.ndarray) -> np.ndarray:
        """This window on the contiguous array that holds the buffer."""
        size = self.dtype.itemsize
        strides = [stride * size for stride in self.strides]
        window = np.ndarray(self.shape, self.dtype, array, self.offset * size, strides)
        if any(stride == 0 for _, stride in self.runs()):
            window.flags.writeable = False
        return window


def dense_strides(shape: Sizes) -> Sizes:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def cuts_of(runs: Runs) -> set[int]:
    """After how many elements the walk changes stride. A loop nest must have an axis boundary at each."""
    cuts, count = {1}, 1
    for size, _ in runs:
        count *= size
        cuts.add(count)
    return cuts


def strides_along(runs: Runs, shape: Sizes) -> Sizes:
    """The strides of the walk in a shape that has a boundary at each of its cuts."""
    strides, remaining = [], iter(runs)
    left, stride = 1, 0
    for size in reversed(shape):
        if left == 1 and size > 1:
            left, stride = next(remaining)
        strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(strides))
