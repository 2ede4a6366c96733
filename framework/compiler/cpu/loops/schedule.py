"""Turns a graph's nodes into a list of steps: native launches, and calls of ops' own kernels."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import prim
from framework.compiler.cpu.llvm.lowering import can_lower
from framework.compiler.cpu.loops.assembly import ASSEMBLERS
from framework.compiler.cpu.loops.fusion import Fuser, Located, Pending
from framework.compiler.cpu.loops.kernels import Launch
from framework.compiler.cpu.loops.matmul import lower_matmul
from framework.compiler.cpu.loops.nest_kernel import FOLDS
from framework.compiler.cpu.loops.views import Buffer, Sizes, View
from framework.compiler.cpu.tiles.kernel import TileKernel
from framework.compiler.tiles.region import row_tiles
from framework.core.graph import Graph
from framework.core.pruning import has_effects, prune
from framework.core.symbol import GraphNode, Symbol
from prim.dims import Dim
from prim.dtypes import float16
from prim.op import Op
from prim.operand import Attrs


class Fallback(NamedTuple):
    """A node that runs by its op's own kernel. A bare buffer is handed over as the array that it is."""

    op: Op
    attrs: Attrs
    operands: list[View | Buffer]
    results: list[Buffer]


Step: TypeAlias = Launch | Fallback


class Schedule:
    """The steps that compute a graph, and the buffers through which it meets its caller."""

    def __init__(self, graph: Graph) -> None:
        self.steps: list[Step] = []
        self.inputs = [_buffer(symbol) for symbol in graph.inputs]
        self._values: dict[Symbol, Located | Buffer] = dict(
            zip(graph.inputs, self.inputs, strict=True)
        )
        self._fuser = Fuser(self.steps.append)
        self.constants = self._fuser.constants

        nodes, returned = prune(graph).nodes, set(graph.outputs)
        uses = Counter(symbol for node in nodes for symbol in node.inputs)
        for node in nodes:
            for symbol, value in zip(node.outputs, self._lower(node), strict=True):
                self._values[symbol] = value
                if isinstance(value, Pending):
                    self._fuser.expect(value, uses[symbol], symbol in returned)
            for value in self._pending(node.inputs):
                self._fuser.expect(value, -1)
            for value in self._pending((*node.inputs, *node.outputs)):
                self._fuser.settle(value)
        self.outputs = [self._handed_over(symbol) for symbol in graph.outputs]

    def _pending(self, symbols: tuple[Symbol, ...]) -> list[Pending]:
        return [value for symbol in symbols if isinstance(value := self._values[symbol], Pending)]

    def _lower(self, node: GraphNode) -> list[Any]:
        assert node.op is not None
        if node.type == "constant":
            return [self._fuser.constant(node.attrs["value"])]
        if all(map(_suits_native_code, (*node.inputs, *node.outputs))):
            values = [self._values[symbol] for symbol in node.inputs]
            operands = [value.view() if isinstance(value, Buffer) else value for value in values]
            if (result := self._native(node, operands)) is not None:
                return [result]
        if has_effects(node):
            self._fuser.close_all()
        results = [_buffer(symbol) for symbol in node.outputs]
        op = node.op
        attrs = node.attrs
        if op is row_tiles:
            op = Op(op.name, doc="", kernel=TileKernel(**attrs))
            op.multiple = True
            attrs = {}
        self.steps.append(Fallback(op, attrs, [self._handed_over(x) for x in node.inputs], results))
        return results

    def _native(self, node: GraphNode, operands: list[Located]) -> Located | None:
        op, attrs, fuser = node.op, node.attrs, self._fuser
        if op is None or op.multiple or not operands or isinstance(attrs.get("start"), Dim):
            return None
        x, shape, dtype = operands[0], _sizes(node.outputs[0]), node.outputs[0].dtype
        if _keeps_order(node):
            return self._reshape(x, shape)
        if op.name in _WINDOWS:
            return _WINDOWS[op.name](fuser.in_memory(x), **attrs)
        if can_lower(op, [operand.dtype for operand in operands], attrs):
            return fuser.apply(op, operands, attrs, shape, dtype)
        if op.name in FOLDS:
            kept = tuple(1 if axis in attrs["axis"] else size for axis, size in enumerate(x.shape))
            return self._reshape(fuser.reduce(op, x, kept), shape)
        if op.name == "sum_to" and dtype.kind != "b":
            kept = (1,) * (len(x.shape) - len(shape)) + shape
            return self._reshape(fuser.reduce(prim.reduce_sum, x, kept), shape)
        if op.name == "matmul" and dtype.kind == "f":
            return self._reshape(lower_matmul(fuser, x, operands[1], shape), shape)
        if op.name in ASSEMBLERS:
            return ASSEMBLERS[op.name](fuser, shape, *operands, **attrs)
        return None

    def _reshape(self, x: Located, shape: Sizes) -> Located:
        if isinstance(x, Pending):
            return Pending(x.term, shape)
        return x.reshape(shape) or Pending(self._fuser.copy(x).term, shape)

    def _handed_over(self, symbol: Symbol) -> View | Buffer:
        """The value as Python code will get it."""
        value = self._values[symbol]
        if isinstance(value, Buffer):
            return value
        view = self._fuser.in_memory(value)
        return view.buffer if view == view.buffer.view() else view


_WINDOWS: dict[str, Callable[..., View]] = {
    "transpose": View.transpose,
    "broadcast_to": View.broadcast,
    "slice_axis": View.window,
}


def _keeps_order(node: GraphNode) -> bool:
    """Whether the result is the operand's elements, unchanged and in the same row-major order."""
    x, (out,) = node.inputs[0], node.outputs
    if node.type == "transpose":
        moved = [axis for axis in node.attrs["perm"] if x.shape[axis] != 1]
        return moved == sorted(moved)
    if node.type in ("broadcast_to", "sum_to", *FOLDS):
        return math.prod(_sizes(x)) == math.prod(_sizes(out))
    return node.type in ("reshape", "identity", "stop_gradient")


def _suits_native_code(symbol: Symbol) -> bool:
    return symbol.dtype != float16 and all(
        isinstance(size, int) and size > 0 for size in symbol.shape
    )


def _sizes(symbol: Symbol) -> Sizes:
    return symbol.shape  # type: ignore[return-value]


def _buffer(symbol: Symbol) -> Buffer:
    return Buffer(_sizes(symbol), symbol.dtype)
