"""Decides, for each batch of rows in a graph, whether tiles would be quicker, and records why."""

from typing import NamedTuple

import prim
from framework.compiler.backend import Backend, backend_for
from framework.compiler.decisions import Decision
from framework.compiler.tiles.classification import (
    TILE_DTYPES,
    Batch,
    axis_map_of,
    weight_bytes,
    width_of,
)
from framework.compiler.tiles.hoisting import hoist_late_factors
from framework.compiler.tiles.outlining import outline_phases
from framework.compiler.tiles.phases import Obstacle, Partition
from framework.compiler.tiles.reasons import Refusal, Tiling
from framework.compiler.tiles.region import StepKind
from framework.compiler.tiles.row_slices import mask_row_slices
from framework.compiler.tiles.stacks import is_stacked, unstack_products
from framework.core.graph import Graph
from framework.core.pruning import has_effects
from framework.core.symbol import GraphNode, Symbol

_FEWEST_ROWS = 8
# With more, as under batch normalisation, computing rows again costs more than tiling saves.
_MOST_PHASES = 3
# Wide layers need this many rows for each feature, to pay for each thread's own gradients.
_ROWS_PER_FEATURE = 4
# Moving a feature into or out of a tile must be repaid by computing this many there.
_COMPUTED_PER_TRANSFER = 3


class _Candidate(NamedTuple):
    """A way to tile a batch, and the rewrites that led to it."""

    partition: Partition
    rewrites: list[Decision]


def cut_row_tiles(
    graph: Graph, hoist: bool, backend: Backend | None = None
) -> tuple[Graph, list[Decision]]:
    """Replace each phase of each batch that is worth tiling with a `row_tiles` node.

    With `hoist` the graph may gain results, which `hoist_late_factors` explains.
    """
    backend = backend or backend_for()
    batches = _find_batches(graph, backend)
    if not batches:
        return graph, [Tiling.NO_PRODUCT.about()]
    # A hoisted graph may have to run again, which nobody must be able to see.
    hoist = hoist and not any(map(_is_observable, graph.nodes))
    decisions: list[Decision] = []
    objections = {}
    for batch in batches:
        if batch not in (remaining := _find_batches(graph, backend) if decisions else batches):
            continue
        if objection := _objection_to_batch(batch, remaining[batch]):
            objections[batch] = objection
            continue
        partition, rewrites = _with_fewest_phases(Partition(graph, batch), hoist)
        if objection := _objection_to_partition(partition, remaining[batch]):
            objections[batch] = objection
            continue
        graph, kernels = outline_phases(partition)
        decisions += [*rewrites, *_describe(partition, kernels)]
    # The products of a batch that was refused may have joined another's tiles since.
    remaining = _find_batches(graph, backend) if decisions else batches
    for batch, product in remaining.items():
        if batch in objections and not (len(batches) > 1 and _multiplies_directions(product)):
            decisions.append(objections[batch])
    return graph, decisions


def _multiplies_directions(product: GraphNode) -> bool:
    """Check for one row, or a few constant ones: the tangents that all a batch's points share."""
    left = product.inputs[0]
    return left.shape[0] == 1 or (left.node.op is prim.constant and left.shape[0] < _FEWEST_ROWS)


def _is_observable(node: GraphNode) -> bool:
    return has_effects(node) or (node.op is not None and node.op.reentrant)


def _find_batches(graph: Graph, backend: Backend) -> dict[Batch, GraphNode]:
    """Find the row counts of the layers' inputs, largest first, each with its first product.

    A product whose left factor is transposed is a weight's gradient, and has no rows of its own.
    """
    batches: dict[Batch, GraphNode] = {}
    transposed: set[Symbol] = set()
    for node in graph.nodes:
        if len(node.outputs) != 1 or node.outputs[0].ndim != 2:
            continue
        if node.op is prim.matmul:
            left = node.inputs[0]
            if left not in transposed:
                batches.setdefault(Batch(int(left.shape[0]), left.dtype, backend), node)
        elif _is_transposed(node, transposed):
            transposed.add(node.outputs[0])
    return dict(sorted(batches.items(), key=lambda item: -item[0].rows))


def _is_transposed(node: GraphNode, transposed: set[Symbol]) -> bool:
    """Check whether the columns of a matrix were rows, given the earlier ones whose were."""
    if node.op is prim.transpose:
        return node.inputs[0] not in transposed
    if transposed.isdisjoint(node.inputs) or (axis_map := axis_map_of(node)) is None:
        return False
    followed = [x for x, axis in zip(node.inputs, axis_map[1], strict=True) if axis == 1]
    return bool(followed) and transposed.issuperset(followed)


