"""Rewrites a graph into the primitives, and the dtypes, that `operators` can translate."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import prim
from framework.control.loops import apply_scan
from framework.core.graph import Graph
from framework.core.replay import evaluate
from framework.core.rewriting import rebuild
from framework.core.symbol import Symbol
from framework.onnx.elementary import FOR_EVERY_DTYPE, FOR_FLOAT64
from framework.programs.copying import in_primitives
from prim.dims import Size, max_size
from prim.dtypes import bool_, float16, float32, float64, int8, int16, int32, int64, uint8
from prim.families import Elementwise, Reduction
from prim.layout import astype, expand_dims, full, move_axis, reshaped
from prim.op import Op
from prim.operand import Attrs
from prim.shapes import type_of, with_size
from prim.value import Value

# Runtimes have few kernels for these, so arithmetic on them is done in a wider dtype.
_WIDER = {bool_: int32, uint8: int32, int8: int32, int16: int32, float16: float32}
_ARITHMETIC = {"argmax", "argsort", "cumprod", "cumsum", "matmul", "running_argmax", "scatter_add"}
_ANY_DTYPE = {
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "identity",
    "stop_gradient",
}
# Ops that differ from the graph under this attribute only in how they are differentiated.
_WRAPPERS = {"checkpoint": "body", "pylayer": "forward"}


def substitute_ops(graph: Graph) -> Graph:
    """Return an equivalent graph of translatable ops, with its gradients expanded."""
    primitives = in_primitives(graph)
    types = map(type_of, graph.inputs)
    with prim.prim_guard():
        return rebuild(lambda *inputs: evaluate(primitives, inputs), types, _SubstitutingGraph())


class _SubstitutingGraph(Graph):
    """A graph that substitutes each op as it is recorded, and so the ops of a substitute too."""

    def append(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Any:
        if op.name in _WRAPPERS:
            return tuple(evaluate(attrs[_WRAPPERS[op.name]], inputs))
        result = _apply_widened(op, inputs, attrs)
        if result is None:
            result = _apply_substitute(op, inputs, attrs)
        if result is not None:
            return result
        attrs = {key: substitute_ops(x) if isinstance(x, Graph) else x for key, x in attrs.items()}
        return super().append(op, inputs, attrs)


def _apply_widened(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Do arithmetic on a narrow dtype in a wider one. Return None if there is no need."""
    computes = isinstance(op, Elementwise | Reduction) and op.name not in _ANY_DTYPE
    if not (computes or op.name in _ARITHMETIC):
        return None
    conditions = inputs[:1] if op in (prim.where, prim.select) else []
    numbers = inputs[len(conditions) :]
    if not any(x.dtype in _WIDER for x in numbers):
        return None
    widened = [astype(x, _WIDER.get(x.dtype, x.dtype)) for x in numbers]
    result = op(*conditions, *widened, **attrs)
    return astype(result, op.result_type(inputs, attrs).dtype)


