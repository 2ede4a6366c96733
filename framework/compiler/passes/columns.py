"""Takes apart the small stacks that derivatives are joined into, such as a Hessian at each point.

Whatever is then picked from a stack, or summed over it, is restated on single derivatives. Those
that nothing reads vanish, and the sum in a trace can collapse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import prim
from framework.compiler.passes.independence import (
    axis_maps,
    result_row_axes,
)
from framework.compiler.passes.markers import pending
from framework.compiler.passes.rewrites import constant_of
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.layout import add_up, broadcast, full, reshaped
from prim.operand import recording
from prim.shapes import Shape, element_count, is_concrete
from prim.value import HasType, Value

_MOST_COLUMNS = 1024
_WIDEST_DERIVATIVE = 16
# Beyond this, columns take minutes to compile, and so many derivatives end in reverse mode anyway.
_MOST_NODES = 10_000
MOVING_OPS = (prim.reshape, prim.transpose, prim.slice_axis, prim.unslice, prim.concat, prim.gather)
# A sum of derivatives collapses through these.
_ARITHMETIC = (prim.add, prim.subtract, prim.negative, prim.multiply)


class _Columns(NamedTuple):
    """A value whose rows lie along `axes`, as a `[rows, 1]` column for each element of a row."""

    columns: Sequence[Value]
    axes: range


def separate_columns(graph: Graph, into: Graph) -> Graph:
    """Restate each op that narrows or adds to a stack of derivatives on its columns."""
    stacks: dict[Symbol, _Columns] = {}
    # The values that are several derivatives side by side, or that come from such.
    joined: set[Symbol] = set()

    def visit(node: GraphNode, replay: Replay) -> list[Value] | None:
        if len(node.outputs) != 1 or not (out := node.outputs[0]).ndim:
            return None
        if node.op is pending:
            stack = _of_derivative(node, replay)
        else:
            stack = _through(node, replay, stacks)
        if stack is None:
            return None
        stacks[out] = stack
        if node.op is prim.concat or not joined.isdisjoint(node.inputs):
            joined.add(out)
        widths = [len(stacks[x].columns) for x in node.inputs if x in joined]
        is_sum = bool(widths) and node.op in (prim.add, prim.subtract)
        is_narrower = len(stack.columns) < max(widths, default=0)
        return [_joined(stack, out)] if is_sum or is_narrower else None

    return map_nodes(graph, visit, into)


def is_worth_separating(graph: Graph) -> bool:
    """Tell whether any pending derivatives are joined, in a graph of moderate size."""
    if len(graph.nodes) > _MOST_NODES:
        return False
    derived: set[Symbol] = set()
    for node in graph.nodes:
        if node.op is pending or not derived.isdisjoint(node.inputs):
            if node.op is prim.concat and node.attrs["axis"] != 0:
                return True
            derived.update(node.outputs)
    return False


def _of_derivative(node: GraphNode, replay: Replay) -> _Columns | None:
    """A column of a derivative is the derivative of a column."""
    (base,) = node.inputs
    # Points on a grid take several axes.
    spans = (range(count) for count in range(1, base.ndim + 1))
    axes = next((span for span in spans if _is_narrow(base, span, _WIDEST_DERIVATIVE)), None)
    if axes is None:
        return None
    if element_count(_row_shape(base, axes)) == 1:
        return _Columns(_split(replay.apply(node)[0], axes), axes)
    return _Columns([pending(x, **node.attrs) for x in _split(replay.values[base], axes)], axes)


def _through(node: GraphNode, replay: Replay, stacks: dict[Symbol, _Columns]) -> _Columns | None:
    """Apply an op to columns, if it has some among its operands and keeps their rows apart."""
    is_stack = tuple(x in stacks for x in node.inputs)
    if not any(is_stack) or node.op not in (*MOVING_OPS, *_ARITHMETIC, prim.reduce_sum):
        return None
    (out,) = node.outputs
    spans = {x: stacks[x].axes for x in node.inputs if x in stacks}
    axes = (result_row_axes(node, is_stack, spans) or {}).get(out)
    if axes is None or not _is_narrow(out, axes, _MOST_COLUMNS):
        return None
    zeros = full((element_count(out.shape[axes.start : axes.stop]), 1), 0, out.dtype)
    if node.op is prim.reshape:
        return _Columns(stacks[node.inputs[0]].columns, axes)

    # The op is traced by applying it to the numbers of the columns, from 1.
    (axis_map,) = axis_maps(node) or [()]
    columns = [zeros]
    numbers = []
    for k, x in enumerate(node.inputs):
        followed = [source for axis in axes if (source := axis_map[axis][k]) is not None]
        own_axes = range(followed[0], followed[0] + len(axes)) if followed else range(0)
        if not followed and node.op in MOVING_OPS:
            if x.dtype.kind == "f" or (indices := constant_of(x)) is None:
                return None
            numbers.append(np.asarray(indices))
            continue
        if followed != list(own_axes) or not _is_narrow(x, own_axes, _MOST_COLUMNS):
            return None
        own = stacks[x].columns if x in stacks else _split(replay.values[x], own_axes)
        shape = tuple(map(int, _row_shape(x, own_axes)))
        numbers.append(len(columns) + np.arange(len(own)).reshape(shape))
        columns += own
    found = _apply_by_number(node, numbers, columns)
    return None if found is None else _Columns([broadcast(x, zeros.shape) for x in found], axes)


def _apply_by_number(
    node: GraphNode, numbers: Sequence[np.ndarray], columns: Sequence[Value]
) -> list[Value] | None:
    op = node.op
    assert op is not None
    if op in _ARITHMETIC:
        return [op(*(columns[k] for k in own)) for own in np.broadcast(*numbers)]
    if op is prim.reduce_sum:
        summed = node.attrs["axis"]
        terms = np.moveaxis(numbers[0], summed, range(len(summed)))
        by_result = terms.reshape(np.prod(terms.shape[: len(summed)], dtype=int), -1).T
        return [add_up([columns[k] for k in own]) for own in by_result]
    try:
        with recording(None):
            picks = op(*numbers, **node.attrs)
    except IndexError:
        return None  # The op itself raises when it runs.
    return [columns[k] for k in picks.flat]


def _row_shape(x: HasType, axes: range) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _is_narrow(x: Symbol, axes: range, limit: int) -> bool:
    if not is_concrete(x.shape) or 0 in x.shape:
        return False
    return bool(element_count(_row_shape(x, axes)) <= limit)


def _rows_first(ndim: int, axes: range) -> list[int]:
    return [*axes, *(axis for axis in range(ndim) if axis not in axes)]


def _split(x: Value, axes: range) -> list[Value]:
    """Give the columns of a value. One with no axes of rows counts as a single row."""
    width = int(element_count(_row_shape(x, axes)))
    rows = element_count(x.shape[axes.start : axes.stop])
    flat = reshaped(prim.transpose(x, perm=tuple(_rows_first(x.ndim, axes))), (rows, width))
    return [prim.slice_axis(flat, axis=1, start=k, size=1, step=1) for k in range(width)]


def _joined(stack: _Columns, like: Symbol) -> Value:
    order = _rows_first(like.ndim, stack.axes)
    rows = reshaped(prim.concat(*stack.columns, axis=1), [like.shape[axis] for axis in order])
    return prim.transpose(rows, perm=tuple(map(order.index, range(like.ndim))))
