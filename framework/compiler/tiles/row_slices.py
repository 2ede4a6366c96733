"""Turns work on a slice of the rows into work on all of them, under a mask.

Losses often keep boundary points as the first rows of the batch. A slice of the rows must leave its
tile, so the backward pass would need a second phase. A mask stays inside, and since it selects, what
the other rows make of that work, NaN included, reaches nothing.
"""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

import numpy as np

import prim
from framework.compiler.passes.independence import with_rows
from framework.compiler.tiles.steps import Kind, classify
from framework.core.graph import Graph
from framework.core.replay import Replay
from framework.core.rewriting import rebuild
from framework.core.symbol import GraphNode, Symbol
from prim.dtypes import DType
from prim.layout import reshaped
from prim.shapes import type_of
from prim.value import Value

# A product on a few rows costs less in a phase of its own than on all of them.
_CHEAP = set(Kind) - {Kind.PRODUCT, Kind.CONTRACT}


class _Window(NamedTuple):
    start: int
    size: int
    step: int


class _Wide(NamedTuple):
    """A value for every row. Those in `window` are the ones that the graph asks for."""

    value: Value
    window: _Window


def mask_row_slices(graph: Graph, tiled: Collection[GraphNode], rows: int, dtype: DType) -> Graph:
    """Mask the slices of `tiled` values that are only summed, or laid back among the rows that they came from."""

    @cache
    def mask(window: _Window) -> Value:
        chosen = np.zeros(rows, bool)
        chosen[window.start + window.step * np.arange(window.size)] = True
        return prim.constant(value=chosen)

    def masked(wide: _Wide) -> Value:
        return prim.select(
            reshaped(mask(wide.window), (rows, *[1] * (wide.value.ndim - 1))), wide.value, 0
        )

    def body(*inputs: Value) -> list[Value]:
        replay, widened = Replay(graph, inputs), dict[Symbol, _Wide]()
        for node in graph.nodes:
            # Both forms of a node are recorded, and the one that nothing uses is dropped.
            replay.step(node)
            windows = {widened[x].window for x in node.inputs if x in widened}
            if node.op is prim.slice_axis and node.attrs["axis"] == 0:
                if node.inputs[0].node in tiled and node.inputs[0].shape[0] == rows:
                    window = _Window(*(node.attrs[name] for name in _Window._fields))
                    widened[node.outputs[0]] = _Wide(replay.values[node.inputs[0]], window)
            elif len(windows) == 1 and len(node.outputs) == 1 and node.op:
                (window,), (out,) = windows, node.outputs
                kind, row_wise = classify(node, window.size, dtype) or (None, [])
                padding = {"axis": 0, "start": window.start, "length": rows, "step": window.step}
                if node.op is prim.unslice and node.attrs == padding:
                    replay.values[out] = masked(widened[node.inputs[0]])
                elif kind is Kind.TOTAL:
                    replay.values[out] = prim.reduce_sum(
                        masked(widened[node.inputs[0]]), **node.attrs
                    )
                elif kind in _CHEAP and all(x in row_wise for x in node.inputs if x in widened):
                    operands = [
                        widened[x].value
                        if x in widened
                        else prim.unslice(value, **padding)
                        if x in row_wise
                        else value
                        for x, value in zip(node.inputs, replay.operands(node), strict=True)
                    ]
                    widened[out] = _Wide(node.op(*operands, **with_rows(node.attrs, rows)), window)
        return [replay.values[symbol] for symbol in graph.outputs]

    return rebuild(body, map(type_of, graph.inputs), Graph())
