"""Decides, for each batch of rows in a graph, how to tile it, and records why."""

from typing import NamedTuple

import prim
from framework.compiler.backend import HostBackend
from framework.compiler.decisions import Decision
from framework.compiler.tiles.batch_sizes import find_batches, multiplies_directions
from framework.compiler.tiles.classification import Batch
from framework.compiler.tiles.hoisting import hoist_late_factors
from framework.compiler.tiles.objections import objection_to_batch, objection_to_partition
from framework.compiler.tiles.outlining import outline_phases
from framework.compiler.tiles.phases import Partition
from framework.compiler.tiles.reasons import Tiling
from framework.compiler.tiles.region import StepKind
from framework.compiler.tiles.row_slices import mask_row_slices
from framework.compiler.tiles.stacks import is_stacked, unstack_products
from framework.core.graph import Graph
from framework.core.symbol import GraphNode


class _Candidate(NamedTuple):
    """A way to tile a batch, and the rewrites that led to it."""

    partition: Partition[Batch]
    rewrites: list[Decision]


def cut_row_tiles(graph: Graph, hoist: bool, backend: HostBackend) -> tuple[Graph, list[Decision]]:
    """Replace each phase of each batch that is worth tiling with a `row_tiles` node.

    With `hoist` the graph may gain results, which `hoist_late_factors` explains.
    """
    batches = find_batches(graph, backend)
    if not batches:
        return graph, [Tiling.NO_PRODUCT.about()]
    decisions: list[Decision] = []
    objections = {}
    # The products of one batch may join another's tiles, as those of a stack do.
    remaining = batches
    for batch in batches:
        if batch not in remaining:
            continue
        product = remaining[batch]
        if objection := objection_to_batch(batch, product):
            if len(batches) == 1 or not multiplies_directions(product):
                objections[batch] = objection
            continue
        partition, rewrites = _with_fewest_phases(Partition(graph, batch), hoist)
        if objection := objection_to_partition(partition, product):
            objections[batch] = objection
            continue
        graph, kernels = outline_phases(partition)
        decisions += [*rewrites, *_describe(partition, kernels)]
        remaining = find_batches(graph, backend)
    return graph, decisions + [objections[batch] for batch in remaining if batch in objections]


def _with_fewest_phases(partition: Partition[Batch], hoist: bool) -> _Candidate:
    """Try, in turn, the rewrites that keep a backward pass in its forward pass's phase."""
    batch = partition.batch
    rows = batch.rows
    candidates = [_Candidate(partition, [])]

    def add(graph: Graph, rewrite: Decision) -> Partition[Batch]:
        candidates.append(_Candidate(Partition(graph, batch), [*candidates[-1].rewrites, rewrite]))
        return candidates[-1].partition

    for node in partition.graph.nodes:
        if node.op is prim.matmul and is_stacked(node.inputs[0], rows):
            unstacked = unstack_products(partition.graph, batch)
            partition = add(unstacked, Tiling.UNSTACKED.about(node, rows=rows))
            break
    if partition.phase_count > 1 and (masked := mask_row_slices(partition, batch)):
        graph, row_slice = masked
        partition = add(graph, Tiling.MASKED.about(row_slice, rows=rows))
    if hoist and partition.phase_count > 1:
        hoisted = hoist_late_factors(partition.graph, partition.linked)
        if hoisted is not None:
            add(hoisted, Tiling.HOISTED.about(partition.obstacle_before(1).node, rows=rows))
    # With no phase at all, nothing is tiled.
    return min(candidates, key=lambda candidate: candidate.partition.phase_count or float("inf"))


def _describe(partition: Partition[Batch], kernels: list[GraphNode]) -> list[Decision]:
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
    if partition.kept:
        first = next(iter(partition.kept))
        facts = {"values": len(partition.kept), "size": partition.kept_bytes}
        decisions.append(Tiling.KEPT.about(first, rows=rows, **facts))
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
