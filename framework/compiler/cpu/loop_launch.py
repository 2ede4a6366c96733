"""Runs the launches of a loop's body again and again, without returning to Python.

Kernels find their arrays in a list. The loop makes one of its own for the body, and moves the
entries for the stacks along by one slice at each step. So only the carried values are copied.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from framework.compiler.cpu.calling_convention import (
    ARRAY_DATA_OFFSET,
    LaunchArguments,
    RecordReader,
    format_label,
    locate,
)
from framework.compiler.cpu.code_cache import WORTH_OPTIMISING
from framework.compiler.cpu.driver import LaunchTable, emit_launches
from framework.compiler.cpu.scratch import whole_lines
from framework.compiler.fusion.fuser import Fuser, Located
from framework.compiler.fusion.views import SCRATCH_SLOT, Buffer, View
from framework.compiler.llvm.builder import POINTER, Builder, Module, Register
from framework.compiler.llvm.jit import register_symbols
from framework.compiler.resizing import computed
from framework.core.symbol import GraphNode
from prim.dtypes import bool_, int32, int64

# Instructions between two looks for a signal such as Ctrl-C: some hundredths of a second.
_WORK_PER_POLL = 50_000_000
# What a step costs at least, and how many steps to expect of a loop that may end early.
_STEP_WORK = 200
_LIKELY_STEPS = 1000
_PYTHON_API = ("PyGILState_Ensure", "PyGILState_Release", "PyErr_CheckSignals", "PyErr_Occurred")


class CompiledBody(NamedTuple):
    """A body as one table of launches. Its slots are the scratch, the arguments, and `later`.

    Each of the `later` slots has a constant, or None if it is among the `output_slots`.
    """

    table: LaunchTable
    later: Sequence[np.ndarray | None]
    output_slots: Sequence[int]
    scratch_bytes: int
    work: int


class _Moving(NamedTuple):
    """An array of the body: where it is at the first step, and by how many bytes it moves on."""

    view: View
    step_bytes: int = 0


def lower_loop(
    fuser: Fuser, node: GraphNode, operands: Sequence[Located], body: CompiledBody
) -> list[View]:
    """Emit the launch of a `loop` node, and return its results."""
    carried = node.attrs["carried"]
    fixed = carried + node.attrs["stacked"]
    given = list(map(fuser.contiguous, operands))
    results = [Buffer(out.shape, out.dtype).view() for out in node.outputs]  # type: ignore[arg-type]
    following = [Buffer(x.shape, x.dtype).view() for x in results[:carried]]

    def by_slices(stack: View) -> _Moving:
        size = stack.size // stack.shape[0] * stack.dtype.itemsize
        if not node.attrs["reverse"]:
            return _Moving(stack, size)
        return _Moving(stack.window(0, stack.shape[0] - 1, 1, 1), -size)

    arrays = [*map(_Moving, results[:carried]), *map(by_slices, given[carried:fixed])]
    arrays += map(_Moving, given[fixed:])
    outputs = [*map(_Moving, following), *map(by_slices, results[carried:])]
    by_slot = dict(zip(body.output_slots, outputs, strict=True))
    for slot, constant in enumerate(body.later, 1 + len(arrays)):
        arrays.append(by_slot[slot] if constant is None else _Moving(fuser.constant(constant)))
    entries = fuser.constant(body.table.entries)
    launch = _LoopLaunch(node, body, entries, arrays, given[:carried], results[:carried], following)
    fuser.emit(launch)
    return results


@dataclass(frozen=True)
class _LoopKernel:
    """It serves every loop."""

    def emit(self, module: Module, name: str) -> None:
        register_symbols(ctypes.pythonapi, _PYTHON_API)
        record = RecordReader(module, name)
        b = record.builder
        length, tests_first, poll_period, launches, slots = record.integers(5)
        table = record.pointer()
        items = record.pointer()
        data = b.offset(items, slots, POINTER)
        step_bytes = b.offset(data, slots, POINTER)
        # An item points to an array object, of which kernels read only the address of the data.
        with record.items() as slot:
            entry = b.offset(data, slot, POINTER)
            b.store(record.pointer(), entry)
            b.store(record.integer(), b.offset(step_bytes, slot, int64))
            b.store(b.offset(entry, -ARRAY_DATA_OFFSET), b.offset(items, slot, POINTER))
        _copy_each(record)
        predicate = b.field(data, 1)

        def goes_on(steps: Register) -> Register:
            verdict = [steps < length]
            with b.when(tests_first > 0, verdict):
                verdict[0] &= b.load(predicate, bool_)
            return verdict[0]

        def take_step(steps: Register) -> Register:
            emit_launches(b, table, launches, items)
            _copy_each(record)
            with b.loop(0, slots) as moved:
                entry = b.offset(data, moved.index, POINTER)
                distance = b.load(b.offset(step_bytes, moved.index, int64), int64)
                b.store(b.offset(b.load(entry, POINTER), distance), entry)
            taken = [steps + 1]
            with b.when(b.compare("==", taken[0] % poll_period, 0), taken, rare=True):
                taken[0] = b.select(_is_interrupted(b), length, taken[0])
            return taken[0]

        with b.when(goes_on(b.index(0))), b.repeat(b.index(0)) as loop:
            taken = take_step(loop.index)
            loop.next = [taken, goes_on(taken)]


def _copy_each(record: RecordReader) -> None:
    b = record.builder
    with record.items():
        source = record.pointer()
        destination = record.pointer()
        b.copy(source, destination, record.integer())


def _is_interrupted(b: Builder) -> Register:
    """Run Python's signal handlers. What one raises stays set, and ends every enclosing loop."""
    state = b.effectful_call("PyGILState_Ensure", [], int32)
    raised = [b.compare("!=", b.effectful_call("PyErr_Occurred", [], int64), 0)]
    with b.when(~raised[0], raised):
        raised[0] = b.effectful_call("PyErr_CheckSignals", [], int32) < 0
    b.call("PyGILState_Release", state)
    return raised[0]


