"""Carries an in-place change of `x[key]` back to `x`, for a key of ints and slices."""

from collections.abc import Callable
from typing import Any

from framework.core.tensor import Tensor
from framework.ops.indexing import getitem, with_items
from prim.value import Value

__all__: list[str] = []


def refreshed(x: Tensor) -> Value:
    """The value of `x`, which first takes any change made to the tensor that it is a part of."""
    for part, whole, key in reversed(_lineage(x)):
        part.rebind(getitem(whole, key).value)
        _link(part, whole, key)
    return x.value


def store(x: Tensor, new: Value, put: Callable[[Tensor, Value], None]) -> None:
    """`put` a value in `x`, and in each tensor that it is a part of."""
    lineage, changes = _lineage(x), [(x, new)]
    for _, whole, key in lineage:
        changes.append((whole, with_items(whole.value, key, changes[-1][1])))
    # The outermost goes first: it may be a leaf that refuses, and then nothing has changed.
    for tensor, value in reversed(changes):
        put(tensor, value)
    for link in lineage:
        _link(*link)


def _lineage(part: Tensor) -> list[tuple[Tensor, Tensor, Any]]:
    """(part, whole, key), from `part` outwards."""
    links = []
    while origin := getattr(part, "_origin", None):
        whole, key, whole_shape, held = origin
        # A part that an optimizer or `stop_gradient` gave a value of its own stands alone.
        if held is not part._held or whole_shape != whole._held.shape:
            break
        links.append((part, whole, key))
        part = whole
    return links


def _link(part: Tensor, whole: Tensor, key: Any) -> None:
    part._origin = whole, key, whole._held.shape, part._held
