"""The intermediate form: a pure function, as a list of op applications over typed symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import prim
from framework.core.node import Node, Source
from prim.dims import Dim, Size, substitute
from prim.errors import NotConcreteError, user_line
from prim.families import Composite
from prim.op import Op
from prim.operand import RECORDER, Attrs, Operand, Value, recording
from prim.shapes import Type, type_of


class ForeignValueError(ValueError):
    """A symbolic value was used outside the Program or trace that made it."""


class Symbol(Operand):
    """A value in a graph: a type, and the node that computes it."""

    __slots__ = ("dtype", "graph", "node", "shape", "source")
    level = 0

    def __init__(self, known: Type, graph: Graph, node: GraphNode, index: int) -> None:
        self.shape, self.dtype = known
        self.graph, self.node = graph, node
        self.source: Source = (node, index)

    def apply(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Value:
        recorder = RECORDER.get()
        if recorder is None:
            raise self.foreign()
        return recorder.record(op, operands, attrs)

    def foreign(self) -> ForeignValueError:
        """The error for a use outside this symbol's graph."""
        made = f", made at {self.node.line}," if self.node.line else ""
        return ForeignValueError(
            f"The symbolic {type_of(self)} value{made} belongs to another Program, or to a trace that has ended "
            f"(used at {user_line()}). Fetch it or return it, and use the result."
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

    def record(self, op: Op, operands: Sequence[Value], attrs: Attrs) -> Value:
        """Apply `op` symbolically. Passes override this to rewrite as they build."""
        if isinstance(op, Composite) and prim.is_static_enabled():
            return op.decompose([self.own(operand) for operand in op.typed(operands)], attrs)
        return self.append(op, [self.own(operand) for operand in op.typed(operands)], attrs)

    def append(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value:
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
            raise TypeError(f"A Program cannot hold a {type(value).__name__}; pass it in as an argument.")
        array = np.asarray(value)
        distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        if distinct.size < array.size:
            return self.record(prim.broadcast_to, [distinct], {"shape": array.shape})
        return self.record(prim.constant, [], {"value": array})

    def read(self, handle: Any, held: Value) -> Value:
        """A tensor that an op's rule closes over is a constant, so it must not need a gradient."""
        if isinstance(held, Operand) and not isinstance(held, Symbol):
            raise ValueError("An op's rule uses a tensor that needs a gradient; pass it as an operand instead.")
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

    def _node(self, op: Op | None, inputs: tuple[Symbol, ...], attrs: Attrs, types: Iterable[Type]) -> GraphNode:
        flows = op is not None and op.differentiable
        sources = tuple([x.source if flows and x.dtype.kind == "f" else None for x in inputs])
        node = GraphNode(op, inputs, attrs, (), sources)
        node.outputs = tuple([Symbol(known, self, node, index) for index, known in enumerate(types)])
        node.line = self.line
        return node


def trace(function: Callable[..., Sequence[Value]], types: Iterable[Type], graph: Graph | None = None) -> Graph:
    """Record what `function` does to values of these types. It returns a sequence of values."""
    graph = Graph() if graph is None else graph
    with recording(graph):
        results = function(*[graph.add_input(known) for known in types])
        graph.outputs = [graph.own(result) for result in results]
    return graph


class Replay:
    """Applies a graph's ops to other values: arrays to run it, symbols to copy it, or any engine's."""

    def __init__(self, graph: Graph, inputs: Sequence[Value], sizes: Mapping[str, Size] | None = None) -> None:
        self.values: dict[Symbol, Value] = {}
        self.sizes: dict[str, Size] = dict(sizes or {})
        self.bind(graph.inputs, inputs)

    def bind(self, symbols: Sequence[Symbol], values: Sequence[Value]) -> None:
        """Give symbols their values, and learn symbolic dimensions from the values' shapes."""
        for symbol, value in zip(symbols, values, strict=True):
            self.values[symbol] = value
            for axis, size in enumerate(symbol.shape):
                if isinstance(size, Dim) and (name := size.variable) and size != value.shape[axis]:
                    self.sizes.setdefault(name, value.shape[axis])

    def operands(self, node: GraphNode) -> list[Value]:
        return [self.values[symbol] for symbol in node.inputs]

    def attrs(self, node: GraphNode) -> Attrs:
        return {name: substitute(value, self.sizes) for name, value in node.attrs.items()} if self.sizes else node.attrs

    def step(self, node: GraphNode) -> None:
        """Apply one node's op."""
        assert node.op is not None
        recorder = RECORDER.get()
        if isinstance(recorder, Graph) and node.line:
            recorder.line = node.line
        result = node.op(*self.operands(node), **self.attrs(node))
        self.bind(node.outputs, result if node.op.multiple else [result])


def evaluate(graph: Graph, inputs: Sequence[Value], sizes: Mapping[str, Size] | None = None) -> list[Value]:
    """The graph's outputs for these inputs. Each value is let go after its last use.

    A `gradient` node can only be copied into another graph: expand it before running.
    """
    replay = Replay(graph, inputs, sizes)
    last_use = {symbol: node for node in graph.nodes for symbol in node.inputs}
    kept = set(graph.outputs)
    for node in graph.nodes:
        replay.step(node)
        for symbol in node.inputs:
            if last_use[symbol] is node and symbol not in kept:
                replay.values.pop(symbol, None)
    return [replay.values[symbol] for symbol in graph.outputs]


def needed_nodes(nodes: Sequence[GraphNode], outputs: Iterable[Symbol]) -> list[GraphNode]:
    """The nodes that the outputs depend on, if only for a size, and those with effects."""
    needed = {symbol.node for symbol in outputs}
    for node in reversed(nodes):
        if node in needed or has_effects(node) or _decides_a_size_of(node, needed):
            needed.add(node)
            needed.update(symbol.node for symbol in node.inputs)
    return [node for node in nodes if node in needed]


def _decides_a_size_of(node: GraphNode, others: Iterable[GraphNode]) -> bool:
    """Whether the data give a result of `node` a new size, as for `nonzero`, that the others mention."""
    if node.attrs or all(type(size) is int for out in node.outputs for size in out.shape):
        return False
    new = set(size_variables(out.shape for out in node.outputs)) - set(size_variables(x.shape for x in node.inputs))
    return bool(new) and not new.isdisjoint(size_variables(others))


def size_variables(items: Iterable[Any]) -> Iterator[str]:
    """The variables in sizes, in tuples of them, and in the attributes of nodes and graphs."""
    for item in items:
        if isinstance(item, Dim):
            for atom in (atom for monomial in item.terms for atom in monomial):
                yield from size_variables(atom.arguments) if atom.arguments else [atom.name]
        elif isinstance(item, GraphNode):
            yield from size_variables(item.attrs.values())
        elif isinstance(item, Graph | tuple):
            yield from size_variables(item.nodes if isinstance(item, Graph) else item)


def has_effects(node: GraphNode) -> bool:
    """Whether the op, or one in a graph that it holds, does more than compute its results."""
    if node.op is not None and node.op.effectful:
        return True
    return any(has_effects(inner) for graph in subgraphs(node) for inner in graph.nodes)


def subgraphs(node: GraphNode) -> list[Graph]:
    """The graphs among a node's attributes."""
    return [value for value in node.attrs.values() if isinstance(value, Graph)]


def extract(graph: Graph, outputs: Sequence[Symbol], inputs: Sequence[Symbol] | None = None) -> Graph:
    """The part of `graph` that computes `outputs`. It shares its nodes, so it is for reading only."""
    part = Graph()
    part.inputs = list(graph.inputs if inputs is None else inputs)
    part.nodes, part.outputs = needed_nodes(graph.nodes, outputs), list(outputs)
    return part
