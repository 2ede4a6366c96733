"""Orders a region's steps, and fuses the elementwise ones of each layer into one loop."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeAlias

from framework.compiler.cpu.llvm.lowering import LOWERINGS
from framework.compiler.cpu.tiles.linking import LinkedStep
from framework.compiler.tiles.region import StepKind

_FUSED = (StepKind.MAP, StepKind.TOTAL)


@dataclass(eq=False)
class FeatureLoop:
    """One pass over `width` features of a tile.

    Attributes:
        steps: Those that belong to the loop.
        recomputed: Steps of earlier loops that it computes again.
        stored: Those of its steps that are kept in memory for later tasks.
        body: Each step that it computes or reads, in order.
        reads: The steps in `body` that it loads.
    """

    width: int
    steps: list[LinkedStep] = field(default_factory=list)
    recomputed: set[LinkedStep] = field(default_factory=set)
    stored: set[LinkedStep] = field(default_factory=set)
    body: list[LinkedStep] = field(default_factory=list)
    reads: set[LinkedStep] = field(default_factory=set)


TileTask: TypeAlias = LinkedStep | FeatureLoop


def order_tasks(steps: list[LinkedStep]) -> list[TileTask]:
    """Return the loops and the remaining steps, in the order in which they run."""
    steps = [step for step in steps if step.kind is not StepKind.UNIFORM]
    level = _levels(steps)
    loops: dict[tuple[int, int], FeatureLoop] = {}
    tasks: list[TileTask] = []
    for step in sorted(steps, key=lambda step: (level[step], step.kind is not StepKind.CONTRACT)):
        if step.kind not in _FUSED:
            tasks.append(step)
            continue
        key = (level[step], step.width)
        if key not in loops:
            loops[key] = FeatureLoop(step.width)
            tasks.append(loops[key])
        loops[key].steps.append(step)
    home = {step: loop for loop in loops.values() for step in loop.steps}
    for step in steps:
        for operand in step.operands:
            if operand in home and _gap(operand, step):
                home[operand].stored.add(operand)
    for loop in loops.values():
        _store_or_recompute(loop, home)
    for loop in loops.values():
        _order_body(loop)
    return tasks


def _gap(operand: LinkedStep, user: LinkedStep) -> int:
    """Return how many levels must part two steps: 0 if they can be in one loop, or else 1."""
    fuses = operand.kind is StepKind.MAP and user.kind in _FUSED and operand.width == user.width
    return 0 if fuses else 1


def _levels(steps: list[LinkedStep]) -> dict[LinkedStep, int]:
    """Put results as early as they can be and all else as late, so a layer's streams align."""
    earliest: dict[LinkedStep, int] = {}
    users = defaultdict(list)
    for step in steps:
        operands = [x for x in step.operands if x.kind is not StepKind.UNIFORM]
        earliest[step] = max((earliest[x] + _gap(x, step) for x in operands), default=0)
        for operand in operands:
            users[operand].append(step)
    latest: dict[LinkedStep, int] = {}
    for step in reversed(steps):
        limits = (latest[user] - _gap(step, user) for user in users[step])
        latest[step] = min(limits, default=earliest[step])
    return latest


def _store_or_recompute(loop: FeatureLoop, home: dict[LinkedStep, FeatureLoop]) -> None:
    """Have a loop read or recompute the values of earlier ones, whichever keeps fewer in memory.

    Typically it is a layer's backward loop, and they come from that layer's forward loop.
    """
    operands = dict.fromkeys(x for step in loop.steps for x in step.operands)
    by_home = defaultdict(list)
    for x in operands:
        if x in home and home[x] is not loop and x not in home[x].stored:
            by_home[home[x]].append(x)
    for earlier, values in by_home.items():
        cheap, leaves = _cheap_ancestors(values, earlier)
        in_memory = {x for x in leaves if x.kind is StepKind.UNIFORM or x in earlier.stored}
        read_anyway = {x for x in leaves if x in operands and home.get(x) is not earlier}
        recomputes = len(leaves - in_memory - read_anyway) < len(values)
        if recomputes:
            loop.recomputed |= cheap
        for x in leaves if recomputes else values:
            if x in home:
                home[x].stored.add(x)


def _cheap_ancestors(
    values: list[LinkedStep], loop: FeatureLoop
) -> tuple[set[LinkedStep], set[LinkedStep]]:
    """Find the cheap steps of `loop` that lead to `values`, and the steps that those start from."""
    own = set(loop.steps)
    cheap = set()
    leaves = set()
    stack = list(values)
    while stack:
        step = stack.pop()
        if step not in own or step in loop.stored or not _is_cheap(step):
            leaves.add(step)
        elif step not in cheap:
            cheap.add(step)
            stack.extend(step.operands)
    return cheap, leaves


def _is_cheap(step: LinkedStep) -> bool:
    return step.op is not None and LOWERINGS[step.op.name].is_cheap


def _order_body(loop: FeatureLoop) -> None:
    """Go depth first from each result, so that a value is read or computed only when needed."""
    computed = {*loop.steps, *loop.recomputed}
    done = set()
    stack = [x for x in reversed(loop.steps) if x in loop.stored or x.kind is StepKind.TOTAL]
    while stack:
        step = stack[-1]
        missing = [x for x in step.operands if x not in done] if step in computed else []
        if missing:
            stack.extend(reversed(missing))
        elif stack.pop() not in done:
            done.add(step)
            loop.body.append(step)
    loop.reads = done - computed