class _LoopLaunch:
    kernel = _LoopKernel()

    def __init__(
        self,
        node: GraphNode,
        body: CompiledBody,
        entries: View,
        arrays: Sequence[_Moving],
        *carry: Sequence[View],
    ) -> None:
        """`carry` is the first values of the carried ones, the current ones and the next ones."""
        self._attrs = node.attrs
        self._body = body
        self._entries = entries
        self._arrays = arrays
        self._carry = carry
        self._step_work = body.work + _STEP_WORK
        length = node.attrs["length"]
        steps = computed(min, length, _LIKELY_STEPS) if node.attrs["tests_first"] else length
        self.work = WORTH_OPTIMISING + steps * self._step_work
        count = "" if node.attrs["tests_first"] else format_label(": {} steps", length)
        self.label = format_label("{}{}", node.attrs["name"], count)
        self.views = [entries, *(x.view for x in arrays), *(x for own in carry for x in own)]

    def arguments(self, threads: int, workspace: int) -> LaunchArguments:
        slots = 1 + len(self._arrays)
        lists = whole_lines(3 * slots * POINTER.itemsize)
        poll_period = 1 + _WORK_PER_POLL // self._step_work
        launches = len(self._body.table.addresses)
        record = [self._attrs["length"], self._attrs["tests_first"], poll_period, launches, slots]
        record += [*locate(self._entries), SCRATCH_SLOT, workspace]
        record += [slots, SCRATCH_SLOT, workspace + lists, 0]
        for view, step_bytes in self._arrays:
            record += [*locate(view), step_bytes]
        first, current, following = self._carry
        for sources in (first, following):
            record.append(len(current))
            for source, destination in zip(sources, current, strict=True):
                record += [*locate(source), *locate(destination), destination.buffer.nbytes]
        return LaunchArguments(1, record, lists + self._body.scratch_bytes)
