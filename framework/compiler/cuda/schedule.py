"""Turns a graph's nodes into steps: kernel launches, cuBLAS products, and calls of eager ops."""

from collections.abc import Callable, Sequence

import numpy as np

import prim
from framework.compiler.cuda.complex_views import COMPLEX_VIEWS
from framework.compiler.cuda.launches import Launch
from framework.compiler.cuda.linalg import has_solver
from framework.compiler.cuda.nests import GPU_LOOPS
from framework.compiler.cuda.products import Product, lower_matmul
from framework.compiler.cuda.reasons import OnDevice, OnHost
from framework.compiler.cuda.rows import lower_add_at, lower_updated_rows, updated_rows
from framework.compiler.cuda.scans import SCANS
from framework.compiler.cuda.sorting import lower_argsort, lower_searchsorted
from framework.compiler.cuda.sources import lower_iota, lower_philox
from framework.compiler.decisions import Decision
from framework.compiler.elementwise_composite import ElementwiseComposite
from framework.compiler.fusion.fuser import Located
from framework.compiler.fusion.op_calls import OpCall, describe_bodies
from framework.compiler.fusion.schedule import FUSED_OPS, BaseSchedule, buffer_of, sizes_of
from framework.compiler.fusion.views import Buffer, Sizes, View, buffer_under
from framework.compiler.llvm.lowering import LOWERINGS
from framework.compiler.native.device import RESTATED
from framework.compiler.native.ops import take
from framework.core.device_array import dense_copy
from framework.core.graph import Graph
from framework.core.pruning import has_effects
from framework.core.row_writes import RowKernelOp, RowWriter
from framework.core.symbol import GraphNode
from prim.dims import Dim
from prim.dtypes import float16, is_complex
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import is_concrete, type_of
from prim.value import HasType

# Each takes the fuser, the result's shape, and the op's operands and attributes.
_KERNELS: dict[str, Callable[..., View]] = {
    "add_at": lower_add_at,
    "argsort": lower_argsort,
    "iota": lower_iota,
    "philox": lower_philox,
    "searchsorted": lower_searchsorted,
    **SCANS,
}
_OTHER_OPS = (prim.constant, prim.size_value, take, dense_copy, updated_rows)


class Schedule(BaseSchedule):
    """The steps for a GPU. The inputs are in row-major order, unless `strides` are given."""

    steps: list[Launch | Product | OpCall]

    def __init__(self, graph: Graph, strides: Sequence[Sizes] = ()) -> None:
        super().__init__(graph, GPU_LOOPS, strides)
        # What an optimizer gives replaces its state as a whole, so it can share one allocation.
        pairs = zip(graph.outputs, self.outputs, strict=True)
        self.state = {
            buffer_under(x) for y, x in pairs if isinstance(y.node.op, ElementwiseComposite)
        }

    def _lower(self, node: GraphNode) -> Sequence[Located | Buffer]:
        op = node.op
        assert op is not None
        fuser = self._fuser
        if not is_generated(node):
            return self._call_op(op, node)
        operands = self._operands(node)
        shape = sizes_of(node.outputs[0])
        if op is prim.size_value:
            return [fuser.constant(np.asarray(op.kernel(**node.attrs)))]
        if op is dense_copy:
            return [fuser.copy(*operands)]
        if op is updated_rows:
            return lower_updated_rows(fuser, operands, **node.attrs)
        if op is prim.concat and node.attrs["axis"] == 0:
            return [fuser.stack(operands, shape)]
        if op.name in _KERNELS:
            return [_KERNELS[op.name](fuser, shape, *operands, **node.attrs)]
        return self._fuse(op, node)

    def _multiply(self, x: Located, y: Located, shape: Sizes) -> Located:
        return lower_matmul(self._fuser, x, y, shape)

    def _call_op(self, op: Op, node: GraphNode) -> list[Buffer]:
        if has_effects(node):
            self._fuser.close_all()
        operands = [self._for_python(symbol) for symbol in node.inputs]
        results = [buffer_of(symbol) for symbol in node.outputs]
        self.steps.append(OpCall(op, node.attrs, operands, results, _describe_call(op, node)))
        return results


def is_generated(node: GraphNode) -> bool:
    """Tell whether a node, as it stands, becomes kernels and products."""
    op = node.op
    assert op is not None
    if op is prim.constant or isinstance(op, ElementwiseComposite):
        return True
    values = (*node.inputs, *node.outputs)
    if any(map(is_complex, values)):
        return False
    has_open_size = any(isinstance(size, Dim) for size in node.attrs.values())
    if has_open_size or not all(is_concrete(x.shape) and 0 not in x.shape for x in values):
        return False
    if op is prim.matmul and node.outputs[0].dtype == float16:
        return False
    return _has_kernel(op, node.inputs, node.attrs)


def stays_on_device(op: Op, operands: Sequence[HasType], attrs: Attrs) -> bool:
    """Tell whether a primitive has GPU code of any kind for such operands."""
    if op in COMPLEX_VIEWS or any(map(is_complex, operands)):
        return op in COMPLEX_VIEWS
    return (
        _has_kernel(op, operands, attrs)
        or op in RESTATED
        or op.expansion is not None
        or op is prim.nonzero
        or isinstance(op, RowKernelOp | RowWriter)
        or has_solver(op, len(operands))
    )


def _has_kernel(op: Op, operands: Sequence[HasType], attrs: Attrs) -> bool:
    if op.name in LOWERINGS:
        accepts = LOWERINGS[op.name].accepts
        return accepts is None or accepts([x.dtype for x in operands], attrs)
    return op.name in FUSED_OPS or op.name in _KERNELS or op in _OTHER_OPS


def _describe_call(op: Op, node: GraphNode) -> Decision:
    if (bodies := describe_bodies(node)) is not None:
        return bodies
    if op.reentrant:
        return OnHost.CALLS_PYTHON.about(node)
    if stays_on_device(op, node.inputs, node.attrs):
        return OnDevice.ON_ITS_OWN.about(node)
    operands = ", ".join(str(type_of(x)) for x in node.inputs)
    return OnHost.NO_KERNEL.about(node, operands=operands)
