"""Runs the tasks of a long region from a table, with one function for all that are alike.

Long regions repeat themselves, as layers, time steps or the links of a chain do. So their code
stops growing with their length, and stays in the instruction cache.
"""

from collections.abc import Hashable, Mapping

from framework.compiler.cpu.calling_convention import pointer_at
from framework.compiler.cpu.tiles.addressing import LoadedOffsets
from framework.compiler.cpu.tiles.clocks import kind_of, tick
from framework.compiler.cpu.tiles.linking import LinkedStep
from framework.compiler.cpu.tiles.ordering import FeatureLoop, TileTask
from framework.compiler.cpu.tiles.step_emitter import StepEmitter
from framework.compiler.cpu.tiles.tile_layout import TileLayout
from framework.compiler.llvm.builder import POINTER, Builder, Module, Register
from framework.compiler.tiles.region import StepKind
from framework.core.fingerprint import attribute_key
from prim.dtypes import int64

# The fields of an entry. The starts of the task's values fill the rest of it.
_FUNCTION, _LENGTH, _ARRAY, _STARTS = range(4)


def emit_task_table(
    b: Builder, layout: TileLayout, arrays: Mapping[LinkedStep, int], *context: Register
) -> None:
    """Emit a loop that takes one tile through all the tasks.

    `arrays` says where in the kernel's record each array with rows is. The `context` is the
    kernel's frame, the workspace, the uniforms, the tile's first row and its count of real rows.
    """
    functions: dict[Hashable, str] = {}
    tasks = [x for x in layout.tasks if isinstance(x, FeatureLoop) or x.kind is not StepKind.SLICE]
    entries: list[int | str] = []
    for task in tasks:
        key = _structure(task, layout)
        if key not in functions:
            functions[key] = _task_function(b.module, layout, task)
        starts = [layout.start(value) for value in _values_in_memory(task)]
        array = 0 if isinstance(task, FeatureLoop) else arrays.get(task, 0)
        entries += [functions[key], _STARTS + len(starts), array, *starts]
    with b.loop(0, len(tasks), carried=[b.table(entries)]) as loop:
        (entry,) = loop.values
        b.call(b.field(entry, _FUNCTION), entry, *context)
        loop.next = [b.offset(entry, b.field(entry, _LENGTH, int64), int64)]


def _task_function(module: Module, layout: TileLayout, task: TileTask) -> str:
    b = module.function(f"task.{len(module.functions)}", [POINTER] * 4 + [int64] * 2)
    entry, frame, workspace, uniforms, first_row, valid_rows = b.arguments
    offsets = LoadedOffsets(b.offset(entry, _STARTS, int64), _values_in_memory(task))
    steps = StepEmitter(layout, offsets, workspace, uniforms, valid_rows)
    if isinstance(task, FeatureLoop):
        steps.loop(task)
    elif task.kind in (StepKind.LOAD, StepKind.STORE):
        steps.transfer(task, pointer_at(frame, b.field(entry, _ARRAY, int64)), first_row)
    else:
        steps.emit(task)
    tick(b.offset(workspace, layout.clock), kind_of(task))
    return b.name


def _values_in_memory(task: TileTask) -> list[LinkedStep]:
    """List what a task reads or writes. Those of a single step start with its operands."""
    if not isinstance(task, FeatureLoop):
        return task.operands if task.kind is StepKind.STORE else [*task.operands, task]
    touched = task.reads | task.stored
    return [step for step in task.body if step in touched or step.kind is StepKind.TOTAL]


def _structure(task: TileTask, layout: TileLayout) -> Hashable:
    """Return a key that is equal for tasks whose code differs only in where their values start."""
    if isinstance(task, FeatureLoop):
        numbers = {step: k for k, step in enumerate(task.body)}
        body = [
            (step.kind is StepKind.UNIFORM, step.width, step.dtype)
            if step in task.reads
            else (_describe(step, numbers), step in task.stored)
            for step in task.body
        ]
        return task.width, *body
    if task.kind is StepKind.PICK:
        # Its code holds a table of its own, with the address of every feature.
        numbers = {value: layout.start(value) for value in _values_in_memory(task)}
        return _describe(task, numbers), numbers[task]
    return _describe(task, {x: k for k, x in enumerate(task.operands)})


def _describe(step: LinkedStep, numbers: Mapping[LinkedStep, int]) -> Hashable:
    operands = [(numbers[x], x.width, x.dtype) for x in step.operands]
    attrs = attribute_key(tuple(step.attrs.items())) if step.attrs else None
    return step.kind, step.width, step.dtype, step.op, attrs, *operands
