"""A Program as text, and as a NetworkX graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from framework.core.graph import Graph
from framework.core.program import Capture
from framework.core.random import STATE
from framework.core.symbol import GraphNode, Symbol
from framework.programs.recorder import StaticRecorder
from prim.shapes import type_of

if TYPE_CHECKING:
    import networkx

_ELEMENTS_SHOWN = 6


class Listing:
    """What is shown of a Program. `updates` maps each new value of its state to the old one."""

    def __init__(self, program: StaticRecorder, updates: Mapping[Symbol, Symbol]) -> None:
        self._nodes = program.nodes
        self._updates = updates
        # Captures that nothing uses are left out, such as an optimizer's in a copy for testing.
        used = {symbol for node in program.nodes for symbol in node.inputs}
        used.update(program.feeds.values(), updates, updates.values())
        self._inputs = [symbol for symbol in program.inputs if symbol in used]
        self._names = {capture.symbol: _capture_name(capture) for capture in program.captures}
        self._names.update({symbol: name for name, symbol in program.feeds.items()})
        self._labels: dict[Symbol, str] = {}

    def text(self) -> str:
        """Write a line for each input, each op and each update of an input."""
        lines = ["Program {", *self._graph_lines(self._inputs, self._nodes, "  ")]
        for new, old in self._updates.items():
            lines.append(f"  update {self._labels[old]} <- {self._labels[new]}")
        return "\n".join([*lines, "}"])

    def to_networkx(self) -> networkx.MultiDiGraph:
        """Number the nodes in order, inputs first. An edge's key is the operand's position."""
        import networkx

        result = networkx.MultiDiGraph()
        nodes = [*(symbol.node for symbol in self._inputs), *self._nodes]
        numbers = {node: k for k, node in enumerate(nodes)}
        for node, number in numbers.items():
            label = self._names.get(node.outputs[0], node.type) if node.op is None else node.type
            types = ", ".join(str(type_of(out)) for out in node.outputs)
            line = node.line or ""
            result.add_node(number, type=node.type, label=label, results=types, line=line)
            for position, symbol in enumerate(node.inputs):
                result.add_edge(numbers[symbol.node], number, position, type=str(type_of(symbol)))
        return result

    def _graph_lines(
        self, inputs: list[Symbol], nodes: list[GraphNode], indent: str
    ) -> Iterator[str]:
        for symbol in inputs:
            name = repr(self._names[symbol]) if symbol in self._names else ""
            yield f"{indent}{self._define(symbol)} = input({name})"
        for node in nodes:
            yield from self._node_lines(node, indent)

    def _node_lines(self, node: GraphNode, indent: str) -> Iterator[str]:
        bodies = {key: value for key, value in node.attrs.items() if isinstance(value, Graph)}
        arguments = [self._labels[symbol] for symbol in node.inputs]
        for key, value in node.attrs.items():
            if key not in bodies:
                arguments.append(f"{key}={_attribute_text(value)}")
        results = ", ".join(map(self._define, node.outputs))
        yield f"{indent}{results} = {node.type}({', '.join(arguments)})"
        for key, body in bodies.items():
            yield f"{indent}  {key} {{"
            yield from self._graph_lines(body.inputs, body.nodes, indent + "    ")
            yield f"{indent}    return {', '.join(self._labels[out] for out in body.outputs)}"
            yield f"{indent}  }}"

    def _define(self, symbol: Symbol) -> str:
        label = self._labels.setdefault(symbol, f"%{len(self._labels)}")
        return f"{label}: {type_of(symbol)}"


def _capture_name(capture: Capture) -> str:
    if capture.tensor is STATE:
        return "random state"
    return getattr(capture.tensor, "name", None) or "state"


def _attribute_text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size > _ELEMENTS_SHOWN:
            return "[...]"
        return " ".join(np.array2string(value, separator=", ").split())
    return str(value) if isinstance(value, np.dtype) else repr(value)
