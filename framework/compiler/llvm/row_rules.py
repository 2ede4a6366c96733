"""Lowers an update rule, written in ops, to code for one row of a table."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

import prim
from framework.compiler.backend import RowRule
from framework.compiler.fusion.views import Sizes
from framework.compiler.llvm.builder import Builder, Index, Register
from framework.compiler.llvm.lowering import lower
from framework.compiler.options import Options
from framework.compiler.pipeline import optimise
from framework.core.graph import Graph, trace
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import DType, float32, int32, int64
from prim.shapes import Type

# The arithmetic stays exactly as the rule writes it.
_ONLY_DECOMPOSE = Options(disabled=frozenset({"simplify", "tiles"}))


def trace_rule(
    rule: RowRule, row_shapes: Sequence[Sizes], width: int, scalar_count: int, dtype: DType
) -> Graph:
    """Make a graph of primitives from a row of each table, a gradient and some numbers."""
    types = [Type(shape, dtype) for shape in (*row_shapes, (width,), *[()] * scalar_count)]
    return optimise(trace(rule, types), types, _ONLY_DECOMPOSE).graph


def along_row(b: Builder, width: int, dtype: DType, body: Callable[[Index, int], None]) -> None:
    """Emit `body(column, lanes)` for each vector of a row."""
    lanes = b.target.lanes(dtype)
    whole = width - width % lanes
    with b.loop(0, whole, lanes) as loop:
        body(loop.index, lanes)
    if whole < width:
        body(whole, width - whole)


class RuleEmitter:
    """Emits one update of one row.

    A value with one number for the row is computed once. One with a number for each column is
    computed again in each pass along the row that needs it, so that it takes no memory.
    """

    def __init__(
        self,
        graph: Graph,
        addresses: Sequence[Register],
        numbers: Sequence[Register],
        is_half: Sequence[bool],
        width: int,
    ) -> None:
        self.b = addresses[0].builder
        self.is_half = is_half
        self.width = width
        self.graph = graph
        self.addresses = dict(zip(graph.inputs, addresses, strict=False))
        self.scalars = dict(zip(graph.inputs[len(addresses) :], numbers, strict=True))

    def emit(self) -> None:
        self._compute_scalars()
        along_row(self.b, self.width, self.graph.inputs[0].dtype, self._store_vectors)
        for old, new, is_half in self._state():
            if not old.shape:
                self._store(self.scalars[new], self.addresses[old], is_half)

    def _state(self) -> list[tuple[Symbol, Symbol, bool]]:
        """List each table's old row, its new row, and whether that is rounded to float16."""
        return list(zip(self.graph.inputs, self.graph.outputs, self.is_half, strict=False))

    def _compute_scalars(self) -> None:
        for symbol, address in self.addresses.items():
            if not symbol.shape:
                self.scalars[symbol] = self.b.load(address, symbol.dtype)
        for node in self.graph.nodes:
            (out,) = node.outputs
            if node.op is prim.reduce_sum:
                self.scalars[out] = self._sum_along_row(node.inputs[0])
            elif all(x in self.scalars for x in node.inputs):
                self.scalars[out] = self._apply(node, [self.scalars[x] for x in node.inputs])

    def _sum_along_row(self, symbol: Symbol) -> Register:
        b = self.b
        dtype = symbol.dtype
        sums = b.stack(b.target.vector_bytes)
        b.store(b.constant(0, dtype, b.target.lanes(dtype)), sums)

        def accumulate(column: Index, lanes: int) -> None:
            term = self._vector(symbol, self._load_vectors(column, lanes))
            b.store(b.load(sums, dtype, lanes) + term, sums)

        along_row(b, self.width, dtype, accumulate)
        return b.sum_lanes(b.load(sums, dtype, b.target.lanes(dtype)))

    def _store_vectors(self, column: Index, lanes: int) -> None:
        loaded = self._load_vectors(column, lanes)
        for old, new, is_half in self._state():
            if old.shape:
                vector = self.b.splat(self._vector(new, loaded), lanes)
                self._store(vector, self.b.offset(self.addresses[old], column, old.dtype), is_half)

    def _load_vectors(self, column: Index, lanes: int) -> dict[Symbol, Register]:
        return {
            symbol: self.b.load(self.b.offset(address, column, symbol.dtype), symbol.dtype, lanes)
            for symbol, address in self.addresses.items()
            if symbol.shape
        }

    def _vector(self, symbol: Symbol, loaded: Mapping[Symbol, Register]) -> Register:
        """Compute a value from some columns of the inputs. The builder emits no repeats."""
        if symbol in self.scalars:
            return self.scalars[symbol]
        if symbol in loaded:
            return loaded[symbol]
        return self._apply(symbol.node, [self._vector(x, loaded) for x in symbol.node.inputs])

    def _apply(self, node: GraphNode, operands: Sequence[Register]) -> Register:
        assert node.op is not None
        if not operands:
            number = np.asarray(node.op.run([], node.attrs)).item()
            return self.b.constant(number, node.outputs[0].dtype)
        if node.op is prim.reshape:
            return operands[0]
        return lower(self.b, node.op, operands, node.attrs)

    def _store(self, value: Register, address: Register, is_half: bool) -> None:
        self.b.store(_round_to_half(value) if is_half else value, address)


def _round_to_half(x: Register) -> Register:
    """Round to the nearest float16, in the wider dtype. Not every processor has an instruction."""
    b = x.builder
    magnitude = b.intrinsic("fabs", x)
    integer = int32 if x.dtype == float32 else int64
    exponent_bits = int(np.array(np.inf, x.dtype).view(integer))
    exponent = b.convert("bitcast", magnitude, integer) & exponent_bits
    binade = b.minimum(b.maximum(b.convert("bitcast", exponent, x.dtype), 2.0**-14), 2.0**16)
    # Adding this pushes out exactly the digits that float16 lacks, subnormals included.
    shift = binade * 2.0 ** (np.finfo(x.dtype).nmant - 10)
    rounded = (magnitude + shift) - shift
    return b.intrinsic("copysign", b.select(rounded > 65504.0, np.inf, rounded), x)
