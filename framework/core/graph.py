"""The intermediate form: a pure function, as a list of op applications over typed symbols."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import prim
from framework.core.fingerprint import fingerprint
from framework.core.replay import evaluate
from framework.core.symbol import GraphNode, Symbol
from prim.dims import Size, substitute
from prim.families import Composite
from prim.op import Op
from prim.operand import Attrs, Operand, recording
from prim.shapes import Type
from prim.value import Value


class Graph:
    """Ops applied while a graph is the recorder become its nodes, in order."""

    def __init__(self) -> None:
        self.inputs: list[Symbol] = []
        self.nodes: list[GraphNode] = []
        self.outputs: list[Symbol] = []
        # The user's line that new nodes are attributed to. A pass sets it from the node it rewrites.
        self.line: str | None = None

    def add_input(self, known: Type) -> Symbol:
        """A new last input."""
        (symbol,) = self._node(None, (), {}, [known]).outputs
        self.inputs.append(symbol)
        return symbol

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Apply `op` symbolically. Passes override this to rewrite as they build."""
        if isinstance(op, Composite) and prim.is_static_enabled():
            return op.decompose([self.own(operand) for operand in op.typed(operands)], attrs)
        return self.append(op, [self.own(operand) for operand in op.typed(operands)], attrs)

    def append(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Any:
        """Add exactly this node."""
        known = op.result_type(inputs, attrs, self.line)
        node = self._node(op, tuple(inputs), attrs, known if op.multiple else [known])
        self.nodes.append(node)
        return node.outputs if op.multiple else node.outputs[0]

    def own(self, value: Value) -> Symbol:
        """`value` as a symbol of this graph: an array becomes a constant."""
        if isinstance(value, Symbol):
            if value.graph is not self:
                raise value.foreign()
            return value
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(
                f"A Program cannot hold a {type(value).__name__}; pass it in as an argument."
            )
        array = np.asarray(value)
        distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        if distinct.size < array.size:
            return self.record(prim.broadcast_to, [distinct], {"shape": array.shape})
        return self.record(prim.constant, [], {"value": array})

    def read(self, handle: Any, held: Value) -> Value:
        """A tensor that an op's rule closes over is a constant, so it must not need a gradient."""
        if isinstance(held, Operand) and not isinstance(held, Symbol):
            raise ValueError(
                "An op's rule uses a tensor that needs a gradient; pass it as an operand instead."
            )
        return held

    def elements(self, handle: Any) -> Value:
        """What Python gets when it asks for a tensor's elements. A symbol means that it cannot have them."""
        return handle.value

    def name_for(self, symbol: Symbol) -> str | None:
        """The name by which a value can be fetched, in a graph that has such names."""
        return None

    def with_sizes(self, sizes: Mapping[str, Size]) -> Graph:
        """This graph with symbolic dimensions replaced, for when it is an attribute of a node."""
        types = [Type(substitute(symbol.shape, sizes), symbol.dtype) for symbol in self.inputs]
        return trace(lambda *inputs: evaluate(self, inputs, sizes=sizes), types)

    def fingerprint(self) -> Hashable:
        """Return a key that is equal for graphs with the same types, ops, attributes and wiring."""
        return fingerprint(self)

    def _node(
        self, op: Op | None, inputs: tuple[Symbol, ...], attrs: Attrs, types: Iterable[Type]
    ) -> GraphNode:
        flows = op is not None and op.differentiable
        sources = tuple([x.source if flows and x.dtype.kind == "f" else None for x in inputs])
        node = GraphNode(op, inputs, attrs, (), sources)
        node.outputs = tuple(
            [Symbol(known, self, node, index) for index, known in enumerate(types)]
        )
        node.line = self.line
        return node


def append_typed(
    graph: Graph, op: Op, inputs: Sequence[Symbol], attrs: Attrs, types: Iterable[Type]
) -> GraphNode:
    """Add a node whose result types are given, and so are not inferred again."""
    node = graph._node(op, tuple(inputs), attrs, types)
    graph.nodes.append(node)
    return node


def trace(
    function: Callable[..., Sequence[Value]], types: Iterable[Type], graph: Graph | None = None
) -> Graph:
    """Record what `function` does to values of these types. It returns a sequence of values."""
    graph = Graph() if graph is None else graph
    with recording(graph):
        results = function(*[graph.add_input(known) for known in types])
        graph.outputs = [graph.own(result) for result in results]
    return graph
