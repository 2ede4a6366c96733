"""Write an in-place change of `x[key]` back to `x`, for a key of ints and slices.

There are no views. Instead the result of such indexing, a *part*, remembers its base and its key.
"""

from collections.abc import Callable
from typing import Any

from framework.core.tensor import Tensor, base_of, link_to_base, stored
from framework.ops.indexing import getitem, with_items
from prim.value import Value

__all__: list[str] = []


def refresh(x: Tensor) -> Value:
    """Bring `x` up to date with the tensors that it is a part of, and return its value."""
    for part, base, key in reversed(_links(x)):
        part.rebind(getitem(base, key).value)
        link_to_base(part, base, key, stored(base).shape)
    return x.value


def write_back(x: Tensor, new: Value, assign: Callable[[Tensor, Value], None]) -> None:
    """Give `x` a new value by calling `assign`, and update each tensor that it is a part of."""
    links = _links(x)
    writes = [(x, new)]
    for _, base, key in links:
        new = with_items(base.value, key, new)
        writes.append((base, new))
    # The outermost goes first: it may be a leaf that refuses, and then nothing has changed.
    for tensor, value in reversed(writes):
        assign(tensor, value)
    for part, base, key in links:
        link_to_base(part, base, key, stored(base).shape)


def _links(part: Tensor) -> list[tuple[Tensor, Tensor, Any]]:
    """List (part, base, key) for each indexing step that led to `part`, the latest first."""
    links = []
    while (origin := base_of(part)) is not None:
        base, key = origin
        links.append((part, base, key))
        part = base
    return links
