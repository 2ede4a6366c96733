"""The values and the nodes of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from framework.core.node import Node, Source
from prim.errors import NotConcreteError, user_line
from prim.op import Op
from prim.operand import RECORDER, Attrs, Operand
from prim.shapes import Type, type_of

if TYPE_CHECKING:
    from framework.core.graph import Graph


class ForeignValueError(ValueError):
    """A symbolic value was used outside the Program or trace that made it."""


class Symbol(Operand):
    """A value in a graph: a type, and the node that computes it."""

    __slots__ = ("dtype", "graph", "node", "shape", "source")
    level = 0

    def __init__(self, type_: Type, graph: Graph, node: GraphNode, index: int) -> None:
        self.shape, self.dtype = type_
        self.graph = graph
        self.node = node
        self.source: Source = (node, index)

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        recorder = RECORDER.get()
        if recorder is None:
            raise self.foreign()
        return recorder.record(op, operands, attrs)

    def foreign(self) -> ForeignValueError:
        """Make the error for a use outside this symbol's graph."""
        made = f", made at {self.node.line}," if self.node.line else ""
        return ForeignValueError(
            f"The symbolic {type_of(self)} value{made} belongs to another Program, or to a trace "
            f"that has ended (used at {user_line()}). Fetch it or return it, and use the result."
        )

    def __bool__(self) -> bool:
        raise NotConcreteError("A symbolic value is neither true nor false until the Program runs")

    def __repr__(self) -> str:
        return f"<{self.node.type} {type_of(self)}>"


class GraphNode(Node):
    """A node whose inputs and outputs are symbols. A graph's input is a node with no op."""

    __slots__ = ("line",)
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...]
    line: str | None

    @property
    def type(self) -> str:
        """The op's name."""
        return "input" if self.op is None else self.op.name

    def __repr__(self) -> str:
        return f"<node {self.type}>"
