"""Turns a graph's nodes into a list of steps: native launches, and calls of ops' own kernels."""

from collections.abc import Callable, Sequence

import prim
from framework.compiler.cpu.calling_convention import Launch
from framework.compiler.cpu.elimination import EliminationLaunch
from framework.compiler.cpu.householder import HouseholderLaunch
from framework.compiler.cpu.lapack import is_slow_to_transpose
from framework.compiler.cpu.loop_launch import CompiledBody, lower_loop
from framework.compiler.cpu.loops.matmul import lower_matmul
from framework.compiler.cpu.loops.nests import CPU_LOOPS
from framework.compiler.cpu.philox import PhiloxLaunch
from framework.compiler.cpu.reasons import Fallback, Native
from framework.compiler.cpu.rows.moves import is_worth_taking_natively
from framework.compiler.cpu.tiles.launches import lower_row_tiles
from framework.compiler.decisions import Decision
from framework.compiler.elementwise_composite import ElementwiseComposite
from framework.compiler.fusion.assembly import (
    LARGEST_WINDOW,
    add_to_zeros,
    has_large_overlap,
)
from framework.compiler.fusion.fuser import Located
from framework.compiler.fusion.op_calls import OpCall, describe_bodies
from framework.compiler.fusion.schedule import (
    FUSED_OPS,
    BaseSchedule,
    buffer_of,
    keeps_order,
    sizes_of,
)
from framework.compiler.fusion.views import Buffer, Sizes, View
from framework.compiler.llvm.lowering import LOWERINGS, find_lowering
from framework.compiler.native.ops import add_at, eliminate, householder, loop, philox, take
from framework.compiler.tiles.region import row_tiles
from framework.core.graph import Graph
from framework.core.pruning import has_effects
from framework.core.row_writes import RowKernelOp
from framework.core.symbol import GraphNode
from prim.dims import Dim
from prim.dtypes import float16, is_complex
from prim.families import PerMatrix
from prim.op import Op
from prim.shapes import is_concrete, type_of

_OWN_LAUNCHES: dict[Op, Callable[..., Launch]] = {
    eliminate: EliminationLaunch,
    householder: HouseholderLaunch,
    philox: PhiloxLaunch,
}


class Schedule(BaseSchedule):
    """With `owns_outputs`, each result fills a buffer that is nothing else's."""

    steps: list[Launch | OpCall]

    def __init__(
        self, graph: Graph, compile_body: Callable[[Graph], CompiledBody], owns_outputs: bool
    ) -> None:
        self._compile_body = compile_body
        self.decisions: list[Decision] = []
        super().__init__(graph, CPU_LOOPS)
        if owns_outputs:
            self._separate_outputs()

    def _separate_outputs(self) -> None:
        taken = {*self.inputs, *self.constants}
        for k, output in enumerate(self.outputs):
            view = output.view() if isinstance(output, Buffer) else output
            if view.buffer in taken or not view.is_whole:
                view = self._fuser.in_memory(self._fuser.copy(view))
            self.outputs[k] = view.buffer
            taken.add(view.buffer)

    def _lower(self, node: GraphNode) -> Sequence[Located | Buffer]:
        op = node.op
        assert op is not None
        if op is row_tiles:
            results = [buffer_of(symbol).view() for symbol in node.outputs]
            self.decisions.append(lower_row_tiles(self._fuser, node, self._operands(node), results))
            return results
        if op is loop:
            body = self._compile_body(node.attrs["body"])
            return lower_loop(self._fuser, node, self._operands(node), body)
        if op in _OWN_LAUNCHES:
            results = [buffer_of(symbol).view() for symbol in node.outputs]
            operands = list(map(self._fuser.in_memory, self._operands(node)))
            self.steps.append(_OWN_LAUNCHES[op](operands, results))
            return results
        if op is add_at:
            return [add_to_zeros(self._fuser, *self._operands(node), **node.attrs)]
        if op in (prim.constant, take) or isinstance(op, ElementwiseComposite):
            return self._fuse(op, node)
        obstacle = _obstacle(op, node)
        return self._fuse(op, node) if obstacle is None else self._call_kernel(op, node, obstacle)

    def _multiply(self, x: Located, y: Located, shape: Sizes) -> Located:
        return lower_matmul(self._fuser, x, y, shape)

    def _call_kernel(self, op: Op, node: GraphNode, decision: Decision) -> list[Buffer]:
        if has_effects(node):
            self._fuser.close_all()
        operands = [self._for_python(symbol) for symbol in node.inputs]
        if isinstance(op, PerMatrix) and is_slow_to_transpose(node.inputs[0]):
            operands[0] = self._by_columns(operands[0])
        if op is prim.gather and decision.reason is Native.ROW_KERNEL:
            table = operands[0]
            if isinstance(table, View) and not table.is_contiguous:
                decision = Fallback.STRIDED_TABLE.about(node)
        results = [buffer_of(symbol) for symbol in node.outputs]
        self.steps.append(OpCall(op, node.attrs, operands, results, decision))
        return results

    def _by_columns(self, matrices: View | Buffer) -> View:
        """Put matrices in memory with their columns contiguous, as LAPACK has them."""
        view = matrices.view() if isinstance(matrices, Buffer) else matrices
        perm = (*range(len(view.shape) - 2), -1, -2)
        return self._fuser.contiguous(view.transpose(perm)).transpose(perm)