def _with_fewest_phases(partition: Partition, hoist: bool) -> _Candidate:
    """Try, in turn, the rewrites that keep a backward pass in its forward pass's phase."""
    batch = partition.batch
    rows = batch.rows
    candidates = [_Candidate(partition, [])]

    def add(graph: Graph, rewrite: Decision) -> Partition:
        candidates.append(_Candidate(Partition(graph, batch), [*candidates[-1].rewrites, rewrite]))
        return candidates[-1].partition

    for node in partition.graph.nodes:
        if node.op is prim.matmul and is_stacked(node.inputs[0], rows):
            unstacked = unstack_products(partition.graph, batch)
            partition = add(unstacked, Tiling.UNSTACKED.about(node, rows=rows))
            break
    if partition.phase_count > 1 and (masked := mask_row_slices(partition)):
        graph, row_slice = masked
        partition = add(graph, Tiling.MASKED.about(row_slice, rows=rows))
    if hoist and partition.phase_count > 1:
        hoisted = hoist_late_factors(partition.graph, partition.linked)
        if hoisted is not None:
            add(hoisted, Tiling.HOISTED.about(partition.obstacle_before(1).node, rows=rows))
    # With no phase at all, nothing is tiled.
    return min(candidates, key=lambda candidate: candidate.partition.phase_count or float("inf"))


def _objection_to_batch(batch: Batch, product: GraphNode) -> Decision | None:
    if batch.dtype not in TILE_DTYPES:
        return Tiling.DTYPE.about(product, rows=batch.rows, dtype=batch.dtype)
    if batch.rows < _FEWEST_ROWS:
        return Tiling.TOO_FEW_ROWS.about(product, rows=batch.rows, needed=_FEWEST_ROWS)
    return None


def _objection_to_partition(partition: Partition, first_product: GraphNode) -> Decision | None:
    """Say why these tiles would be slower than ordinary loops, if they would."""
    rows = partition.batch.rows
    if not partition.members:
        for node, verdict in partition.verdicts.items():
            if verdict in (Refusal.WEIGHTS_TOO_LARGE, Refusal.EMPTY) and node.op is prim.matmul:
                return _about_product(partition.batch, Obstacle(node, verdict))
        return Tiling.ONLY_OUTER_PRODUCTS.about(first_product, rows=rows)

    exits = partition.exits()
    stored = {node.outputs[0] for node in partition.stored}
    for obstacle in exits:
        if obstacle.node.op is prim.matmul and not stored.isdisjoint(obstacle.node.inputs):
            return _about_product(partition.batch, obstacle)
    if partition.phase_count > _MOST_PHASES:
        node, cause = partition.obstacle_before(1)
        phases = partition.phase_count
        return Tiling.TOO_MANY_PHASES.about(node, rows=rows, phases=phases, cause=cause)

    products = [node for node, role in partition.members.items() if role.kind is StepKind.PRODUCT]
    widest = max(products, key=_layer_width)
    width = _layer_width(widest)
    needed = _ROWS_PER_FEATURE * width
    if width > partition.batch.backend.tile_limits.narrow_width and rows < needed:
        return Tiling.TOO_FEW_ROWS_FOR_WIDTH.about(widest, rows=rows, width=width, needed=needed)

    if not _repays_transfers(partition):
        if not exits:
            return Tiling.TOO_LITTLE_WORK.about(first_product, rows=rows)
        return Tiling.MOSTLY_TRANSFERS.about(exits[0].node, rows=rows, cause=exits[0].cause)
    return None


def _about_product(batch: Batch, obstacle: Obstacle) -> Decision:
    node, cause = obstacle
    if cause is not Refusal.WEIGHTS_TOO_LARGE:
        return Tiling.PRODUCT_OUTSIDE.about(node, rows=batch.rows, cause=cause)
    size = weight_bytes(node, batch.rows)
    limit = batch.backend.tile_limits.weight_bytes
    return Tiling.WEIGHTS_TOO_LARGE.about(node, rows=batch.rows, size=size, limit=limit)


def _layer_width(product: GraphNode) -> int:
    return int(max(product.inputs[1].shape))


def _repays_transfers(partition: Partition) -> bool:
    """Weigh the features that the tiles load and store against those that they compute."""
    transferred = set()
    computed = 0
    for node, role in partition.members.items():
        for x, axis in role.row_operands(node):
            if not partition.is_in_tile(x, axis):
                transferred.add((x, axis))
        if role.axis == 0:
            computed += width_of(node.outputs[0], 0)
    transferred.update(
        (node.outputs[0], partition.members[node].axis or 0) for node in partition.stored
    )
    return _COMPUTED_PER_TRANSFER * sum(width_of(*pair) for pair in transferred) <= computed


def _describe(partition: Partition, kernels: list[GraphNode]) -> list[Decision]:
    """Record each phase, what it waits for, and the other nodes at which the tiles end."""
    rows = partition.batch.rows
    decisions = []
    for number, kernel in enumerate(kernels, 1):
        region = kernel.attrs["region"]
        decisions.append(
            Tiling.TILED.about(
                kernel,
                rows=rows,
                phase=number,
                products=region.count(StepKind.PRODUCT),
                contractions=region.count(StepKind.CONTRACT),
                multiply_adds=region.multiply_adds,
            )
        )
    reported = set()
    for phase in range(1, partition.phase_count):
        node, cause = partition.obstacle_before(phase)
        reported.add((node.op, node.line))
        decisions.append(Tiling.NEW_PHASE.about(node, rows=rows, phase=phase + 1, cause=cause))
    for node, cause in partition.exits():
        if (node.op, node.line) not in reported:
            reported.add((node.op, node.line))
            decisions.append(Tiling.LEAVES_TILES.about(node, rows=rows, cause=cause))
    return decisions
