"""What the compiler may ask of an op that runs graphs, such as a loop or a branch."""

from collections.abc import Sequence
from typing import NamedTuple

from framework.core.graph import Graph
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import Type, type_of


class Body(NamedTuple):
    """A graph that an op runs, the attribute that holds it, and the types that it runs on."""

    name: str
    graph: Graph
    types: Sequence[Type]


class OpWithBodies(Op):
    """An op whose kernel runs graphs that are among its attributes."""

    # Whether its results are simply those of its one body, applied to its operands.
    is_call = False

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        """List the graphs that the kernel may run when the operands have these types."""
        raise NotImplementedError


class BranchOp(OpWithBodies):
    """Applies its first body or its second to the other operands, as the first, a bool, says."""


class LoopOp(OpWithBodies):
    """Applies its `body` again and again.

    It takes the `carried` values first, and the body gives their next values first. Any `stacked`
    operands come next, and the body sees one slice of each, last to first if `reverse`. The
    remaining operands never change. The body's further results are stacked. The loop takes `length`
    steps, or at most `limit` unless that is None.
    """

    def tests_first(self, attrs: Attrs) -> bool:
        """Say whether the loop ends as soon as its first carried value, a bool, is false."""
        raise NotImplementedError

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        results = list(map(type_of, attrs["body"].outputs))
        carried = attrs["carried"]
        stacks = [Type((attrs["length"], *y.shape), y.dtype) for y in results[carried:]]
        return (*results[:carried], *stacks)

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        sliced = step_types(types, attrs["carried"], attrs.get("stacked", 0))
        return [Body("body", attrs["body"], sliced)]


def step_types(types: Sequence[Type], carried: int, stacked: int) -> list[Type]:
    """List what a loop's body takes, given the types of the loop's operands."""
    stacks = range(carried, carried + stacked)
    return [Type(x.shape[1:], x.dtype) if k in stacks else x for k, x in enumerate(types)]
