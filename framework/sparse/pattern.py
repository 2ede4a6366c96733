"""Where a sparse tensor stores its values."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from framework.core.placement import beside
from framework.core.tensor import Tensor, wrap
from framework.sparse.coordinates import Coordinates
from prim.dtypes import DType, int64
from prim.errors import ShapeError
from prim.shapes import Shape, element_count
from prim.value import Value

Layout: TypeAlias = Literal["coo", "csr"]


@dataclass(frozen=True, eq=False)
class Pattern:
    """All of a sparse tensor but its values. Patterns are compared by identity.

    Attributes:
        coordinates: Both layouts keep these, and in CSR they are in the order of their rows.
            They are tensors so that a Program reads them as inputs, and does not copy them.
        value_shape: The number of values, and then the sizes of the dense axes.
        index_dtype: The dtype in which indices are handed out.
        is_coalesced: Whether the coordinates are known to be sorted and distinct.
    """

    coordinates: tuple[Tensor, ...]
    shape: Shape
    value_shape: Shape
    layout: Layout
    index_dtype: DType
    is_coalesced: bool


def make_pattern(
    coordinates: Coordinates,
    values: Value,
    shape: Shape,
    layout: Layout,
    index_dtype: DType,
    is_coalesced: bool,
) -> Pattern:
    """Make the pattern for these values, in their place. The coordinates must be in range.

    If `index_dtype` is too narrow for the indices, it becomes int64.
    """
    if layout == "csr" and len(shape) not in (2, 3):
        raise ShapeError(f"a CSR tensor has 2 or 3 dimensions, not the shape {list(shape)}")
    count = element_count(shape)
    if isinstance(count, int) and count > np.iinfo(int64).max:
        raise ShapeError(f"the elements of shape {list(shape)} cannot be numbered in int64")
    largest = [size - 1 for size in shape[: len(coordinates)]]
    if layout == "csr":
        largest.append(values.shape[0])
    if any(isinstance(index, int) and index > np.iinfo(index_dtype).max for index in largest):
        index_dtype = int64
    placed = tuple(wrap(beside(index, values)) for index in coordinates)
    return Pattern(placed, tuple(shape), values.shape, layout, index_dtype, is_coalesced)
