"""Applies the ops of a graph to other values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Token
from typing import TYPE_CHECKING, Any, TypeAlias

from framework.core.symbol import GraphNode, Symbol
from prim.dims import Dim, Size, substitute
from prim.errors import REPLAYED_LINE
from prim.operand import RECORDER, Attrs
from prim.value import Value

if TYPE_CHECKING:
    from framework.core.graph import Graph

# Gives a value for each of a node's results, or None to have the node applied as it is.
Visitor: TypeAlias = Callable[[GraphNode, "Replay"], Sequence[Any] | None]


class Replay:
    """Applies a graph's ops to arrays to run it, to symbols to copy it, or to any other values."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Value], sizes: Mapping[str, Size] | None = None
    ) -> None:
        self.graph = graph
        self.values: dict[Symbol, Value] = {}
        self.sizes: dict[str, Size] = dict(sizes or {})
        self.bind(graph.inputs, inputs)
        if (recorder := RECORDER.get()) is not None:
            recorder.notes.update(graph.notes)

    def bind(self, symbols: Sequence[Symbol], values: Sequence[Any]) -> None:
        """Give symbols their values, and learn symbolic dimensions from the values' shapes."""
        for symbol, value in zip(symbols, values, strict=True):
            self.values[symbol] = value
            if value is None:  # A visitor dropped a result that nothing uses.
                continue
            for axis, size in enumerate(symbol.shape):
                if isinstance(size, Dim) and (name := size.variable) and size != value.shape[axis]:
                    self.sizes.setdefault(name, value.shape[axis])

    def operands(self, node: GraphNode) -> list[Value]:
        return [self.values[symbol] for symbol in node.inputs]

    def attrs(self, node: GraphNode) -> Attrs:
        """Return a node's attributes, with the symbolic sizes known so far filled in."""
        if not self.sizes:
            return node.attrs
        return {name: substitute(value, self.sizes) for name, value in node.attrs.items()}

    def apply(self, node: GraphNode) -> Sequence[Value]:
        """Apply one node's op to the values of its operands, and return the results."""
        assert node.op is not None
        result = node.op(*self.operands(node), **self.attrs(node))
        return result if node.op.multiple else [result]

    def step(self, node: GraphNode, visit: Visitor | None = None) -> None:
        """Give one node's results their values. What this records keeps the node's line."""
        token = attribute_to(node)
        try:
            results = None if visit is None else visit(node, self)
            self.bind(node.outputs, self.apply(node) if results is None else results)
        finally:
            REPLAYED_LINE.reset(token)

    def run(self, visit: Visitor | None = None) -> list[Value]:
        """Step through every node, keeping all values, and return the graph's outputs."""
        for node in self.graph.nodes:
            self.step(node, visit)
        return [self.values[symbol] for symbol in self.graph.outputs]


def attribute_to(node: GraphNode) -> Token[str | None]:
    """Give the ops applied from now on the line of `node`. The token resets `REPLAYED_LINE`."""
    line = node.line or REPLAYED_LINE.get()
    recorder = RECORDER.get()
    if recorder is not None and line:
        recorder.line = line
    return REPLAYED_LINE.set(line)


@contextmanager
def keeping_line() -> Iterator[None]:
    """Undo, at the end of a block, every `attribute_to` inside it."""
    recorder = RECORDER.get()
    line = None if recorder is None else recorder.line
    token = REPLAYED_LINE.set(REPLAYED_LINE.get())
    try:
        yield
    finally:
        REPLAYED_LINE.reset(token)
        if recorder is not None:
            recorder.line = line


def evaluate(
    graph: Graph,
    inputs: Sequence[Value],
    sizes: Mapping[str, Size] | None = None,
    visit: Visitor | None = None,
) -> list[Value]:
    """Compute the graph's outputs for these inputs, freeing each value after its last use.

    A `gradient` node can only be copied into another graph: expand it before running.
    """
    replay = Replay(graph, inputs, sizes)
    last_use = {symbol: node for node in graph.nodes for symbol in node.inputs}
    kept = set(graph.outputs)
    for node in graph.nodes:
        replay.step(node, visit)
        for symbol in node.inputs:
            if last_use[symbol] is node and symbol not in kept:
                replay.values.pop(symbol, None)
    return [replay.values[symbol] for symbol in graph.outputs]