def runs_natively(node: GraphNode) -> bool:
    """See `Backend.runs_natively`."""
    op = node.op
    assert op is not None
    if op in (prim.constant, row_tiles, loop, take, add_at, *_OWN_LAUNCHES):
        return all(
            x.dtype != float16 and not is_complex(x) and 0 not in x.shape for x in node.outputs
        )
    return isinstance(op, ElementwiseComposite) or _obstacle(op, node) is None


def _obstacle(op: Op, node: GraphNode) -> Decision | None:
    """Say what keeps a node out of the fused loops, if anything does."""
    if op.name not in FUSED_OPS or op.multiple or not node.inputs:
        return _describe_kernel(op, node)
    symbols = (*node.inputs, *node.outputs)
    if any(symbol.dtype == float16 for symbol in symbols):
        return Fallback.FLOAT16.about(node)
    if any(map(is_complex, symbols)):
        return Fallback.COMPLEX.about(node)
    has_fixed_sizes = all(is_concrete(symbol.shape) for symbol in symbols)
    if not has_fixed_sizes or isinstance(node.attrs.get("start"), Dim):
        return Fallback.DYNAMIC_SIZE.about(node)
    if any(0 in symbol.shape for symbol in symbols):
        return Fallback.EMPTY.about(node)
    if not _covers_operands(op, node):
        operands = ", ".join(str(type_of(symbol)) for symbol in node.inputs)
        attrs = "".join(f", {name}={value}" for name, value in node.attrs.items())
        return Fallback.UNSUPPORTED_OPERANDS.about(node, operands=operands + attrs)
    if op.name == "overlap_add":
        windows, image = map(sizes_of, symbols)
        if has_large_overlap(image, windows, **node.attrs):
            return Fallback.LARGE_WINDOWS.about(node, limit=LARGEST_WINDOW)
    return None


def _covers_operands(op: Op, node: GraphNode) -> bool:
    """Whether the generated code for an op handles this node's dtypes and attributes."""
    kind = node.outputs[0].dtype.kind
    if op.name in LOWERINGS:
        return find_lowering(op, [x.dtype for x in node.inputs], node.attrs) is not None
    if op.name == "matmul":
        return kind == "f"
    if op.name in ("sum_to", "overlap_add"):
        return kind != "b" or keeps_order(node)
    return True


def _describe_kernel(op: Op, node: GraphNode) -> Decision:
    """Say what the kernel is of an op that the fused loops do not know."""
    if (bodies := describe_bodies(node)) is not None:
        return bodies
    if op.reentrant:
        return Fallback.CALLS_PYTHON.about(node)
    if isinstance(op, RowKernelOp):
        return Native.ROW_KERNEL.about(node)
    if op is prim.gather and len(node.inputs) == 2:
        if not all(is_concrete(symbol.shape) for symbol in node.inputs):
            return Fallback.DYNAMIC_SIZE.about(node)
        is_native = is_worth_taking_natively(*node.inputs)
        return (Native.ROW_KERNEL if is_native else Fallback.SMALL_GATHER).about(node)
    return Fallback.NO_LOWERING.about(node)