def _apply_substitute(op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Value | None:
    """Compute an op from others. Return None if it is to stay."""
    if op.name in FOR_FLOAT64 and inputs[0].dtype == float64:
        return FOR_FLOAT64[op.name](*inputs, **attrs)
    substitute = FOR_EVERY_DTYPE.get(op.name) or _STRUCTURAL.get(op.name) or op.expansion
    return None if substitute is None else substitute(*inputs, **attrs)


def _strided_unslice(x: Value, *, axis: int, start: Size, length: Size, step: int) -> Value | None:
    if step == 1:
        return None
    rows = move_axis(x, axis, 0)
    offsets = prim.iota(size=x.shape[axis], dtype=int64) * step
    positions = offsets + prim.size_value(size=start, dtype=int64)
    scattered = prim.scatter_add(rows, positions, shape=with_size(rows.shape, 0, length))
    return move_axis(scattered, 0, axis)


def _positions_along(axis: int, size: Size, rank: int) -> Value:
    """Count from 0 to `size - 1` along one of `rank` axes. The others have size 1."""
    return reshaped(prim.iota(size=size, dtype=int64), with_size((1,) * rank, axis, size))


def _window_positions(
    sizes: Sequence[Size],
    counts: Sequence[Size],
    window: Sequence[Size],
    *,
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[Size],
) -> tuple[list[Value], list[Size]]:
    """Locate the windows in the padded operand.

    Returns, for each axis, the positions of the elements of `[*counts, *window]`, and the padded
    size.
    """
    positions = []
    padded = []
    rank = len(sizes)
    for axis in range(rank):
        first = _positions_along(axis, counts[axis], 2 * rank)
        offset = _positions_along(rank + axis, window[axis], 2 * rank)
        positions.append(first * stride[axis] + offset * dilation[axis])
        reach = (counts[axis] - 1) * stride[axis] + (window[axis] - 1) * dilation[axis] + 1
        padded.append(max_size(padding[axis] + sizes[axis], reach))
    return positions, padded


def _rotate_axes(x: Value, count: int) -> Value:
    """Move the first `count` axes to just before the last."""
    return prim.transpose(x, perm=(*range(count, x.ndim - 1), *range(count), x.ndim - 1))


def _extract_windows(
    x: Value, *, counts: Sequence[Size], window: Sequence[int], **geometry: Any
) -> Value:
    batch_rank = x.ndim - len(window) - 1
    positions, padded = _window_positions(x.shape[batch_rank:-1], counts, window, **geometry)
    x = _rotate_axes(x, batch_rank)
    for axis, length in enumerate(padded):
        if length != x.shape[axis]:
            x = prim.unslice(x, axis=axis, start=geometry["padding"][axis], length=length, step=1)
    return _rotate_axes(prim.gather(x, *positions), 2 * len(window))


def _overlap_add(x: Value, *, sizes: Sequence[Size], **geometry: Any) -> Value:
    rank = len(sizes)
    windows = _rotate_axes(x, x.ndim - 2 * rank - 1)
    counts = windows.shape[:rank]
    window = windows.shape[rank : 2 * rank]
    positions, padded = _window_positions(sizes, counts, window, **geometry)
    total = prim.scatter_add(windows, *positions, shape=(*padded, *windows.shape[2 * rank :]))
    for axis, size in enumerate(sizes):
        start = geometry["padding"][axis]
        total = prim.slice_axis(total, axis=axis, start=start, size=size, step=1)
    return _rotate_axes(total, rank)


def _cumulative(combine: Callable[..., Value], start: float) -> Callable[..., Value]:
    """Write a cumulative op as a scan. `combine` takes the total and a slice of each operand."""

    def accumulate(*operands: Value, axis: int, reverse: bool = False) -> Value:
        stacks = [move_axis(x, axis, 0) for x in operands]
        first = full(stacks[0].shape[1:], start, stacks[0].dtype)
        length = stacks[0].shape[0]
        # Each total is both carried and stacked.
        _, totals = apply_scan(lambda *xs: [combine(*xs)] * 2, [first], stacks, [], length, reverse)
        return move_axis(totals, 0, axis)

    return accumulate


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = prim.select(prim.equal(a, b), 0, -abs(a - b))
    return prim.maximum(a, b) + prim.log1p(prim.exp(gap))


def _running_argmax(x: Value, *, axis: int) -> Value:
    def running_max(values: Value) -> Value:
        lowest = -np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).min
        return _cumulative(prim.maximum, lowest)(values, axis=axis)

    positions = _positions_along(axis, x.shape[axis], x.ndim)
    is_record = prim.equal(x, running_max(x)) | prim.not_equal(x, x)
    return running_max(prim.select(is_record, positions, 0))


def _searchsorted(edges: Value, values: Value, *, right: bool) -> Value:
    edges = expand_dims(edges, -2)
    values = expand_dims(values, -1)
    return prim.reduce_sum(astype(edges <= values if right else edges < values, int64), -1)


_STRUCTURAL: dict[str, Callable[..., Value | None]] = {
    "cumprod": _cumulative(prim.multiply, 1),
    "extract_windows": _extract_windows,
    "logcumsumexp": _cumulative(_log_add_exp, -np.inf),
    "overlap_add": _overlap_add,
    "recurrence": _cumulative(lambda total, factor, term: factor * total + term, 0),
    "running_argmax": _running_argmax,
    "searchsorted": _searchsorted,
    "unslice": _strided_unslice,
}
