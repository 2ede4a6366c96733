"""Integer arrays that describe a structure, such as a graph's edges or a sparsity pattern.

Their elements are read at once where they can be. In a Program, ops do the same when it runs.
"""

from typing import Any

import numpy as np

import prim
from framework.core.conversion import to_array
from framework.core.lazy import concrete
from framework.core.levels import Wrapper
from framework.core.placement import on_host
from framework.core.symbol import Symbol
from framework.core.tensor import constant
from framework.ops.arguments import TensorLike, as_value
from prim.dims import Size
from prim.dtypes import int64
from prim.errors import DTypeError
from prim.layout import astype, full, reshaped
from prim.shapes import element_count
from prim.value import Value


def as_index_array(what: str, data: TensorLike) -> Value:
    """Convert integers to a value. `what` names them in errors."""
    # A long list of plain numbers is not searched for tensors.
    is_plain = isinstance(data, list | tuple | range) and _starts_with_number(data)
    value = constant(to_array(data)) if is_plain else as_value(data)
    if value.dtype.kind in "iu":
        return value
    if 0 in value.shape:
        return astype(value, int64)
    raise DTypeError(f"{what} must be integers, not {value.dtype}")


def _starts_with_number(data: Any) -> bool:
    while isinstance(data, list | tuple | range) and len(data):
        data = data[0]
    return isinstance(data, int | np.integer)


def known_elements(value: Value) -> np.ndarray | None:
    """Return the elements, or None if they may differ between runs or a vmap's examples."""
    if type(value) is Symbol:
        return value.node.attrs["value"] if value.node.op is prim.constant else None
    return None if isinstance(value, Wrapper) else on_host(concrete(value))


def in_range(what: str, index: Value, size: Size) -> Value:
    """Return `index` as int64, after checking that each element is from 0 to `size` - 1."""
    elements = known_elements(index)
    index = astype(index, int64)
    if elements is None or not isinstance(size, int):
        # The look-up raises. It would count a negative index from the end, so that is moved away.
        moved_away = prim.select(index < 0, index - prim.size_value(size=size, dtype=int64), index)
        return prim.gather(prim.iota(size=size, dtype=int64), moved_away)
    if elements.size and not 0 <= elements.min() <= elements.max() < size:
        culprit = elements.min() if elements.min() < 0 else elements.max()
        raise IndexError(f"{what} holds {culprit}, which is out of range for size {size}")
    return index


def size_from(count: Value) -> Size:
    """Convert one integer to a size, which in a Program is symbolic."""
    elements = known_elements(count)
    if elements is not None:
        return int(elements.item())
    size: Size = prim.dynamic_iota(reshaped(count, ())).shape[0]
    return size


def size_to_hold(index: Value) -> Size:
    """Return the smallest size for which no element of `index` is too large."""
    elements = known_elements(index)
    if elements is not None:
        return int(elements.max(initial=-1)) + 1
    flat = reshaped(astype(index, int64), [element_count(index.shape)])
    return size_from(prim.reduce_max(prim.concat(flat + 1, full((1,), 0, int64), axis=0), 0))
