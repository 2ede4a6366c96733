"""The walk that turns a graph's nodes into steps, and the ops that every backend fuses."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import prim
from framework.compiler.elementwise_composite import ElementwiseComposite
from framework.compiler.fusion.assembly import ASSEMBLERS
from framework.compiler.fusion.composites import CompositeFuser
from framework.compiler.fusion.fuser import Fuser, Located, LoopMaker, Pending
from framework.compiler.fusion.nest import COMBINERS
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.compiler.llvm.lowering import LOWERINGS
from framework.compiler.native.ops import take
from framework.core.graph import Graph
from framework.core.pruning import prune
from framework.core.symbol import GraphNode, Symbol
from prim.op import Op

# Ops that only change the strides through which their operand is read.
_VIEWS: dict[str, Callable[..., View]] = {
    "transpose": View.transpose,
    "broadcast_to": View.broadcast,
    "slice_axis": View.window,
}
_RESHAPES = ("reshape", "identity", "stop_gradient")
FUSED_OPS = frozenset(
    {*LOWERINGS, *_VIEWS, *_RESHAPES, *COMBINERS, *ASSEMBLERS, "sum_to", "matmul"}
)


class BaseSchedule:
    """The steps that compute a graph, and the buffers through which it meets its caller.

    A step is a launch of one of the backend's kernels, or an `OpCall`. The inputs are in row-major
    order, unless `strides` are given for them.
    """

    def __init__(self, graph: Graph, loops: LoopMaker, strides: Sequence[Sizes] = ()) -> None:
        self.steps: list[Any] = []
        self.inputs = [buffer_of(symbol) for symbol in graph.inputs]
        self._values: dict[Symbol, Located | Buffer] = dict(
            zip(graph.inputs, self.inputs, strict=True)
        )
        for symbol, buffer, given in zip(graph.inputs, self.inputs, strides, strict=False):
            self._values[symbol] = View(buffer, 0, buffer.shape, given)
        self._fuser = Fuser(self.steps.append, loops)
        self._composites = CompositeFuser(self._fuser)
        self.constants = self._fuser.constants

        nodes = prune(graph).nodes
        returned = set(graph.outputs)
        uses = Counter(symbol for node in nodes for symbol in node.inputs)
        for node in nodes:
            for symbol, value in zip(node.outputs, self._lower(node), strict=True):
                self._values[symbol] = value
                if isinstance(value, Pending):
                    self._fuser.count_uses(value, uses[symbol], symbol in returned)
            for value in self._pending(node.inputs):
                self._fuser.count_uses(value, -1)
            for value in self._pending((*node.inputs, *node.outputs)):
                self._fuser.close_if_finished(value)
        self.outputs = [self._for_python(symbol) for symbol in graph.outputs]

    def _lower(self, node: GraphNode) -> Sequence[Located | Buffer]:
        """Add the steps for a node, and return where its results are."""
        raise NotImplementedError

    def _multiply(self, x: Located, y: Located, shape: Sizes) -> Located:
        """Add a matrix product. Returns its elements in row-major order, but in any shape."""
        raise NotImplementedError

    def _fuse(self, op: Op, node: GraphNode) -> Sequence[Located]:
        """Do as `_lower`, for a constant, a `take`, a composite or one of the `FUSED_OPS`."""
        if op is prim.constant:
            return [self._fuser.constant(node.attrs["value"])]
        if op is take:
            return [self._fuser.take(*self._operands(node))]
        if isinstance(op, ElementwiseComposite):
            return self._composites.apply(node, self._operands(node))
        return [self._generate(op, node)]

    def _pending(self, symbols: Sequence[Symbol]) -> list[Pending]:
        values = (self._values[symbol] for symbol in symbols)
        return [value for value in values if isinstance(value, Pending)]

    def _operands(self, node: GraphNode) -> list[Located]:
        values = [self._values[symbol] for symbol in node.inputs]
        return [value.view() if isinstance(value, Buffer) else value for value in values]

    def _generate(self, op: Op, node: GraphNode) -> Located:
        fuser = self._fuser
        operands = self._operands(node)
        x = operands[0]
        (out,) = node.outputs
        shape = sizes_of(out)
        if keeps_order(node):
            return fuser.reshape(x, shape)
        if op.name in _VIEWS:
            return _VIEWS[op.name](fuser.in_memory(x), **node.attrs)
        if op.name in COMBINERS:
            return fuser.reshape(fuser.reduce_axes(op, x, node.attrs["axis"]), shape)
        if op.name == "sum_to":
            kept = (1,) * (len(x.shape) - len(shape)) + shape
            return fuser.reshape(fuser.reduce(prim.reduce_sum, x, kept), shape)
        if op.name == "matmul":
            return fuser.reshape(self._multiply(x, operands[1], shape), shape)
        if op.name in ASSEMBLERS:
            return ASSEMBLERS[op.name](fuser, shape, *operands, **node.attrs)
        return fuser.apply(op, operands, node.attrs, shape, out.dtype)

    def _for_python(self, symbol: Symbol) -> View | Buffer:
        """Put a value in memory, as a whole buffer if it is one."""
        value = self._values[symbol]
        if isinstance(value, Buffer):
            return value
        view = self._fuser.in_memory(value)
        return view.buffer if view == view.buffer.view() else view


def keeps_order(node: GraphNode) -> bool:
    """Whether the result is the operand's elements, unchanged and in the same row-major order."""
    x = node.inputs[0]
    (out,) = node.outputs
    if node.type == "transpose":
        moved = [axis for axis in node.attrs["perm"] if x.shape[axis] != 1]
        return moved == sorted(moved)
    if node.type in ("broadcast_to", "sum_to", *COMBINERS):
        return math.prod(sizes_of(x)) == math.prod(sizes_of(out))
    return node.type in _RESHAPES


def sizes_of(symbol: Symbol) -> Sizes:
    """Return the shape of a value."""
    # Only the buffers that no generated code touches may have a symbolic size.
    return cast(Sizes, symbol.shape)


def buffer_of(symbol: Symbol) -> Buffer:
    """Make a new buffer for a value."""
    return Buffer(sizes_of(symbol), symbol.dtype)
