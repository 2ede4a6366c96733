"""Reads a running frame's function, cells and value stack, which Python does not expose.

CPython keeps them in one record for each frame: the variables, and the stack right behind them.
Where they lie in it is measured on a probe. Nothing is ever written.
"""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any

from framework.jit.bytecode import Instruction

# An empty slot, such as the one that stands for `self` in the call of a plain function.
NULL: Any = object()

IS_READABLE = sys.implementation.name == "cpython" and sys.version_info < (3, 16)

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAG_BITS = 3  # From Python 3.14 on, one marks an uncounted reference, and both an integer.
_LONGEST_HEADER = 16


class FrameView:
    """The slots of a frame. Use it only inside a trace function, while that frame waits."""

    def __init__(self, frame: FrameType) -> None:
        function, variables = _layout()
        record = _record_of(frame)
        self.function: FunctionType = _object_at(record + function)
        self._variables = record + variables
        self._stack = self._variables + _WORD * _variable_count(frame.f_code)

    def variable(self, index: int) -> Any:
        """Return what a variable's slot holds: for a shared variable, that is its cell."""
        return _object_at(self._variables + _WORD * index)

    def top(self, instruction: Instruction, below: int = 0) -> Any:
        """Return a value from the stack as `instruction` finds it, counting from the top."""
        return _object_at(self._slot(instruction, below))

    def owns_variable(self, index: int) -> bool:
        """Say whether nothing but this variable refers to its value."""
        return _count_holders(self._variables + _WORD * index) == 1

    def holders_of_top(self, instruction: Instruction, below: int = 0) -> int | None:
        """Count the references to a value on the stack, or return None if that proves nothing."""
        return _count_holders(self._slot(instruction, below))

    def _slot(self, instruction: Instruction, below: int) -> int:
        assert below < instruction.depth
        return self._stack + _WORD * (instruction.depth - 1 - below)

    def operands(self, instruction: Instruction, count: int) -> list[Any]:
        """List the top `count` values, the lowest first, without the empty slots."""
        slots = [self.top(instruction, below) for below in reversed(range(count))]
        return [value for value in slots if value is not NULL]


def own_variables(code: CodeType) -> tuple[str, ...]:
    """Name the slots of the variables that each call makes anew. Those of the closure follow."""
    return tuple(dict.fromkeys(code.co_varnames + code.co_cellvars))


def _variable_count(code: CodeType) -> int:
    return len(own_variables(code)) + len(code.co_freevars)


def _record_of(frame: FrameType) -> int:
    # The pointer follows the object's header and `f_back`.
    return _word_at(id(frame) + object.__basicsize__ + _WORD)


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _object_at(address: int) -> Any:
    word = _word_at(address)
    if word <= _TAG_BITS or word & _TAG_BITS == _TAG_BITS:
        return NULL
    return ctypes.cast(word & ~_TAG_BITS, ctypes.py_object).value


def _count_holders(address: int) -> int | None:
    """Count the references to the object in a slot, unless the slot's own is not among them.

    Without the global lock, an object whose counting is deferred has a huge count, so it passes
    for shared.
    """
    word = _word_at(address)
    if not word or word & _TAG_BITS:
        return None
    return sys.getrefcount(_object_at(address)) - 1  # One is the argument.


@cache
def _layout() -> tuple[int, int]:
    """Measure where a record holds its function, and where its variables begin."""

    def probe(first: object) -> tuple[int, int]:
        record = _record_of(sys._getframe())
        offsets = {}
        for offset in range(0, _LONGEST_HEADER * _WORD, _WORD):
            offsets[_word_at(record + offset) & ~_TAG_BITS] = offset
            if id(first) in offsets:
                break
        return offsets[id(probe)], offsets[id(first)]

    return probe(object())
