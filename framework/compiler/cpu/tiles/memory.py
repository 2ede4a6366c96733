"""Lays a tile's values out in one scratch block, reusing space as soon as a value is dead."""

from collections import defaultdict

from framework.compiler.cpu.tiles.instructions import Instruction
from framework.compiler.cpu.tiles.schedule import Loop, Task
from framework.compiler.tiles.region import StepKind

CACHE_LINE = 64


def aligned(size: int) -> int:
    """`size` rounded up to whole cache lines."""
    return -(-size // CACHE_LINE) * CACHE_LINE


class Scratch:
    """`offset[step]` is where the step's `width` runs of `rows` elements begin."""

    def __init__(self, tasks: list[Task], rows: int) -> None:
        self.rows, self.size = rows, 0
        self.offset: dict[Instruction, int] = {}
        self._free: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._last_use = {_owner(x): task for task in tasks for x in _reads(task)}
        for task in tasks:
            dying = dict.fromkeys(
                owner for x in _reads(task) if self._last_use[owner := _owner(x)] is task
            )
            if isinstance(task, Loop):
                self._place_loop(task, dying)
            elif task.kind is StepKind.SLICE:
                self.offset[task] = (
                    self.offset[task.operands[0]] + task.attrs["start"] * rows * task.dtype.itemsize
                )
            elif task.kind not in (StepKind.STORE, StepKind.CONTRACT):
                self._take(task)
            for step in dying:
                self._release(step)

    def _place_loop(self, loop: Loop, dying: dict[Instruction, None]) -> None:
        # A loop reads each element once, so a result may overwrite an operand that it has already read.
        sliced = {_owner(x) for x in loop.reads if x.kind is StepKind.SLICE}
        for step in loop.body:
            if step in dying and step not in sliced:
                del dying[step]
                self._release(step)
            elif step in loop.stored:
                self._take(step)

    def _take(self, step: Instruction) -> None:
        if free := self._free[step.width, step.dtype.itemsize]:
            self.offset[step] = free.pop()
            return
        self.offset[step] = self.size
        # An odd number of lines, so that the values of one loop do not fall into the same cache sets.
        self.size += aligned(step.width * self.rows * step.dtype.itemsize) | CACHE_LINE

    def _release(self, step: Instruction) -> None:
        self._free[step.width, step.dtype.itemsize].append(self.offset[step])


def _reads(task: Task) -> list[Instruction]:
    read = (
        [step for step in task.body if step in task.reads]
        if isinstance(task, Loop)
        else task.operands
    )
    return [step for step in read if step.kind is not StepKind.UNIFORM]


def _owner(step: Instruction) -> Instruction:
    while step.kind is StepKind.SLICE:
        step = step.operands[0]
    return step
