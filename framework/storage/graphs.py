"""Graphs as JSON. Reading rebuilds one op by op through type inference, which verifies it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import prim
from framework.core.graph import Graph, GraphNode, Symbol
from framework.storage.errors import NewerFormatError
from framework.storage.values import Decoder, Encoder
from prim.dims import Atom, Dim, Size
from prim.dtypes import as_dtype
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import Type, type_of

MAX_RANK = 32


class GraphEncoder(Encoder):
    """Adds graphs, types and symbolic sizes. Values are numbered in order, inputs first."""

    def __init__(self, ops: Mapping[str, Op]) -> None:
        super().__init__()
        self._ops = ops
        self._variables: dict[str, int] = {}

    def encode(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        if isinstance(value, Graph):
            symbols = [*value.inputs, *(out for node in value.nodes for out in node.outputs)]
            numbers = {symbol: k for k, symbol in enumerate(symbols)}
            inputs = [self._type(symbol) for symbol in value.inputs]
            nodes = [self._node(node, numbers, (*path, k)) for k, node in enumerate(value.nodes)]
            return {"graph": {"inputs": inputs, "nodes": nodes, "outputs": [numbers[out] for out in value.outputs]}}
        if isinstance(value, Type):
            return {"type": self._type(value)}
        if isinstance(value, Dim):
            return {"size": [[factor, *map(self._atom, atoms)] for atoms, factor in value.terms.items()]}
        return super().encode(value, path)

    def _node(self, node: GraphNode, numbers: Mapping[Symbol, int], path: tuple[Any, ...]) -> Any:
        refusal = f"The op {node.type!r}, from {node.line}, cannot be stored: it depends on this process's Python code."
        if node.op is not self._ops.get(node.type):
            raise TypeError(refusal)
        try:
            attrs = {key: self.encode(value, (*path, key)) for key, value in node.attrs.items()}
        except TypeError as error:
            raise TypeError(refusal) from error
        return [node.type, [numbers[x] for x in node.inputs], attrs, [self._type(out) for out in node.outputs]]

    def _type(self, value: Any) -> list[Any]:
        return [value.dtype.name, *(self.encode(size) for size in value.shape)]

    def _atom(self, atom: Atom) -> Any:
        if atom.arguments:
            return [atom.name, *map(self.encode, atom.arguments)]
        return self._variables.setdefault(atom.name, len(self._variables))


class GraphDecoder(Decoder):
    """The inverse. Symbolic sizes become new variables, so that they cannot be mistaken for this process's."""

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
                    _require(type(term) is int, "a size has a factor that is no integer")
                    for atom in atoms:
                        term = term * self._atom(atom, depth)
                    total = total + term
                return total
        return super().decode_tagged(tag, content, depth)

    def _graph(self, depth: int, inputs: list[Any], nodes: list[Any], outputs: list[int]) -> Graph:
        graph = Graph()
        for stored in inputs:
            self._bind(stored, [Dim.fresh() for _ in stored[1:]])
            graph.add_input(self._type(stored, depth))
        values = dict(enumerate(graph.inputs))
        for name, operands, stored_attrs, types in nodes:
            attrs = {key: self.decode(value, depth) for key, value in stored_attrs.items()}
            results = self._apply(graph, name, [values[k] for k in operands], attrs)
            for result, stored in zip(results, types, strict=True):
                self._bind(stored, result.shape)
                _require(_same(type_of(result), self._type(stored, depth)), f"{name} does not give the type recorded")
                values[len(values)] = result
        graph.outputs = [values[k] for k in outputs]
        return graph

    def _apply(self, graph: Graph, name: str, operands: list[Symbol], attrs: Attrs) -> Sequence[Symbol]:
        if name not in self._ops:
            raise NewerFormatError(
                f"The model uses an op named {name!r}, which is not registered. "
                "Import the module that registers it, or upgrade primgrad if a newer release wrote the file."
            )
        op = self._ops[name]
        _check_application(op, operands, attrs)
        with recording(graph), prim.prim_guard(False):
            result = op(*operands, **attrs)
        return result if op.multiple else [result]

    def _bind(self, stored: list[Any], shape: Sequence[Size]) -> None:
        """A variable is defined where it first stands alone as a size."""
        for item, size in zip(stored[1:], shape, strict=True):
            match item:
                case {"size": [[1, int(number)]]}:
                    self._variables.setdefault(number, size)

    def _type(self, stored: list[Any], depth: int) -> Type:
        shape = tuple(self.decode(stored[1:], depth))
        _require(len(shape) <= MAX_RANK, f"a value has more than the limit of {MAX_RANK} dimensions")
        _require(all(map(_is_size, shape)), f"{list(shape)} is no shape")
        return Type(shape, as_dtype(stored[0]))

    def _atom(self, atom: Any, depth: int) -> Size:
        if isinstance(atom, list):
            return Dim({(Atom(atom[0], tuple(self.decode(atom[1:], depth))),): 1}).evaluate({})
        _require(atom in self._variables, "a size depends on a variable that no input defines")
        return self._variables[atom]


def _check_application(op: Op, operands: Sequence[Symbol], attrs: Attrs) -> None:
    """What type inference takes for granted of the public functions, and generated code relies on."""
    if isinstance(op.kernel, np.ufunc):
        _require(not attrs and len(operands) == op.kernel.nin, f"{op.name} has stray operands or attributes")
    elif inspect.isfunction(op.kernel):
        inspect.signature(op.kernel).bind(*operands, **attrs)
    if op not in prim.primitives.__dict__.values():
        return
    rank = operands[0].ndim if operands else 0

    def is_axis(axis: Any) -> bool:
        return type(axis) is int and 0 <= axis < rank

    for key, value in attrs.items():
        match key:
            case "axis" | "perm":
                valid = all(map(is_axis, value)) if type(value) is tuple else is_axis(value)
            case "shape":
                valid = type(value) is tuple and all(map(_is_size, value))
            case "size" | "length":
                valid = _is_size(value)
            case "start":
                valid = type(value) in (int, Dim)
            case "step":
                valid = type(value) is int and value != 0
            case "exponent":
                valid = type(value) in (int, float, bool)
            case "dtype":
                valid = isinstance(value, np.dtype)
            case _:
                valid = True
        _require(valid, f"{op.name} cannot have {key}={value!r}")


def _is_size(size: Any) -> bool:
    return isinstance(size, Dim) or (type(size) is int and 0 <= size < 2**63)


def _same(inferred: Type, stored: Type) -> bool:
    # Symbolic sizes may be spelled otherwise by a later release's inference.
    sizes = zip(inferred.shape, stored.shape, strict=True)
    return inferred.dtype == stored.dtype and all(
        _is_size(a) and (a == b or isinstance(a, Dim) or isinstance(b, Dim)) for a, b in sizes
    )


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
