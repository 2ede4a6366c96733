"""Draws a graph as SVG, in rows, with data flowing down."""

from __future__ import annotations

import html
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import networkx

_CHARACTER_WIDTH = 7.3
_BOX_HEIGHT = 38
_ROW_HEIGHT = 72
_GAP = 18
_LONGEST_LABEL = 40
_FILLS = {"input": "#dbeafe", "constant": "#f3f4f6", "gradient": "#fde7c7"}
_ARROW = (
    '<defs><marker id="primgrad-arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" '
    'markerHeight="7" orient="auto"><path d="M0 0L8 4L0 8z" fill="#6b7280"/></marker></defs>'
)


class _Box(NamedTuple):
    centre: float
    top: float
    width: float


def svg(graph: networkx.MultiDiGraph) -> str:
    """Draw a graph from `Program.to_networkx`, whose nodes are in topological order."""
    boxes = _layout(graph)
    # Room at the sides for the edges that bow out.
    reach = max((abs(box.centre) + box.width / 2 for box in boxes.values()), default=0) + 3 * _GAP
    height = max((box.top for box in boxes.values()), default=0) + _BOX_HEIGHT + _GAP
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * reach:.0f}" height="{height:.0f}" '
        f'viewBox="{-reach:.0f} 0 {2 * reach:.0f} {height:.0f}" font-family="monospace" '
        'font-size="12" text-anchor="middle">',
        _ARROW,
        f'<rect x="{-reach:.0f}" width="100%" height="100%" fill="white"/>',
    ]
    for source, user, position in graph.edges(keys=True):
        along = (position + 1) / (graph.in_degree(user) + 1)
        parts.append(_edge(boxes[source], boxes[user], along))
    parts += [_node(boxes[node], **facts) for node, facts in graph.nodes(data=True)]
    return "\n".join([*parts, "</svg>\n"])


def _rows(graph: networkx.MultiDiGraph) -> list[list[int]]:
    """Put each node below its operands, and just above its first use."""
    depth: dict[int, int] = {}
    for node in graph:
        depth[node] = max((depth[source] + 1 for source in graph.predecessors(node)), default=0)
    for node in reversed(list(graph)):
        depth[node] = min((depth[user] - 1 for user in graph.successors(node)), default=depth[node])
    rows: list[list[int]] = [[] for _ in range(max(depth.values(), default=-1) + 1)]
    for node, row in depth.items():
        rows[row].append(node)
    return rows


def _layout(graph: networkx.MultiDiGraph) -> dict[int, _Box]:
    boxes: dict[int, _Box] = {}

    def operands_centre(node: int) -> float:
        return fmean([boxes[source].centre for source in graph.predecessors(node)] or [0.1])

    for number, row in enumerate(_rows(graph)):
        row.sort(key=operands_centre)  # So that few edges cross.
        lengths = [
            max(len(_short(graph.nodes[node][line])) for line in ("label", "results"))
            for node in row
        ]
        widths = [length * _CHARACTER_WIDTH + _GAP for length in lengths]
        left = -(sum(widths) + _GAP * (len(row) - 1)) / 2
        for node, width in zip(row, widths, strict=True):
            boxes[node] = _Box(left + width / 2, _GAP + number * _ROW_HEIGHT, width)
            left += width + _GAP
    return boxes


def _edge(source: _Box, user: _Box, along: float) -> str:
    """Draw an arrow that ends at the fraction `along` of the top of `user`."""
    x0 = source.centre
    y0 = source.top + _BOX_HEIGHT
    x1 = user.centre + (along - 0.5) * user.width
    y1 = user.top
    # An edge that skips rows bows out, so that it does not hide behind the boxes between.
    side = 1 if x0 + x1 > 0 else -1
    bow = 0 if y1 - y0 < _ROW_HEIGHT else side * (source.width / 2 + 3 * _GAP)
    middle = (y1 - y0) / (3 if bow else 2)
    return (
        f'<path d="M{x0:.0f} {y0:.0f}C{x0 + bow:.0f} {y0 + middle:.0f} '
        f'{x1 + bow:.0f} {y1 - middle:.0f} {x1:.0f} {y1:.0f}" '
        'fill="none" stroke="#6b7280" marker-end="url(#primgrad-arrow)"/>'
    )


def _node(box: _Box, type: str, label: str, results: str, line: str) -> str:
    return (
        f"<g><title>{_escaped(f'{label}: {results} {line}')}</title>"
        f'<rect x="{box.centre - box.width / 2:.0f}" y="{box.top:.0f}" width="{box.width:.0f}" '
        f'height="{_BOX_HEIGHT}" rx="6" fill="{_FILLS.get(type, "white")}" stroke="#374151"/>'
        f'<text x="{box.centre:.0f}" y="{box.top + 16:.0f}" font-weight="bold">'
        f"{_escaped(_short(label))}</text>"
        f'<text x="{box.centre:.0f}" y="{box.top + 31:.0f}" fill="#4b5563">'
        f"{_escaped(_short(results))}</text></g>"
    )


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _escaped(text: str) -> str:
    # XML has no way at all to hold most control characters.
    return html.escape("".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text))
