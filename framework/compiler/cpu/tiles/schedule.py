"""Orders a region's steps, and fuses the elementwise ones of each layer into one loop."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeAlias

import prim
from framework.compiler.cpu.tiles.instructions import Instruction
from framework.compiler.tiles.region import StepKind

# Ops that are cheaper to compute again than to keep from the forward pass.
_CHEAP = {
    prim.add,
    prim.subtract,
    prim.multiply,
    prim.negative,
    prim.identity,
    prim.select,
    prim.where,
}
_FUSED = (StepKind.MAP, StepKind.TOTAL)


@dataclass(eq=False)
class Loop:
    """One pass over `width` features. `body` lists, in order, each step that it computes or reads."""

    width: int
    steps: list[Instruction] = field(default_factory=list)
    recomputed: set[Instruction] = field(default_factory=set)
    stored: set[Instruction] = field(default_factory=set)
    body: list[Instruction] = field(default_factory=list)
    reads: set[Instruction] = field(default_factory=set)


Task: TypeAlias = Instruction | Loop


def schedule(steps: list[Instruction]) -> list[Task]:
    """The loops and the remaining steps, in the order in which they run."""
    steps = [step for step in steps if step.kind is not StepKind.UNIFORM]
    level = _levels(steps)
    loops: dict[tuple[int, int], Loop] = {}
    tasks: list[Task] = []
    for step in sorted(steps, key=lambda step: (level[step], step.kind is not StepKind.CONTRACT)):
        if step.kind not in _FUSED:
            tasks.append(step)
            continue
        if (level[step], step.width) not in loops:
            tasks.append(loops.setdefault((level[step], step.width), Loop(step.width)))
        loops[level[step], step.width].steps.append(step)
    _store_or_recompute(tasks)
    for loop in loops.values():
        _write_body(loop)
    return tasks


def _gap(operand: Instruction, user: Instruction) -> int:
    """0 if the two can share a loop."""
    return int(
        not (operand.kind is StepKind.MAP and user.kind in _FUSED and operand.width == user.width)
    )


def _levels(steps: list[Instruction]) -> dict[Instruction, int]:
    """Results as early as they can be, and all else as late, which keeps a layer's streams in step."""
    early: dict[Instruction, int] = {}
    users = defaultdict(list)
    for step in steps:
        operands = [x for x in step.operands if x.kind is not StepKind.UNIFORM]
        early[step] = max((early[x] + _gap(x, step) for x in operands), default=0)
        for x in operands:
            users[x].append(step)
    late: dict[Instruction, int] = {}
    for step in reversed(steps):
        late[step] = min(
            (late[user] - _gap(step, user) for user in users[step]), default=early[step]
        )
    return late


def _store_or_recompute(tasks: list[Task]) -> None:
    """A later loop, typically a layer's backward one, reads or recomputes: whichever keeps fewer values."""
    loops = [task for task in tasks if isinstance(task, Loop)]
    home = {step: loop for loop in loops for step in loop.steps}
    for task in tasks:
        for step in task.steps if isinstance(task, Loop) else [task]:
            for x in step.operands:
                if x in home and _gap(x, step):
                    home[x].stored.add(x)
    for loop in loops:
        operands = dict.fromkeys(x for step in loop.steps for x in step.operands)
        by_home = defaultdict(list)
        for x in operands:
            if x in home and home[x] is not loop and x not in home[x].stored:
                by_home[home[x]].append(x)
        for earlier, values in by_home.items():
            again, leaves = _cheap_part(values, earlier)
            fresh = {
                x for x in leaves if x.kind is not StepKind.UNIFORM and x not in earlier.stored
            }
            fresh -= {x for x in fresh if x in operands and home.get(x) is not earlier}
            recompute = len(fresh) < len(values)
            loop.recomputed |= again if recompute else set()
            for x in leaves if recompute else values:
                if x in home:
                    home[x].stored.add(x)


def _cheap_part(values: list[Instruction], loop: Loop) -> tuple[set[Instruction], set[Instruction]]:
    """The cheap steps of `loop` behind `values`, and what those start from."""
    own, again, leaves, stack = set(loop.steps), set(), set(), list(values)
    while stack:
        step = stack.pop()
        if step not in own or step in loop.stored or step.op not in _CHEAP:
            leaves.add(step)
        elif step not in again:
            again.add(step)
            stack.extend(step.operands)
    return again, leaves


def _write_body(loop: Loop) -> None:
    """Depth first from each result, so that a value is read or computed only when it is needed."""
    computed, done = {*loop.steps, *loop.recomputed}, set()
    stack = [
        step for step in reversed(loop.steps) if step in loop.stored or step.kind is StepKind.TOTAL
    ]
    while stack:
        step = stack[-1]
        missing = [x for x in step.operands if x not in done] if step in computed else []
        if missing:
            stack.extend(reversed(missing))
        elif stack.pop() not in done:
            done.add(step)
            loop.body.append(step)
    loop.reads = done - computed
