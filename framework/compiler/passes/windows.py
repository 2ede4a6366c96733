"""Finds the batches whose derivatives are read on only some of their rows.

Scripts often send boundary and interior points through the network as one tensor, differentiate all
of it, and then slice the interior rows out. The boundary rows would carry every stream for nothing.
This is only an estimate of what a cut saves: any cut gives the same results.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import prim
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.compiler.effects import has_open_size
from framework.compiler.passes.independence import axis_maps, row_axes_of
from framework.compiler.passes.markers import pending, variable
from framework.compiler.resizing import as_count
from framework.core.graph import Graph
from framework.core.symbol import GraphNode, Symbol
from prim.shapes import element_count

# Each piece compiles its own copy of the network. To repay that, the rows outside the window must
# be one in so many, and a stream must take so many multiply-adds on them.
_LEAST_SHARE = 8
_LEAST_WORK = 4_000_000


class Window(NamedTuple):
    """The rows from `start` up to `stop`."""

    start: int
    stop: int

    def sizes(self, rows: int) -> list[int]:
        """Give the sizes of the pieces that this cuts a batch into."""
        return [size for size in (self.start, self.stop - self.start, rows - self.stop) if size]


def derivative_windows(graph: Graph) -> dict[Symbol, Window]:
    """Give each target that is worth cutting the rows on which its highest derivative is read."""
    nodes = [node for node in graph.nodes if node.op is gradient]
    requests = [GradientRequest.of(node.inputs, node.attrs) for node in nodes]
    if any(request.blocked or request.stacked for request in requests):
        return {}
    # A pending derivative names its variable, which must then stay whole.
    if any(node.op is pending or has_open_size(node) for node in graph.nodes):
        return {}
    if not any(node.op is prim.slice_axis and node.attrs["axis"] == 0 for node in graph.nodes):
        return {}
    read = _rows_read(graph)
    windows: dict[Symbol, list[Window]] = defaultdict(list)
    for node, request in zip(nodes, requests, strict=True):
        for target, result in zip(request.targets, node.outputs, strict=True):
            if result in read and target.node.op is variable:
                windows[target].append(read[result])
    narrowest = {x: min(found, key=lambda w: w.stop - w.start) for x, found in windows.items()}
    return {x: window for x, window in narrowest.items() if _pays(graph, x, window)}


def _rows_read(graph: Graph) -> dict[Symbol, Window]:
    """Find, for each value, the smallest window of its first axis that the outputs need."""
    read: dict[Symbol, Window] = {}

    def note(x: Symbol, window: Window | None) -> None:
        if x.ndim:
            window = window or Window(0, as_count(x.shape[0]))
            read[x] = _hull([window, read.get(x, window)])

    for x in graph.outputs:
        note(x, None)
    for node in reversed(graph.nodes):
        windows = [read[out] for out in node.outputs if out in read]
        window = _hull(windows) if windows else None
        for k, x in enumerate(node.inputs):
            note(x, window and _operand_window(node, k, window))
    return read


def _hull(windows: Sequence[Window]) -> Window:
    return Window(min(x.start for x in windows), max(x.stop for x in windows))


def _operand_window(node: GraphNode, k: int, window: Window) -> Window | None:
    """Find the rows of operand `k` that some rows of a result need. None stands for all."""
    if node.op is prim.slice_axis and node.attrs["axis"] == 0 and node.attrs["step"] == 1:
        return Window(window.start + node.attrs["start"], window.stop + node.attrs["start"])
    if node.op is gradient:
        return window if node.inputs[k].shape[:1] == node.outputs[0].shape[:1] else None
    maps = None if len(node.outputs) > 1 else axis_maps(node)
    return window if maps and maps[0][0][k] == 0 else None


def _pays(graph: Graph, target: Symbol, window: Window) -> bool:
    rows = as_count(target.shape[0])
    outside = rows - (window.stop - window.start)
    if not outside or not 0 <= window.start < window.stop <= rows:
        return False
    by_rows = row_axes_of(graph, target)
    layers = [node for node in graph.nodes if node.op is prim.matmul and node.outputs[0] in by_rows]
    weights = [x for node in layers for x in node.inputs if x not in by_rows]
    work = outside * sum(as_count(element_count(x.shape)) for x in weights)
    # In this order, a small network's plan serves every share.
    return work >= _LEAST_WORK and outside * _LEAST_SHARE >= rows
