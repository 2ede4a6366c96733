"""The intermediate form: a pure function, as a list of op applications over typed symbols."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

import prim
from framework.core.device_array import DeviceArray
from framework.core.fingerprint import fingerprint
from framework.core.lazy import Lazy
from framework.core.levels import Wrapper, innermost
from framework.core.placement import on_host
from framework.core.replay import evaluate
from framework.core.strides import without_repeats
from framework.core.symbol import GraphNode, Symbol  # Released pickles find both here.
from prim.dims import Size, substitute
from prim.dtypes import is_inexact
from prim.errors import source_line
from prim.families import Composite
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import Type
from prim.value import Value


class Graph:
    """Ops applied while a graph is the recorder become its nodes, in order."""

    # An ordered set of facts about how the graph was traced, for `explain`. Copies inherit it.
    notes: dict[Hashable, None]

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Self:
        graph = super().__new__(cls)
        graph.notes = {}  # Not in `__init__`: released pickles hold graphs without notes.
        return graph

    def __init__(self) -> None:
        self.inputs: list[Symbol] = []
        self.nodes: list[GraphNode] = []
        self.outputs: list[Symbol] = []
        # The user's line that new nodes carry. A pass sets it from the node that it rewrites.
        self.line: str | None = None

    def add_input(self, known: Type) -> Symbol:
        """Add an input of this type after the others."""
        (symbol,) = _new_node(self, None, (), {}, [known]).outputs
        self.inputs.append(symbol)
        return symbol

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        """Apply `op` symbolically. Passes override this to rewrite as they build."""
        inputs = [self.own(operand) for operand in op.typed(operands)]
        if isinstance(op, Composite) and prim.is_static_enabled():
            return op.decompose(inputs, attrs)
        return self.append(op, inputs, attrs)

    def append(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Any:
        """Add exactly this node, and return its result or, for an op with several, its results."""
        inferred = op.result_type(inputs, attrs, self.line)
        node = append_typed(self, op, inputs, attrs, inferred if op.multiple else [inferred])
        return node.outputs if op.multiple else node.outputs[0]

    def own(self, value: Value) -> Symbol:
        """Return `value` as a symbol of this graph. An array becomes a constant."""
        if isinstance(value, Symbol):
            if value.graph is not self:
                raise value.foreign()
            return value
        if not isinstance(value, np.ndarray | np.generic | Lazy | DeviceArray):
            raise TypeError(
                f"A Program cannot hold a {type(value).__name__}; pass it in as an argument."
            )
        array = on_host(value)
        # A broadcast array is stored once, not element by element.
        distinct = without_repeats(array)
        if distinct.size < array.size:
            return self.record(prim.broadcast_to, [distinct], {"shape": array.shape})
        return self.record(prim.constant, [], {"value": array})

    def read(self, handle: Any, held: Value) -> Value:
        """Read a tensor in an op's rule. One from outside is a constant, so needs no gradient."""
        inner = innermost(held)
        is_own = isinstance(inner, Symbol) and inner.graph is self
        if isinstance(held, Wrapper) and not is_own:
            raise ValueError(
                "An op's rule uses a tensor that needs a gradient; pass it as an operand instead."
            )
        return held

    def elements(self, handle: Any) -> Value:
        """Return what Python may read of a tensor: an array, or a symbol if there is nothing."""
        return handle.value

    def set_flag(self, handle: Any, stop_gradient: bool) -> bool:
        """Set a tensor's `stop_gradient` for its earlier uses too. Return False to decline."""
        return False

    def name_for(self, symbol: Symbol) -> str | None:
        """Return the name by which a value can be fetched, in a graph that has such names."""
        return None

    def with_sizes(self, sizes: Mapping[str, Size]) -> Graph:
        """Copy this graph with symbolic sizes replaced, as when it is an attribute of a node."""
        types = [Type(substitute(symbol.shape, sizes), symbol.dtype) for symbol in self.inputs]
        return trace(lambda *inputs: evaluate(self, inputs, sizes=sizes), types)

    def fingerprint(self) -> Hashable:
        """Return a key that is equal for graphs with the same types, ops, attributes and wiring."""
        return fingerprint(self)


def use_counts(graph: Graph) -> Counter[Symbol]:
    """Count how often each value is an operand or an output."""
    return Counter([*graph.outputs, *(x for node in graph.nodes for x in node.inputs)])


def _new_node(
    graph: Graph, op: Op | None, inputs: tuple[Symbol, ...], attrs: Attrs, types: Iterable[Type]
) -> GraphNode:
    differentiable = op is not None and op.differentiable
    sources = tuple([x.source if differentiable and is_inexact(x.dtype) else None for x in inputs])
    node = GraphNode(op, inputs, attrs, (), sources)
    node.outputs = tuple([Symbol(type_, graph, node, index) for index, type_ in enumerate(types)])
    node.line = graph.line
    return node


def append_typed(
    graph: Graph, op: Op, inputs: Sequence[Symbol], attrs: Attrs, types: Iterable[Type]
) -> GraphNode:
    """Add a node whose result types are given, and so are not inferred again."""
    node = _new_node(graph, op, tuple(inputs), attrs, types)
    graph.nodes.append(node)
    return node


def trace(
    function: Callable[..., Sequence[Value]], types: Iterable[Type], graph: Graph | None = None
) -> Graph:
    """Record what `function` does to values of these types. It returns a sequence of values."""
    graph = Graph() if graph is None else graph
    graph.line = graph.line or source_line()
    with recording(graph):
        results = function(*[graph.add_input(type_) for type_ in types])
        graph.outputs = [graph.own(result) for result in results]
    return graph
