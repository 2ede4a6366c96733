"""Lets observers see the arithmetic of rules, which on plain arrays is NumPy's own.

While a thread is observed, rules get an `ObservedArray` in place of each floating array. It runs
the very same NumPy loops, so the results keep their bits, and a rule written in NumPy still works.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from prim.dtypes import is_inexact
from prim.observers import OBSERVERS, Activity, current_observers, observe
from prim.op import Op
from prim.operand import RECORDER, Attrs, Dispatcher

T = TypeVar("T")


class ObservedArray(np.ndarray, Dispatcher):
    """A view of `inner` that reports each ufunc applied to it."""

    # Above every engine, so that it is taken off before any of them can keep it.
    level = sys.float_info.max
    # None for a view that NumPy made, such as a slice.
    inner: np.ndarray | np.generic | None = None

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        return _map_leaves(_observed, op(*map(plain, operands), **attrs))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = _map_leaves(plain, inputs)
        options = {name: _map_leaves(plain, value) for name, value in options.items()}
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        activity = Activity("kernel", name, operands)
        result = observe(activity, getattr(ufunc, method), *operands, **options)
        return _map_leaves(_observed, result)


# The types whose operators are NumPy's own.
NUMPY_ARRAYS = frozenset({np.ndarray, ObservedArray})


def with_observed_arrays(function: Callable[..., T], *values: Any) -> T:
    """Call `function(*values)` so that any observers see its arithmetic.

    The values and the result may be nested in lists and tuples.
    """
    if not (OBSERVERS and current_observers()) or RECORDER.get() is not None:
        return function(*values)
    return _map_leaves(plain, function(*_map_leaves(_observed, values)))


def apply_rule(
    kind: Literal["composite", "vjp", "jvp"],
    op: Op,
    rule: Callable[..., T],
    *values: Any,
    node: Any = None,
) -> T:
    """Call `rule(*values)`, one of the rules of `op`, as an `Activity` of that kind."""
    if not OBSERVERS:
        return rule(*values)
    activity = Activity(kind, op.name, values, node)
    if op.reentrant:  # Its rules hand values on to other engines, which must get plain ones.
        return observe(activity, rule, *values)
    return observe(activity, with_observed_arrays, rule, *values)


def _observed(value: Any) -> Any:
    is_plain = type(value) is np.ndarray or isinstance(value, np.generic)
    # Conditions stay as they are, since masks compare them by identity.
    if not is_plain or not is_inexact(value.dtype):
        return value
    observed = np.asarray(value).view(ObservedArray)
    observed.inner = value
    return observed


def plain(value: Any) -> Any:
    """Return the array behind an `ObservedArray`, and any other value as it is."""
    if type(value) is not ObservedArray:
        return value
    return np.asarray(value) if value.inner is None else value.inner


def _map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if not isinstance(nest, list | tuple):
        return function(nest)
    items = [_map_leaves(function, item) for item in nest]
    if all(new is old for new, old in zip(items, nest, strict=True)):
        return nest
    return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
