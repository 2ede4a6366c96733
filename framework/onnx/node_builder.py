"""Collects ONNX nodes, and computes symbolic sizes from the shapes of values at run time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from prim.dims import Atom, Dim, Size
from prim.dtypes import DType, int64
from prim.shapes import Type, is_concrete
from prim.value import HasType


class OnnxBuilder:
    """The nodes and initializers of an ONNX graph. Values are names, and equal nodes are shared."""

    def __init__(self, reserved: Collection[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._names: Iterator[str] = (
            name for k in itertools.count() if (name := f"v{k}") not in reserved
        )
        self._constants: dict[Any, str] = {}
        self._computed: dict[Any, str] = {}
        # For each size variable, a value and an axis that have that size.
        self._origins: dict[str, tuple[str, int]] = {}

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Apply an operator that has one result, unless it was applied so before."""
        key = operator, inputs, repr(attributes)
        if key not in self._computed:
            (self._computed[key],) = self.add_node(operator, inputs, 1, **attributes)
        return self._computed[key]

    def add_node(
        self, operator: str, inputs: Sequence[str], count: int, **attributes: Any
    ) -> list[str]:
        """Add a node with `count` results, and return their names."""
        outputs = list(itertools.islice(self._names, count))
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def constant(self, array: np.ndarray, name: str | None = None) -> str:
        """Add an initializer. Equal ones are shared, unless they are given a `name`."""
        key = name or (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = name or next(self._names)
            self.initializers.append(numpy_helper.from_array(np.array(array, order="C"), name))
            self._constants[key] = name
        return self._constants[key]

    def scalar(self, value: float, dtype: DType = int64) -> str:
        return self.constant(np.asarray(value, dtype))

    def cast(self, value: str, dtype: DType) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, value: str, shape: Sequence[Size]) -> str:
        return self("Reshape", value, self.sizes(*shape), allowzero=1)

    def learn_sizes(self, value: str, shape: Sequence[Size]) -> None:
        """Note the variables whose values can be read from this one's shape."""
        for axis, size in enumerate(shape):
            if isinstance(size, Dim) and size.variable:
                self._origins.setdefault(size.variable, (value, axis))

    def sizes(self, *sizes: Size) -> str:
        """Compute these sizes as an int64 vector."""
        if is_concrete(sizes):
            return self.constant(np.array(sizes, int64))
        vectors = [self("Unsqueeze", self.size(size), self.sizes(0)) for size in sizes]
        return self("Concat", *vectors, axis=0)

    def size(self, size: Size) -> str:
        """Compute a size as an int64 scalar."""
        if not isinstance(size, Dim):
            return self.scalar(size)
        total = None
        for atoms, coefficient in size.terms.items():
            factors = [self._atom(atom) for atom in atoms]
            if coefficient != 1 or not atoms:
                factors.append(self.scalar(coefficient))
            term = reduce(partial(self, "Mul"), factors)
            total = term if total is None else self("Add", total, term)
        assert total is not None
        return total

    def subgraph(
        self, inputs: Sequence[Type], body: Callable[..., Sequence[str]], outputs: Sequence[Type]
    ) -> onnx.GraphProto:
        """Build a branch or a loop's body. It sees the values around it, and hides its own."""
        outside = self.nodes, self._computed, self._origins
        self.nodes = []
        self._computed = dict(self._computed)
        self._origins = dict(self._origins)
        names = list(itertools.islice(self._names, len(inputs)))
        results = [self.add_node("Identity", [result], 1)[0] for result in body(*names)]
        input_infos = list(map(value_info, names, inputs))
        output_infos = list(map(value_info, results, outputs))
        graph = helper.make_graph(self.nodes, next(self._names), input_infos, output_infos)
        self.nodes, self._computed, self._origins = outside
        return graph

    def _atom(self, atom: Atom) -> str:
        if not atom.arguments:
            value, axis = self._origins[atom.name]
            return self("Gather", self("Shape", value), self.scalar(axis))
        a, b = map(self.size, atom.arguments)
        if atom.name == "broadcast":
            return self("Where", self("Equal", a, self.scalar(1)), b, a)
        if atom.name == "min":
            return self("Min", a, b)
        assert atom.name == "floordiv"
        return self("Div", self("Sub", a, self("Mod", a, b)), b)


def value_info(
    name: str, value: HasType, dims: dict[object, str] | None = None
) -> onnx.ValueInfoProto:
    """Declare a value's name and type. With `dims`, equal symbolic sizes get one name."""

    def declared(size: Size) -> int | str | None:
        if not isinstance(size, Dim):
            return size
        return None if dims is None else dims.setdefault(size, f"size_{len(dims)}")

    element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element_type, list(map(declared, value.shape)))
