"""Strides in elements. Those of Paddle's views decide whether a reshape is a view or a copy."""

from typing import Any, TypeAlias

import numpy as np

from prim.dims import Size
from prim.shapes import Shape, element_count

Strides: TypeAlias = tuple[Size, ...]


def row_major(shape: Shape) -> tuple[Any, ...]:
    """Return the strides, in elements, of a tensor that is no view."""
    return tuple(element_count(shape[axis + 1 :]) for axis in range(len(shape)))


def without_repeats(array: np.ndarray) -> np.ndarray:
    """View an array with one element along each axis that it is broadcast over."""
    return array[..., *(slice(None) if stride else slice(1) for stride in array.strides)]


def reshaped_strides(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """Return the strides that give the same elements `new_shape`, or None if there are none."""
    # The length and the stride of each run of evenly spaced elements, innermost first.
    runs: list[tuple[Size, Size]] = []
    for size, stride in reversed(list(zip(shape, strides, strict=True))):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    runs = runs or [(1, 1)]
    new_strides: list[Size] = []
    covered: Size = 1
    for size in reversed(new_shape):
        new_strides.insert(0, covered * runs[0][1])
        covered *= size
        if len(runs) > 1 and covered == runs[0][0]:
            del runs[0]
            covered = 1
    return tuple(new_strides) if len(runs) == 1 else None
