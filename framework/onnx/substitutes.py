"""Rewrites a graph into the primitives, and the dtypes, that `operators` can translate."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import prim
from framework.control.loops import apply_scan
from framework.core.graph import Graph, trace
from framework.core.pruning import prune
from framework.core.replay import evaluate
from framework.core.symbol import Symbol
from framework.onnx.formulas import FOR_EVERY_DTYPE, FOR_FLOAT64
from framework.static.rewriting import in_primitives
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


def substituted(graph: Graph) -> Graph:
    """An equivalent graph, with its gradients expanded."""
    plain = in_primitives(graph)
    with prim.prim_guard():
        result = trace(
            lambda *inputs: evaluate(plain, inputs), map(type_of, graph.inputs), _Substituting()
        )
    return prune(result)


class _Substituting(Graph):
    def append(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Any:
        if op.name in _WRAPPERS:
            return tuple(evaluate(attrs[_WRAPPERS[op.name]], inputs))
        if op.name in _ARITHMETIC or (
            isinstance(op, Elementwise | Reduction) and op.name not in _ANY_DTYPE
        ):
            kept = int(op in (prim.where, prim.select))
            if any(x.dtype in _WIDER for x in inputs[kept:]):
                result = op(
                    *inputs[:kept],
                    *(astype(x, _WIDER.get(x.dtype, x.dtype)) for x in inputs[kept:]),
                    **attrs,
                )
                return astype(result, op.result_type(inputs, attrs).dtype)
        substitute = FOR_EVERY_DTYPE.get(op.name) or _STRUCTURAL.get(op.name)
        if op.name in FOR_FLOAT64 and inputs[0].dtype == float64:
            substitute = FOR_FLOAT64[op.name]
        if substitute is not None and (result := substitute(*inputs, **attrs)) is not None:
            return result
        return super().append(
            op, inputs, {k: substituted(x) if isinstance(x, Graph) else x for k, x in attrs.items()}
        )


def _strided_unslice(x: Value, *, axis: int, start: Size, length: Size, step: int) -> Value:
    if step == 1:
        return None
    rows = move_axis(x, axis, 0)
    positions = prim.iota(size=x.shape[axis], dtype=int64) * step + prim.size_value(
        size=start, dtype=int64
    )
    return move_axis(
        prim.scatter_add(rows, positions, shape=with_size(rows.shape, 0, length)), 0, axis
    )


def _window_positions(
    sizes: Sequence[Size],
    counts: Sequence[Size],
    window: Any,
    *,
    stride: Any,
    dilation: Any,
    padding: Any,
) -> tuple[list[Value], list[Size]]:
    """For each axis, where the elements of [*counts, *window] lie in the padded operand, and its size."""
    positions, padded, rank = [], [], len(sizes)
    for axis in range(rank):
        first, offset = (
            reshaped(prim.iota(size=count, dtype=int64), with_size((1,) * 2 * rank, place, count))
            for count, place in ((counts[axis], axis), (window[axis], rank + axis))
        )
        positions.append(first * stride[axis] + offset * dilation[axis])
        reach = (counts[axis] - 1) * stride[axis] + (window[axis] - 1) * dilation[axis] + 1
        padded.append(max_size(padding[axis] + sizes[axis], reach))
    return positions, padded


def _rotated(x: Value, count: int) -> Value:
    """`x` with its first `count` axes moved to just before the last."""
    return prim.transpose(x, perm=(*range(count, x.ndim - 1), *range(count), x.ndim - 1))


def _extract_windows(x: Value, *, counts: Any, window: Any, **geometry: Any) -> Value:
    lead = x.ndim - len(window) - 1
    positions, padded = _window_positions(x.shape[lead:-1], counts, window, **geometry)
    x = _rotated(x, lead)
    for axis, length in enumerate(padded):
        if length != x.shape[axis]:
            x = prim.unslice(x, axis=axis, start=geometry["padding"][axis], length=length, step=1)
    return _rotated(prim.gather(x, *positions), 2 * len(window))


def _overlap_add(x: Value, *, sizes: Any, **geometry: Any) -> Value:
    rank = len(sizes)
    windows = _rotated(x, x.ndim - 2 * rank - 1)
    positions, padded = _window_positions(
        sizes, windows.shape[:rank], windows.shape[rank : 2 * rank], **geometry
    )
    total = prim.scatter_add(windows, *positions, shape=(*padded, *windows.shape[2 * rank :]))
    for axis, size in enumerate(sizes):
        total = prim.slice_axis(
            total, axis=axis, start=geometry["padding"][axis], size=size, step=1
        )
    return _rotated(total, rank)


def _running(combine: Callable[..., Value], start: float) -> Callable[..., Value]:
    """A running fold, as a scan. `combine` takes the total so far and a slice of each operand."""

    def fold(*operands: Value, axis: int, reverse: bool = False) -> Value:
        stacks = [move_axis(x, axis, 0) for x in operands]
        first = full(stacks[0].shape[1:], start, stacks[0].dtype)
        _, totals = apply_scan(
            lambda *xs: [combine(*xs)] * 2, [first], stacks, [], stacks[0].shape[0], reverse
        )
        return move_axis(totals, 0, axis)

    return fold


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = prim.select(prim.equal(a, b), 0, -abs(a - b))
    return prim.maximum(a, b) + prim.log1p(prim.exp(gap))


def _running_argmax(x: Value, *, axis: int) -> Value:
    def running_max(values: Value) -> Value:
        lowest = -np.inf if values.dtype.kind == "f" else np.iinfo(values.dtype).min
        return _running(prim.maximum, lowest)(values, axis=axis)

    positions = reshaped(
        prim.iota(size=x.shape[axis], dtype=int64), with_size((1,) * x.ndim, axis, x.shape[axis])
    )
    return running_max(
        prim.select(prim.equal(x, running_max(x)) | prim.not_equal(x, x), positions, 0)
    )


def _searchsorted(edges: Value, values: Value, *, right: bool) -> Value:
    edges, values = expand_dims(edges, -2), expand_dims(values, -1)
    return prim.reduce_sum(astype(edges <= values if right else edges < values, int64), -1)


_STRUCTURAL: dict[str, Callable[..., Value]] = {
    "cumprod": _running(prim.multiply, 1),
    "extract_windows": _extract_windows,
    "logcumsumexp": _running(_log_add_exp, -np.inf),
    "overlap_add": _overlap_add,
    "recurrence": _running(lambda total, factor, term: factor * total + term, 0),
    "running_argmax": _running_argmax,
    "searchsorted": _searchsorted,
    "unslice": _strided_unslice,
}
