"""Parts a graph into its structure, and the sizes and constants that may differ within that."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

import prim
from framework.core.fingerprint import attribute_key
from framework.core.graph import Graph, append_typed
from framework.core.op_origins import is_added
from framework.core.symbol import GraphNode
from prim.shapes import Type

# The attributes that hold sizes. Any other integer, such as an axis, is part of the structure.
_SIZE_ATTRIBUTES = frozenset({"shape", "size", "sizes", "counts", "start", "length"})


class Structure:
    """Equal for graphs that differ at most in their parameters: sizes, and constants' arrays.

    Constants count as parameters because they often follow a size, as `1 / n` and `arange(n)` do.
    The user's lines are part of the structure, since decisions and errors name them.
    """

    def __init__(self, key: Hashable) -> None:
        self._key = key
        self._hash = hash(key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


def split_parameters(graph: Graph) -> tuple[Structure, list[int | np.ndarray]]:
    """Return a graph's structure and its parameters."""
    parameters: list[int | np.ndarray] = []
    return Structure(_describe(graph, parameters)), parameters


def _describe(graph: Graph, parameters: list[int | np.ndarray]) -> Hashable:
    """Make a key with a blank for each parameter, and append those to the list."""

    def blanked(value: Any) -> Hashable:
        if type(value) is int:
            parameters.append(value)
            return int
        if type(value) is np.ndarray:
            parameters.append(value)
            return value.ndim, value.dtype
        return tuple(map(blanked, value)) if type(value) is tuple else attribute_key(value)

    def attribute(node: GraphNode, name: str, value: Any) -> Hashable:
        if isinstance(value, Graph):
            return _describe(value, parameters)
        return blanked(value) if _holds_parameters(node, name) else attribute_key(value)

    numbers = {x: k for k, x in enumerate(graph.inputs)}
    inputs = [(blanked(x.shape), x.dtype) for x in graph.inputs]
    nodes = []
    for node in graph.nodes:
        attrs = [(name, attribute(node, name, value)) for name, value in node.attrs.items()]
        types = [(blanked(out.shape), out.dtype) for out in node.outputs]
        operands = [numbers[x] for x in node.inputs]
        # A user's rule may read Python state, which need not be what it was for an earlier graph.
        op = object() if node.op is not None and is_added(node.op) else node.op
        nodes.append((op, node.line, tuple(operands), tuple(attrs), tuple(types)))
        for out in node.outputs:
            numbers[out] = len(numbers)
    outputs = [numbers[x] for x in graph.outputs]
    return tuple(inputs), tuple(nodes), tuple(outputs), tuple(graph.notes)


def with_parameters(graph: Graph, parameters: Iterator[Any]) -> Graph:
    """Copy a graph with other parameters, in the order in which `split_parameters` gives them."""

    def replaced(value: Any) -> Any:
        if type(value) in (int, np.ndarray):
            return next(parameters)
        return tuple(map(replaced, value)) if type(value) is tuple else value

    def attribute(node: GraphNode, name: str, value: Any) -> Any:
        if isinstance(value, Graph):
            return with_parameters(value, parameters)
        return replaced(value) if _holds_parameters(node, name) else value

    copy = Graph()
    copy.notes = dict(graph.notes)
    symbols = {x: copy.add_input(Type(replaced(x.shape), x.dtype)) for x in graph.inputs}
    for node in graph.nodes:
        assert node.op is not None
        attrs = {name: attribute(node, name, value) for name, value in node.attrs.items()}
        types = [Type(replaced(out.shape), out.dtype) for out in node.outputs]
        copy.line = node.line
        new = append_typed(copy, node.op, [symbols[x] for x in node.inputs], attrs, types)
        symbols.update(zip(node.outputs, new.outputs, strict=True))
    copy.outputs = [symbols[x] for x in graph.outputs]
    return copy


def _holds_parameters(node: GraphNode, name: str) -> bool:
    return name in _SIZE_ATTRIBUTES or node.op is prim.constant
