"""Orders a region's steps, and fuses the elementwise ones of each layer into one loop."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from framework.compiler.cpu.tiles.linking import LinkedStep
from framework.compiler.llvm.lowering import LOWERINGS
from framework.compiler.tiles.region import StepKind

_FUSED = (StepKind.MAP, StepKind.TOTAL)
# In instructions. LLVM's time grows faster than a function's length, so a longer loop is cut up.
_LONGEST_LOOP = 1280
_LONGEST_PIECE = 384
# A piece also ends after so many costly functions. They hide the traffic between pieces, and the
# processor overlaps the iterations of a short loop, which it cannot do along one long chain.
_FUNCTIONS_IN_PIECE = 6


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
    tasks = [piece for task in tasks for piece in _pieces(task)]
    pieces = [task for task in tasks if isinstance(task, FeatureLoop)]
    home = {step: loop for loop in pieces for step in loop.steps}
    for step in steps:
        for operand in step.operands:
            if operand not in home or home[operand] is home.get(step):
                continue
            # On one level, they are in two pieces of a loop.
            if _gap(operand, step) or level[operand] == level[step]:
                home[operand].stored.add(operand)
    for loop in pieces:
        _store_or_recompute(loop, home)
    for loop in pieces:
        _order_body(loop)
    return tasks


def code_size(task: TileTask) -> int:
    """Estimate how many instructions a task adds to a kernel."""
    if isinstance(task, FeatureLoop):
        return sum(map(code_size, task.steps))
    if task.kind is StepKind.MAP and task.op is not None:
        return LOWERINGS[task.op.name].size
    return len(task.operands)


def _pieces(task: TileTask) -> Iterator[TileTask]:
    """Yield the task or, if it is a long loop, consecutive parts of it."""
    if not isinstance(task, FeatureLoop) or code_size(task) <= _LONGEST_LOOP:
        yield task
        return
    own = set(task.steps)
    used = {x for step in task.steps for x in step.operands}
    ordered = _depth_first([step for step in task.steps if step not in used], own)
    piece = FeatureLoop(task.width)
    size = 0
    functions = 0
    for steps in _sharing_terms([step for step in ordered if step in own]):
        if size >= _LONGEST_PIECE or functions == _FUNCTIONS_IN_PIECE:
            yield piece
            piece = FeatureLoop(task.width)
            size = 0
            functions = 0
        piece.steps += steps
        size += sum(map(code_size, steps))
        functions += _is_function(steps[0])
    yield piece


def _sharing_terms(steps: list[LinkedStep]) -> list[list[LinkedStep]]:
    """Group the costly functions of one operand, such as sin and cos, which share most work."""
    groups: dict[tuple[LinkedStep, bool], list[LinkedStep]] = defaultdict(list)
    for step in steps:
        shares = _is_function(step)
        groups[step.operands[0] if shares else step, shares].append(step)
    return list(groups.values())


def _is_function(step: LinkedStep) -> bool:
    return len(step.operands) == 1 and code_size(step) > 1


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
    # Beside tanh, its slope costs a few instructions. In the backward pass it would start again.
    for group in _sharing_terms([step for step in steps if step.kind is StepKind.MAP]):
        latest.update(dict.fromkeys(group, min(map(latest.__getitem__, group))))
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
    computed = {*loop.steps, *loop.recomputed}
    results = [x for x in loop.steps if x in loop.stored or x.kind is StepKind.TOTAL]
    loop.body = _depth_first(results, computed)
    loop.reads = set(loop.body) - computed


def _depth_first(results: list[LinkedStep], computed: set[LinkedStep]) -> list[LinkedStep]:
    """List the steps behind each result in turn, so that each is read or computed when needed."""
    done: dict[LinkedStep, None] = {}
    stack = results[::-1]
    while stack:
        step = stack[-1]
        missing = [x for x in step.operands if x not in done] if step in computed else []
        if missing:
            stack.extend(reversed(missing))
        else:
            done[stack.pop()] = None
    return list(done)
