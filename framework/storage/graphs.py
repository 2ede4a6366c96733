"""Graphs as JSON. Reading rebuilds one op by op through type inference, which verifies it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import prim
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from framework.storage.errors import NewerFormatError
from framework.storage.values import Decoder, Encoder
from framework.storage.verification import check_application, is_size, require, same_type
from prim.dims import Atom, Dim, Size
from prim.dtypes import as_dtype
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import MAX_RANK, Type, type_of
from prim.value import HasType


class GraphEncoder(Encoder):
    """An encoder that also takes graphs, types and symbolic sizes."""

    def __init__(self, ops: Mapping[str, Op]) -> None:
        super().__init__()
        self._ops = ops
        self._variables: dict[str, int] = {}

    def encode(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, Graph):
            return {"graph": self._graph(value, path)}
        if isinstance(value, Type):
            return {"type": self._type(value)}
        if isinstance(value, Dim):
            return {"size": self._terms(value)}
        return super().encode(value, path)

    def _graph(self, graph: Graph, path: tuple[Any, ...]) -> dict[str, Any]:
        """Encode a graph. Its values are numbered in order, inputs first."""
        symbols = [*graph.inputs, *(out for node in graph.nodes for out in node.outputs)]
        numbers = {symbol: k for k, symbol in enumerate(symbols)}
        return {
            "inputs": [self._type(symbol) for symbol in graph.inputs],
            "nodes": [self._node(node, numbers, (*path, k)) for k, node in enumerate(graph.nodes)],
            "outputs": [numbers[out] for out in graph.outputs],
        }

    def _node(self, node: GraphNode, numbers: Mapping[Symbol, int], path: tuple[Any, ...]) -> Any:
        refusal = (
            f"The op {node.type!r}, from {node.line}, cannot be stored: "
            "it depends on this process's Python code."
        )
        if node.op is not self._ops.get(node.type):
            raise TypeError(refusal)
        try:
            attrs = {key: self.encode(value, (*path, key)) for key, value in node.attrs.items()}
        except TypeError as error:
            raise TypeError(refusal) from error
        return [
            node.type,
            [numbers[x] for x in node.inputs],
            attrs,
            [self._type(out) for out in node.outputs],
        ]

    def _type(self, value: HasType) -> list[Any]:
        return [value.dtype.name, *(self.encode(size) for size in value.shape)]

    def _terms(self, size: Dim) -> list[Any]:
        # In memory, the order follows the variables' names, which differ from trace to trace.
        terms = [
            [factor, *sorted(map(self._atom, atoms), key=str)]
            for atoms, factor in size.terms.items()
        ]
        return sorted(terms, key=str)

    def _atom(self, atom: Atom) -> Any:
        if not atom.arguments:
            return self._variables.setdefault(atom.name, len(self._variables))
        arguments = [self.encode(argument) for argument in atom.arguments]
        return [atom.name, *(sorted(arguments, key=str) if atom.name == "broadcast" else arguments)]


class GraphDecoder(Decoder):
    """The inverse of `GraphEncoder`.

    Symbolic sizes become new variables, so that they cannot be mistaken for this process's.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], ops: Mapping[str, Op]) -> None:
        super().__init__(arrays)
        self._ops = ops
        self._variables: dict[int, Size] = {}

    def decode_tagged(self, tag: str, content: Any, depth: int) -> Any:
        match tag:
            case "graph":
                return self._graph(depth + 2, **content)
            case "type":
                return self._type(content, depth)
            case "size":
                total: Size = 0
                for term, *atoms in content:
                    require(type(term) is int, "a size has a factor that is no integer")
                    for atom in atoms:
                        term = term * self._atom(atom, depth)
                    total = total + term
                return total
        return super().decode_tagged(tag, content, depth)

    def _graph(self, depth: int, inputs: list[Any], nodes: list[Any], outputs: list[int]) -> Graph:
        graph = Graph()
        for stored in inputs:
            self._bind_variables(stored, [Dim.fresh() for _ in stored[1:]])
            graph.add_input(self._type(stored, depth))
        values = dict(enumerate(graph.inputs))
        for name, operands, stored_attrs, types in nodes:
            attrs = {key: self.decode(value, depth) for key, value in stored_attrs.items()}
            results = self._apply(graph, name, [values[k] for k in operands], attrs)
            for result, stored in zip(results, types, strict=True):
                self._bind_variables(stored, result.shape)
                require(
                    same_type(type_of(result), self._type(stored, depth)),
                    f"{name} does not give the type recorded",
                )
                values[len(values)] = result
        graph.outputs = [values[k] for k in outputs]
        return graph

    def _apply(
        self, graph: Graph, name: str, operands: list[Symbol], attrs: Attrs
    ) -> Sequence[Symbol]:
        if name not in self._ops:
            raise NewerFormatError(
                f"The model uses an op named {name!r}, which is not registered. "
                "Import the module that registers it, "
                "or upgrade primgrad if a newer release wrote the file."
            )
        op = self._ops[name]
        check_application(op, operands, attrs)
        with recording(graph), prim.prim_guard(False):
            result = op(*operands, **attrs)
        return result if op.multiple else [result]

    def _bind_variables(self, stored: list[Any], shape: Sequence[Size]) -> None:
        """Define the size variables that first stand alone in this stored type."""
        for item, size in zip(stored[1:], shape, strict=True):
            match item:
                case {"size": [[1, int(number)]]}:
                    self._variables.setdefault(number, size)

    def _type(self, stored: list[Any], depth: int) -> Type:
        shape = tuple(self.decode(stored[1:], depth))
        require(len(shape) <= MAX_RANK, f"a value has more than the limit of {MAX_RANK} dimensions")
        require(all(map(is_size, shape)), f"{list(shape)} is no shape")
        return Type(shape, as_dtype(stored[0]))

    def _atom(self, atom: Any, depth: int) -> Size:
        if isinstance(atom, list):
            call = Atom(atom[0], tuple(self.decode(atom[1:], depth)))
            # Evaluating simplifies the call, and refuses an unknown function.
            return Dim({(call,): 1}).evaluate({})
        require(atom in self._variables, "a size depends on a variable that no input defines")
        return self._variables[atom]
