"""Turns work on a slice of the rows into work on all of them, under a mask.

Losses often keep boundary points as the first rows of the batch. A slice of the rows must leave
its tile, so the backward pass would need a second phase. A mask stays inside. Since it selects,
what the other rows make of that work, NaN included, reaches nothing.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.compiler.effects import has_open_size
from framework.compiler.resizing import computed
from framework.compiler.tiles.classification import Batch, Role
from framework.compiler.tiles.phases import Partition
from framework.compiler.tiles.region import StepKind
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.layout import reshaped
from prim.operand import Attrs
from prim.shapes import with_size
from prim.value import Value


class _Window(NamedTuple):
    """The rows that a slice takes."""

    start: int
    size: int
    step: int


def mask_row_slices(partition: Partition[Any], batch: Batch) -> tuple[Graph, GraphNode] | None:
    """Mask the slices of rows that are only summed, or laid back among the rows they came from.

    Returns the new graph and the first slice that was masked, or None if none was.
    """
    masker = _Masker(batch, partition.linked)
    if not any(map(masker.is_row_slice, partition.graph.nodes)):
        return None
    graph = map_nodes(partition.graph, masker.visit)
    return (graph, masker.first_slices[next(iter(masker.masks))]) if masker.masks else None


class _Masker:
    """Keeps each sliced value also widened to all the rows. The unused form is pruned."""

    def __init__(self, batch: Batch, linked: Mapping[GraphNode, Role]) -> None:
        self._batch = batch
        self._linked = linked
        self._widened: dict[Symbol, Value] = {}
        self._windows: dict[Symbol, _Window] = {}
        self._row_axes: dict[Symbol, int] = {}
        self.first_slices: dict[_Window, GraphNode] = {}
        self.masks: dict[_Window, Value] = {}

    def is_row_slice(self, node: GraphNode) -> bool:
        if node.op is not prim.slice_axis or has_open_size(node):
            return False
        role = self._linked.get(node.inputs[0].node)
        axis = node.attrs["axis"]
        return (
            role is not None
            and role.axis == axis
            and node.inputs[0].shape[axis] == self._batch.rows
        )

    def visit(self, node: GraphNode, replay: Replay) -> Sequence[Value] | None:
        if self.is_row_slice(node):
            window = _Window(*(node.attrs[name] for name in _Window._fields))
            self.first_slices.setdefault(window, node)
            self._widen(node.outputs[0], replay.values[node.inputs[0]], window, node.attrs["axis"])
            return None

        windows = {self._windows[x] for x in node.inputs if x in self._windows}
        if len(windows) != 1:
            return None
        (window,) = windows
        first = node.inputs[0]
        if node.op is prim.unslice and node.attrs == self._padding(window, self._row_axes[first]):
            return [self._masked(first)]
        role = self._batch._replace(rows=window.size).classify(node, self._row_axes)
        # A product on a few rows costs less in a phase of its own than on all of them.
        if not isinstance(role, Role) or node.op is prim.matmul:
            return None
        if role.kind is StepKind.TOTAL:
            return [prim.reduce_sum(self._masked(first), **node.attrs)]
        self._apply_to_all_rows(node, role, window, replay)
        return None

    def _apply_to_all_rows(
        self, node: GraphNode, role: Role, window: _Window, replay: Replay
    ) -> None:
        operands = []
        for x, axis in zip(node.inputs, role.operand_axes, strict=True):
            if x in self._widened:
                if axis != self._row_axes[x]:
                    return
                operands.append(self._widened[x])
            elif axis is None:
                operands.append(replay.values[x])
            else:
                operands.append(prim.unslice(replay.values[x], **self._padding(window, axis)))
        assert node.op is not None and role.axis is not None
        result = node.op(*operands, **role.attrs_for(node, self._batch.rows))
        self._widen(node.outputs[0], result, window, role.axis)

    def _widen(self, x: Symbol, value: Value, window: _Window, axis: int) -> None:
        self._widened[x] = value
        self._windows[x] = window
        self._row_axes[x] = axis

    def _padding(self, window: _Window, axis: int) -> Attrs:
        """Return the attributes with which `unslice` lays a window among all the rows."""
        rows = self._batch.rows
        return {"axis": axis, "start": window.start, "length": rows, "step": window.step}

    def _masked(self, x: Symbol) -> Value:
        """Return `x` among all the rows, with zeros outside its window."""
        rows = self._batch.rows
        window = self._windows[x]
        if window not in self.masks:
            self.masks[window] = prim.constant(value=computed(_mask, rows, *window))
        axis = self._row_axes[x]
        mask = reshaped(self.masks[window], with_size((1,) * x.ndim, axis, rows))
        return prim.select(mask, self._widened[x], 0)


def _mask(rows: int, start: int, size: int, step: int) -> np.ndarray:
    inside = np.zeros(rows, bool)
    inside[start::step][:size] = True
    return inside
