"""Values whose arithmetic has been put off. `framework.deferred` makes them and computes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from framework.core.places import Place
from prim.op import Op
from prim.operand import RECORDER, Attrs, Operand
from prim.registry import OPS

if TYPE_CHECKING:
    from framework.deferred.applications import Application
    from framework.deferred.deferrer import Deferrer

# Offered the ops on tensors inside `auto_compile`, while no graph is recorded.
DEFERRER: ContextVar[Deferrer | None] = ContextVar("deferrer", default=None)

# NumPy turns `array * lazy` into one of these, and each has an op of the same name.
_OPERATORS = frozenset(
    {np.add, np.subtract, np.multiply, np.divide, np.matmul, np.bitwise_and, np.bitwise_or}
)


class Lazy(Operand):
    """Result `index` of an application that may not have run yet.

    It lies beneath the tape, where an array would. Whatever treats it as an array computes it, so
    it stays valid in any thread and any mode, and for rules that are written in NumPy.
    """

    __slots__ = ("__weakref__", "application", "dtype", "index", "shape")
    level = 0
    application: Application
    index: int

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        deferrer = DEFERRER.get()
        if deferrer is not None and RECORDER.get() is None:
            result = deferrer.defer(op, operands, attrs)
            if result is not None:
                return result
        return op(*computed(operands), **attrs)

    @property
    def is_pending(self) -> bool:
        """Whether the elements are still to be computed."""
        return self.application.results[self.index] is None

    @property
    def place(self) -> Place:
        return self.application.place

    def array(self) -> Any:
        """Return the elements, computing them if need be."""
        application = self.application
        if application.plan is not None:
            application.plan.note_use(application.position, self.index)
        if application.results[self.index] is None:
            application.deferrer.compute([self])
        return application.results[self.index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc in _OPERATORS and method == "__call__" and not options:
            return OPS[ufunc.__name__](*inputs)
        return getattr(ufunc, method)(*computed(inputs), **options)

    def __getitem__(self, key: Any) -> Any:
        return self.array()[key]

    def __bool__(self) -> bool:
        return bool(self.array())


def _of_array(name: str) -> property:
    return property(lambda lazy: getattr(lazy.array(), name))


# One by one, since a `__getattr__` would slow every other attribute down.
for _name in set(dir(np.ndarray)) - set(dir(Lazy)):
    if not _name.startswith("_"):
        setattr(Lazy, _name, _of_array(_name))


def concrete(value: Any) -> Any:
    """Return the elements of a `Lazy`, and any other value as it is."""
    return value.array() if type(value) is Lazy else value


def computed(values: Iterable[Any], *, early: bool = True) -> list[Any]:
    """Apply `concrete` to several values, which then take one run between them.

    A run is `early` unless it ends a step of training.
    """
    values = list(values)
    if pending := [x for x in values if type(x) is Lazy and x.is_pending]:
        pending[-1].application.deferrer.compute(pending, early=early)
    return list(map(concrete, values))
