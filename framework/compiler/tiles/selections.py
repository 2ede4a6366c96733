"""Turns work on the rows that a boolean index selects into work on all of them, under that mask.

No size then depends on the data, so the rows can stay in their tiles. Since the mask selects, what
the other rows make of that work, NaN included, reaches nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import prim
from framework.compiler.backend import HostBackend
from framework.compiler.decisions import Decision
from framework.compiler.passes.independence import axis_maps, with_rows
from framework.compiler.tiles.reasons import Tiling
from framework.core.graph import Graph
from framework.core.pruning import size_variables
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.dims import Dim, Size, substitute
from prim.dtypes import bool_, int64
from prim.layout import astype, broadcast, expand_dims, reshaped
from prim.shapes import Shape, element_count, is_concrete
from prim.value import Value

_MOVING = (
    prim.reshape,
    prim.broadcast_to,
    prim.transpose,
    prim.slice_axis,
    prim.unslice,
    prim.concat,
)


class _Selection(NamedTuple):
    """The result of a `nonzero`, the shape of its operand, and that operand as a flat mask."""

    positions: Symbol
    shape: Shape
    mask: Value


def mask_selections(
    graph: Graph, backend: HostBackend, into: Graph
) -> tuple[Graph, list[Decision]]:
    """Mask the selections whose rows are only summed, or laid back where they came from."""
    selections = [node for node in graph.nodes if node.op is prim.nonzero]
    if not selections:
        return graph, []
    masked = map_nodes(graph, _Masker(backend).visit, into)
    left = {node.line for node in masked.nodes if node.op is prim.nonzero}
    return masked, [Tiling.SELECTED.about(node) for node in selections if node.line not in left]


class _Masker:
    """Keeps each selected value also widened to all the rows. The unused form is pruned."""

    def __init__(self, backend: HostBackend) -> None:
        self._backend = backend
        self._selections: dict[Size, _Selection] = {}
        self._widened: dict[Symbol, Value] = {}

    def visit(self, node: GraphNode, replay: Replay) -> Sequence[Value] | None:
        if node.op is prim.nonzero and is_concrete(shape := node.inputs[0].shape):
            mask = reshaped(astype(replay.values[node.inputs[0]], bool_), (element_count(shape),))
            (out,) = node.outputs
            self._selections[out.shape[0]] = _Selection(out, shape, mask)
        elif node.op is prim.size_value:
            return self._count(**node.attrs)
        elif node.op is prim.gather and (selection := self._indexed(node, node.inputs[0].shape)):
            x = replay.values[node.inputs[0]]
            rows = (*selection.mask.shape, *x.shape[len(selection.shape) :])
            self._widened[node.outputs[0]] = reshaped(x, rows)
        elif node.op is prim.scatter_add and self._indexed(node, node.attrs["shape"]):
            return self._laid_back(node)
        elif node.op is prim.reduce_sum and 0 in node.attrs["axis"]:
            (x,) = node.inputs
            return [prim.reduce_sum(self._masked(x), **node.attrs)] if x in self._widened else None
        elif len(node.outputs) == 1 and node.outputs[0].ndim:
            self._apply_to_all_rows(node, replay)
        return None

    def _count(self, size: Size, dtype: object) -> list[Value] | None:
        """Compute a multiple of a selection's size from its mask."""
        for count, selection in self._selections.items():
            assert isinstance(count, Dim)
            factor = substitute(size, {str(count.variable): 1})
            if isinstance(size, Dim) and is_concrete([factor]) and size == factor * count:
                total = prim.reduce_sum(astype(selection.mask, int64), (0,)) * factor
                return [prim.cast(total, dtype=dtype)]
        return None

    def _indexed(self, node: GraphNode, shape: Shape) -> _Selection | None:
        """Find the selection whose positions, and nothing else, index a value of this shape."""
        indices = node.inputs[1:]
        if not indices or indices[0].ndim != 1 or not is_concrete(shape):
            return None
        selection = self._selections.get(indices[0].shape[0])
        if selection is None or shape[: len(indices)] != selection.shape:
            return None
        are_columns = all(_is_column(x, selection.positions, k) for k, x in enumerate(indices))
        return selection if are_columns else None

    def _laid_back(self, node: GraphNode) -> list[Value] | None:
        updates, *indices = node.inputs
        shape = node.attrs["shape"]
        is_whole = updates.shape == (*indices[0].shape, *shape[len(indices) :])
        if not is_whole or updates not in self._widened:
            return None
        return [reshaped(self._masked(updates), shape)]

    def _apply_to_all_rows(self, node: GraphNode, replay: Replay) -> None:
        op = node.op
        assert op is not None
        (out,) = node.outputs
        if out.shape[0] not in self._selections:
            return
        # A user's kernel must not see rows that were left out.
        lowering = self._backend.lowering(op, [x.dtype for x in node.inputs], node.attrs)
        if lowering is None and op not in (*_MOVING, prim.reduce_sum):
            return
        if not is_concrete(out.shape[1:]) or (maps := axis_maps(node)) is None:
            return
        broadcasts = lowering is not None or op is prim.broadcast_to
        operands = []
        for x, followed in zip(node.inputs, maps[0][0], strict=True):
            if followed == 0 and x in self._widened:
                operands.append(self._widened[x])
            elif broadcasts and is_concrete(x.shape) and (x.ndim < out.ndim or x.shape[0] == 1):
                operands.append(replay.values[x])
            else:
                return
        attrs = with_rows(node.attrs, self._selections[out.shape[0]].mask.shape[0])
        if not any(size_variables(attrs.values())):
            self._widened[out] = op(*operands, **attrs)

    def _masked(self, x: Symbol) -> Value:
        """Return `x` among all the rows, with zeros in those that are not selected."""
        mask = self._selections[x.shape[0]].mask
        widened = broadcast(self._widened[x], (*mask.shape, *x.shape[1:]))
        return prim.select(expand_dims(mask, range(1, x.ndim)), widened, 0)


def _is_column(index: Symbol, positions: Symbol, k: int) -> bool:
    """Tell whether a 1-D index is column `k` of the result of a `nonzero`."""
    x = index.node.inputs[0] if index.node.op is prim.reshape else index
    if x is positions:
        return k == 0
    is_sliced = x.node.op is prim.slice_axis and x.node.inputs[0] is positions
    return is_sliced and (x.node.attrs["axis"], x.node.attrs["start"]) == (1, k)
