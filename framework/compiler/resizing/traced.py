"""Sizes that record how they are used, and the numbers and arrays that are computed from them.

None of these is a subclass of what it stands for, so no code can read one without the tape's
knowing. Only a hash goes unrecorded: two keys that differ are not compared. So a set or a dict
of sizes may merge equal work, but nothing may rely on a miss to prove that two sizes differ.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

import prim
from framework.core.fingerprint import attribute_key
from prim.dims import Size
from prim.dtypes import DType
from prim.op import Op
from prim.operand import Attrs, Dispatcher
from prim.shapes import Type, element_count, type_of
from prim.value import HasType

Result = TypeVar("Result")
# A function, and the slots of its operands.
_Call: TypeAlias = tuple[Callable[..., Any], tuple[int, ...]]


class _Step(NamedTuple):
    """A call that fills `slot`. A guard must find there what the call gave when it was recorded."""

    function: Callable[..., Any]
    operands: tuple[int, ...]
    slot: int
    is_guard: bool


class Recording(NamedTuple):
    """A finished tape. `values` has its constants and the results of its guards, by slot."""

    steps: Sequence[_Step]
    values: Sequence[Any]

    def replay(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Compute every slot from other inputs. Return None if a guard fails."""
        values = [*inputs, *self.values[len(inputs) :]]
        read = values.__getitem__
        for function, operands, slot, is_guard in self.steps:
            result = function(*map(read, operands))
            if not is_guard:
                values[slot] = result
            elif result != values[slot]:
                return None
        return values


class Tape:
    """The straight-line program that some code carried out on `inputs`, which fill the first slots.

    Once it is closed, its traced values act as the plain ones that they stood for.
    """

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.values: list[Any] = list(inputs)
        self._input_count = len(inputs)
        self.is_open = True
        self._steps: list[_Step] = []
        self._results: dict[_Call, Any] = {}
        self._integers: dict[int, int] = {}

    def traced(self, slot: int) -> Traced:
        """Make a stand-in for the value in a slot."""
        kind = TracedArray if isinstance(self.values[slot], np.ndarray) else TracedNumber
        return kind(self, slot)

    def close(self) -> Recording:
        self.is_open = False
        kept = [None] * self._input_count + self.values[self._input_count :]
        for step in self._steps:
            if not step.is_guard:
                kept[step.slot] = None
        return Recording(self._steps, kept)

    def record(self, function: Callable[..., Any], operands: Sequence[Any], is_guard: bool) -> Any:
        """Call a function. A guard gives its plain result, and any other call a traced one."""
        slots = tuple(map(self._slot_of, operands))
        result = self._results.get((function, slots))
        if result is None:
            result = function(*(self.values[slot] for slot in slots))
            slot = self._append(result)
            self._steps.append(_Step(function, slots, slot, is_guard))
            result = self._results[function, slots] = result if is_guard else self.traced(slot)
        return result

    def _slot_of(self, value: Any) -> int:
        if type(value) is int:
            if value not in self._integers:
                self._integers[value] = self._append(value)
            return self._integers[value]
        if isinstance(value, Traced):
            return value.slot if value.tape is self else self._append(value.pinned())
        return self._append(value)

    def _append(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1


def computed(function: Callable[..., Result], *operands: Any) -> Result:
    """Call a pure function. If an operand, or an item of a tuple, is traced, so is the result."""
    return cast(Result, _apply(function, list(map(_packed, operands)), is_guard=False))


def computed_items(function: Callable[..., Sequence[Result]], *operands: Any) -> list[Result]:
    """Do as `computed` for a function that returns a sequence. Its length is guarded."""
    items = computed(function, *operands)
    count = _apply(len, [items], is_guard=True)
    return [_apply(operator.getitem, [items, k], is_guard=False) for k in range(count)]


def as_count(size: Size) -> int:
    """Tell the type checker that a size is no `Dim`. Unlike `int`, this leaves it traced."""
    return cast(int, size)


def _packed(value: Any) -> Any:
    return computed(_pack, *value) if type(value) is tuple else value


def _pack(*items: Any) -> tuple[Any, ...]:
    return items


def _apply(function: Callable[..., Any], operands: Sequence[Any], is_guard: bool) -> Any:
    for x in operands:
        if isinstance(x, Traced) and x.tape.is_open:
            return x.tape.record(function, operands, is_guard)
    return function(*[x.value if isinstance(x, Traced) else x for x in operands])


class Traced:
    """The value in one slot of a tape."""

    __slots__ = ("slot", "tape", "value")

    def __init__(self, tape: Tape, slot: int) -> None:
        self.tape = tape
        self.slot = slot
        self.value = tape.values[slot]

    def pinned(self) -> Any:
        """Return the plain value. The tape then serves only sizes that give the same one."""
        _apply(attribute_key, [self], is_guard=True)
        return self.value

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.value, name)
        self.pinned()
        return found

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pinned(), dtype, copy=copy or None)


def _binary(function: Callable[[Any, Any], Any], is_guard: bool, reflected: bool = False) -> Any:
    def method(self: TracedNumber, other: Any) -> Any:
        if not isinstance(other, int | float | bytes | np.number):
            return NotImplemented
        return _apply(function, (other, self) if reflected else (self, other), is_guard)

    return method


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _binary(function, is_guard=False), _binary(function, is_guard=False, reflected=True)


class TracedNumber(Traced, Dispatcher):
    """Arithmetic on it is traced, a comparison is guarded, and a conversion pins it."""

    __slots__ = ()
    level = math.inf

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        """As an operand, become a constant of the dtype that the plain number would take."""
        typed = op.typed([x.value if isinstance(x, Traced) else x for x in operands])
        for k, x in enumerate(operands):
            if isinstance(x, Traced):
                typed[k] = prim.constant(value=computed(_as_operand, op, x, type_of(typed[k])))
        return op(*typed, **attrs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        plain = [x.pinned() if isinstance(x, Traced) else x for x in operands]
        return getattr(ufunc, method)(*plain, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Rules tell a known size from a `Dim` by `isinstance(size, int)`, which consults this.
        return type(self.value)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __eq__ = _binary(operator.eq, is_guard=True)
    __lt__ = _binary(operator.lt, is_guard=True)
    __le__ = _binary(operator.le, is_guard=True)
    __gt__ = _binary(operator.gt, is_guard=True)
    __ge__ = _binary(operator.ge, is_guard=True)

    def __neg__(self) -> Any:
        return computed(operator.neg, self)

    def __abs__(self) -> Any:
        return computed(abs, self)

    def __bool__(self) -> bool:
        return cast(bool, _apply(bool, [self], is_guard=True))

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.pinned())


def _as_operand(op: Op, number: float, like: Type) -> np.ndarray:
    return np.asarray(op.typed([number, like])[0])


class TracedArray(Traced):
    """The value of a constant node, with what the compiler commonly asks of an array."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return cast(DType, _apply(_dtype, [self], is_guard=True))

    @property
    def shape(self) -> tuple[int, ...]:
        axes = range(_apply(np.ndim, [self], is_guard=True))
        return tuple(computed(np.size, self, axis) for axis in axes)

    @property
    def size(self) -> int:
        return computed(np.size, self)

    def item(self) -> Any:
        return computed(np.ndarray.item, self)

    def tobytes(self) -> bytes:
        return computed(np.ndarray.tobytes, self)


_dtype = operator.attrgetter("dtype")


def byte_count(x: HasType) -> int:
    """Count the bytes of a value whose sizes are known, traced or not."""
    return as_count(element_count(x.shape)) * x.dtype.itemsize
