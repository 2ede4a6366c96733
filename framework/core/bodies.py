"""What the compiler may ask of an op that runs graphs, such as a loop or a branch."""

from collections.abc import Sequence
from typing import NamedTuple

from framework.core.graph import Graph
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import Type


class Body(NamedTuple):
    """A graph that an op runs, the attribute that holds it, and the types that it runs on."""

    name: str
    graph: Graph
    types: Sequence[Type]


class OpWithBodies(Op):
    """An op whose kernel runs graphs that are among its attributes."""

    def bodies(self, types: Sequence[Type], attrs: Attrs) -> list[Body]:
        """List the graphs that the kernel may run when the operands have these types."""
        raise NotImplementedError
