"""Blocks of memory, and the strided views through which values see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from framework.core.strides import row_major
from prim.dtypes import DType

Sizes: TypeAlias = tuple[int, ...]
# A path through elements in row-major order, as the fewest (size, stride) pairs, innermost first.
Runs: TypeAlias = tuple[tuple[int, int], ...]

# The slot, in a call's list of arrays, of the block that holds intermediate values.
SCRATCH_SLOT = 0


@dataclass(eq=False)
class Buffer:
    """Elements in row-major order: in their own array at `slot`, or in scratch at byte `start`."""

    shape: Sizes
    dtype: DType
    slot: int = SCRATCH_SLOT
    start: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, shape: Sizes | None = None) -> View:
        """View all the elements, in order."""
        shape = self.shape if shape is None else shape
        return View(self, 0, shape, row_major(shape))


class View(NamedTuple):
    """Some elements of a buffer. The offset and the strides count elements."""

    buffer: Buffer
    offset: int
    shape: Sizes
    strides: Sizes

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return [stride for _, stride in self.runs()] in ([], [1])

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.is_contiguous and self.size == math.prod(self.buffer.shape)

    def runs(self) -> Runs:
        """Merge the axes along which the elements follow on evenly."""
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
        axes = zip(self.shape, self.strides, strict=True)
        strides = tuple(0 if size == 1 else stride for size, stride in axes)
        new_axes = (0,) * (len(shape) - len(strides))
        return View(self.buffer, self.offset, shape, new_axes + strides)

    def transpose(self, perm: Sequence[int]) -> View:
        shape = tuple(self.shape[axis] for axis in perm)
        strides = tuple(self.strides[axis] for axis in perm)
        return View(self.buffer, self.offset, shape, strides)

    def without_repeats(self) -> View:
        """Undo broadcasting, at the same rank."""
        axes = zip(self.shape, self.strides, strict=True)
        return self._replace(shape=tuple(size if stride else 1 for size, stride in axes))

    def window(self, axis: int, start: int, size: int, step: int) -> View:
        """Slice one axis."""
        shape = list(self.shape)
        shape[axis] = size
        strides = list(self.strides)
        strides[axis] *= step
        offset = self.offset + start * self.strides[axis]
        return View(self.buffer, offset, tuple(shape), tuple(strides))

    def reshape(self, shape: Sizes) -> View | None:
        """View the same elements in another shape. Returns None if that needs a copy."""
        runs = self.runs()
        if not boundaries_of(runs) <= {1, math.prod(shape), *row_major(shape)}:
            return None
        return self._replace(shape=shape, strides=strides_along(runs, shape))

    def of(self, array: np.ndarray) -> np.ndarray:
        """Take this view of the contiguous array that holds the buffer."""
        itemsize = self.dtype.itemsize
        strides = [stride * itemsize for stride in self.strides]
        view = np.ndarray(self.shape, self.dtype, array, self.offset * itemsize, strides)
        if any(stride == 0 for _, stride in self.runs()):
            view.flags.writeable = False
        return view


def buffer_under(value: View | Buffer) -> Buffer:
    """Return a view's buffer, or a buffer itself."""
    return value if isinstance(value, Buffer) else value.buffer


def boundaries_of(runs: Runs) -> set[int]:
    """Return after how many elements the stride changes. A loop nest needs a new axis at each."""
    boundaries = {1}
    count = 1
    for size, _ in runs:
        count *= size
        boundaries.add(count)
    return boundaries


def strides_along(runs: Runs, shape: Sizes) -> Sizes:
    """Return the strides that follow the runs in a shape that has all their boundaries."""
    strides = []
    remaining = iter(runs)
    left_in_run = 1
    stride = 0
    for size in reversed(shape):
        if left_in_run == 1 and size > 1:
            left_in_run, stride = next(remaining)
        strides.append(stride)
        left_in_run //= size
        stride *= size
    return tuple(reversed(strides))
