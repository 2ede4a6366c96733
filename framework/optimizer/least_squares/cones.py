"""Cuts a graph into the pieces that a sparse batch of cotangents is pulled back through.

A *cone* is all that one row of a value is computed from, as far back as the ops' axis maps prove
that no other row is read. So a residual's gradient costs one row of the network. A cone ends at
the parameters, at an op that moves or mixes rows, and at a small value that all rows share, such as
a mean. Each of those is a piece in its turn.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import prim
from framework.calculus.reverse import BackwardSlice
from framework.compiler.passes.columns import MOVING_OPS
from framework.compiler.passes.independence import axis_maps, with_rows
from framework.core.graph import Graph
from framework.core.node import Node
from framework.core.replay import attribute_to, keeping_line
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import is_inexact
from prim.shapes import Type, element_count, type_of, with_size
from prim.value import HasType, Value


class Part(NamedTuple):
    """One row of a value along `axis`, or with no axis the whole of it."""

    symbol: Symbol
    axis: int | None

    @property
    def type(self) -> Type:
        symbol, axis = self
        shape = symbol.shape if axis is None else with_size(symbol.shape, axis, 1)
        return Type(shape, symbol.dtype)


class Cone(NamedTuple):
    """A `graph` from the `inputs` to `root`. Those that are `varying` depend on the parameters."""

    root: Part
    inputs: list[Part]
    varying: tuple[bool, ...]
    graph: Graph


# A cone, or a node that only moves elements.
Piece: TypeAlias = Cone | GraphNode


def size_of(value: HasType) -> int:
    """Count the elements of a value whose sizes are known."""
    return int(element_count(value.shape))


class Cutter:
    """Finds the pieces of a graph whose first `count` inputs are the parameters.

    A shared value of more than `largest_shared` elements stays inside the cones that read it.
    """

    def __init__(self, graph: Graph, count: int, largest_shared: int) -> None:
        self.parameters = graph.inputs[:count]
        self.varying = set(self.parameters)
        for node in graph.nodes:
            if any(x in self.varying for x, s in zip(node.inputs, node.sources, strict=True) if s):
                self.varying.update(out for out in node.outputs if is_inexact(out.dtype))
        self._nodes = graph.nodes
        self._parameter_count = sum(map(size_of, self.parameters))
        self._largest_shared = largest_shared
        self._is_cut: dict[Symbol, bool] = {}

    def pieces(self, roots: Sequence[Symbol]) -> dict[Symbol, Piece]:
        """Give a piece for each computed value that the roots' cotangents reach, newest first."""
        reached = set(roots)
        found: dict[Symbol, Piece] = {}
        for node in reversed(self._nodes):
            for out in node.outputs:
                if out in reached and out in self.varying and size_of(out):
                    piece = found[out] = self._piece(out)
                    if isinstance(piece, Cone):
                        reached.update(part.symbol for part in piece.inputs)
                    else:
                        reached.update(node.inputs)
        return found

    def _piece(self, root: Symbol) -> Piece:
        # Of several axes, the longest leaves the least to be computed for nothing.
        axis = max(range(root.ndim), key=lambda k: int(root.shape[k]), default=None)
        if axis is not None and self._operands(Part(root, axis)) is not None:
            return self._cone(Part(root, axis))
        return root.node if root.node.op in MOVING_OPS else self._cone(Part(root, None))

    def _operands(self, part: Part) -> list[Part] | None:
        """Find what a part is computed from. Return None for a row that may read other rows."""
        symbol, axis = part
        node = symbol.node
        if axis is None:
            return [Part(x, None) for x in node.inputs]
        if (maps := axis_maps(node)) is None:
            return None
        parts = list(map(Part, node.inputs, maps[node.outputs.index(symbol)][axis]))
        followed = [x.symbol for x in parts if x.axis is not None]
        if node.op in MOVING_OPS:  # A look-up follows its indices, but reads little of its table.
            followed = [x for x in followed if x in self.varying]
        return parts if followed or node.op is prim.broadcast_to else None

    def _cone(self, root: Part) -> Cone:
        axes_needed: defaultdict[Symbol, dict[int | None, None]] = defaultdict(dict)
        axes_needed[root.symbol][root.axis] = None
        steps: dict[Part, list[Part]] = {}
        for node in reversed(self._nodes):
            for part in [Part(out, axis) for out in node.outputs for axis in axes_needed[out]]:
                is_inside = part == root or self._may_be_inside(part)
                if is_inside and (operands := self._operands(part)) is not None:
                    steps[part] = operands
                    for symbol, axis in operands:
                        axes_needed[symbol][axis] = None
        needed = (Part(symbol, axis) for symbol, axes in axes_needed.items() for axis in axes)
        inputs = [part for part in needed if part not in steps]

        def body(*given: Value) -> list[Value]:
            values = dict(zip(inputs, given, strict=True))
            with keeping_line():
                for part, operands in reversed(steps.items()):
                    values[part] = _apply(part, [values[x] for x in operands])
            return [values[root]]

        varying = tuple(part.symbol in self.varying for part in inputs)
        return Cone(root, inputs, varying, rebuild(body, [part.type for part in inputs]))

    def _may_be_inside(self, part: Part) -> bool:
        symbol, axis = part
        if symbol not in self.varying:
            # Derivative rules are simpler for a known number, such as an exponent.
            return symbol.node.op is prim.constant and axis is None
        if axis is not None:
            return True
        if symbol not in self._is_cut:
            self._is_cut[symbol] = self._is_worth_cutting(symbol)
        return not self._is_cut[symbol]

    def _is_worth_cutting(self, shared: Symbol) -> bool:
        """Tell whether multiplying by a value's own Jacobian costs less than a backward pass."""
        if size_of(shared) > self._largest_shared:
            return False
        path = BackwardSlice([shared.source], [x.source for x in self.parameters])
        return sum(map(work_of, path.wanted)) > size_of(shared) * self._parameter_count


def work_of(node: Node) -> int:
    """Estimate a backward pass through a node, in the multiply-adds of a matrix product."""
    depth = 2 * int(node.inputs[0].shape[-1]) if node.op is prim.matmul else 0
    return (8 + depth) * sum(map(size_of, node.outputs))


def _apply(part: Part, operands: Sequence[Value]) -> Value:
    symbol, axis = part
    node = symbol.node
    assert node.op is not None
    attribute_to(node)
    result = node.op(*operands, **(node.attrs if axis is None else with_rows(node.attrs, 1, axis)))
    result = result[node.outputs.index(symbol)] if node.op.multiple else result
    assert type_of(result) == part.type
    return result
