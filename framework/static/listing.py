"""A graph as text, and as a NetworkX graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from framework.core.graph import Graph
from framework.core.symbol import Symbol
from prim.shapes import type_of

if TYPE_CHECKING:
    import networkx

_ELEMENTS_SHOWN = 6


def text(graph: Graph, names: Mapping[Symbol, str], updates: Mapping[Symbol, Symbol]) -> str:
    """A line for each input, each op and each update of an input."""
    numbers: dict[Symbol, str] = {}
    lines = ["Program {", *_lines(graph, names, numbers, "  ")]
    lines += [f"  update {numbers[old]} <- {numbers[new]}" for new, old in updates.items()]
    return "\n".join([*lines, "}"])


def _lines(
    graph: Graph, names: Mapping[Symbol, str], numbers: dict[Symbol, str], indent: str
) -> Iterator[str]:
    def defined(symbol: Symbol) -> str:
        return f"{numbers.setdefault(symbol, f'%{len(numbers)}')}: {type_of(symbol)}"

    for symbol in graph.inputs:
        yield f"{indent}{defined(symbol)} = input({repr(names[symbol]) if symbol in names else ''})"
    for node in graph.nodes:
        bodies = {key: value for key, value in node.attrs.items() if isinstance(value, Graph)}
        arguments = [numbers[symbol] for symbol in node.inputs]
        arguments += [
            f"{key}={_attribute(value)}" for key, value in node.attrs.items() if key not in bodies
        ]
        yield f"{indent}{', '.join(map(defined, node.outputs))} = {node.type}({', '.join(arguments)})"
        for key, body in bodies.items():
            yield f"{indent}  {key} {{"
            yield from _lines(body, {}, numbers, indent + "    ")
            yield f"{indent}    return {', '.join(numbers[symbol] for symbol in body.outputs)}"
            yield f"{indent}  }}"


def _attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return (
            " ".join(np.array2string(value, separator=", ").split())
            if value.size <= _ELEMENTS_SHOWN
            else "[...]"
        )
    return str(value) if isinstance(value, np.dtype) else repr(value)


def to_networkx(graph: Graph, names: Mapping[Symbol, str]) -> networkx.MultiDiGraph:
    """Nodes are numbered in order, inputs first. An edge's key is the operand's position."""
    import networkx

    result = networkx.MultiDiGraph()
    numbers = {
        node: k for k, node in enumerate([*(symbol.node for symbol in graph.inputs), *graph.nodes])
    }
    for node, number in numbers.items():
        label = names.get(node.outputs[0], node.type) if node.op is None else node.type
        types = ", ".join(str(type_of(out)) for out in node.outputs)
        result.add_node(number, type=node.type, label=label, results=types, line=node.line or "")
        for position, symbol in enumerate(node.inputs):
            result.add_edge(numbers[symbol.node], number, position, type=str(type_of(symbol)))
    return result
