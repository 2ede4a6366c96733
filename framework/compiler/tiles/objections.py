"""Says why tiles would be slower than ordinary loops, where they would."""

import prim
from framework.compiler.decisions import Decision
from framework.compiler.resizing import as_count
from framework.compiler.tiles.classification import TILE_DTYPES, Batch, weight_bytes, width_of
from framework.compiler.tiles.phases import Obstacle, Partition
from framework.compiler.tiles.reasons import Refusal, Tiling
from framework.compiler.tiles.region import StepKind
from framework.core.symbol import GraphNode
from prim.shapes import element_count, is_concrete

_FEWEST_ROWS = 8
# With more, as under batch normalisation, computing rows again costs more than tiling saves.
MOST_PHASES = 3
# Wide layers need this many rows for each feature, to pay for each thread's own gradients.
_ROWS_PER_FEATURE = 4
# With so many Taylor streams through the same weights, half as many rows do.
_MANY_STREAMS = 4
# Moving a feature into or out of a tile must be repaid by computing this many there.
_COMPUTED_PER_TRANSFER = 3
# In multiply-adds: what moving a feature costs, and what computing one in a tile saves. Fitted to
# networks 20 to 128 wide with a NumPy op between two layers.
_TRANSFER_COST = 40
_SAVING_PER_FEATURE = 6


def objection_to_batch(batch: Batch, product: GraphNode) -> Decision | None:
    """Object to a batch's dtype or size, whatever is done with its rows."""
    if batch.dtype not in TILE_DTYPES:
        return Tiling.DTYPE.about(product, rows=batch.rows, dtype=batch.dtype)
    if batch.rows < _FEWEST_ROWS:
        return Tiling.TOO_FEW_ROWS.about(product, rows=batch.rows, needed=_FEWEST_ROWS)
    return None


def objection_to_partition(
    partition: Partition[Batch], first_product: GraphNode
) -> Decision | None:
    """Object to these phases, naming the node that is most to blame."""
    if not partition.members:
        return _objection_to_products(partition, first_product)
    return (
        _objection_to_layers_outside(partition)
        or _objection_to_phase_count(partition)
        or _objection_to_width(partition)
        or _objection_to_overhead(partition, first_product)
    )


def _objection_to_products(partition: Partition[Batch], first_product: GraphNode) -> Decision:
    """Say why no product of the batch starts a region."""
    rows = partition.batch.rows
    for node, verdict in partition.verdicts.items():
        is_layer = node.op is prim.matmul and node.inputs[0].shape[:-1] == (rows,)
        if is_layer and isinstance(verdict, Refusal):
            return _about_product(partition.batch, Obstacle(node, verdict))
    return Tiling.ONLY_OUTER_PRODUCTS.about(first_product, rows=rows)


def _objection_to_layers_outside(partition: Partition[Batch]) -> Decision | None:
    stored = {node.outputs[0] for node in partition.stored}
    for obstacle in partition.exits():
        if obstacle.node.op is prim.matmul and not stored.isdisjoint(obstacle.node.inputs):
            return _about_product(partition.batch, obstacle)
    return None


def _about_product(batch: Batch, obstacle: Obstacle) -> Decision:
    node, cause = obstacle
    if cause is not Refusal.WEIGHTS_TOO_LARGE:
        return Tiling.PRODUCT_OUTSIDE.about(node, rows=batch.rows, cause=cause)
    size = weight_bytes(node, batch.rows)
    limit = batch.backend.tile_limits.weight_bytes
    return Tiling.WEIGHTS_TOO_LARGE.about(node, rows=batch.rows, size=size, limit=limit)


def _objection_to_phase_count(partition: Partition[Batch]) -> Decision | None:
    phases = partition.phase_count
    if phases <= MOST_PHASES:
        return None
    node, cause = partition.obstacle_before(1)
    return Tiling.TOO_MANY_PHASES.about(node, rows=partition.batch.rows, phases=phases, cause=cause)


def _objection_to_width(partition: Partition[Batch]) -> Decision | None:
    rows = partition.batch.rows
    products = [node for node, role in partition.members.items() if role.kind is StepKind.PRODUCT]
    weights = {node: partition.members[node].weights(node) for node in products}
    widest = max(products, key=lambda product: sorted(weights[product].shape, reverse=True))
    width = as_count(max(weights[widest].shape))
    streams = sum(weights[product] is weights[widest] for product in products)
    needed = _ROWS_PER_FEATURE * width // (2 if streams >= _MANY_STREAMS else 1)
    if width <= partition.batch.backend.tile_limits.narrow_width or rows >= needed:
        return None
    return Tiling.TOO_FEW_ROWS_FOR_WIDTH.about(widest, rows=rows, width=width, needed=needed)


def _objection_to_overhead(
    partition: Partition[Batch], first_product: GraphNode
) -> Decision | None:
    """Weigh what the tiles load, store and compute again against what they compute."""
    rows = partition.batch.rows
    in_tiles = [node for node, role in partition.members.items() if role.axis == 0]
    computed = sum(width_of(node.outputs[0], 0) for node in in_tiles)
    transferred = _transferred_features(partition)
    if _COMPUTED_PER_TRANSFER * transferred > computed:
        exits = partition.exits()
        if not exits:
            return Tiling.TOO_LITTLE_WORK.about(first_product, rows=rows)
        node, cause = max(exits, key=_largest_operand)
        return Tiling.MOSTLY_TRANSFERS.about(node, rows=rows, cause=cause)

    # A phase in which rows meet is worth its time, since it keeps memory flat.
    phases = partition.phase_count
    obstacles = map(partition.obstacle_before, range(1, phases))
    detours = [x for x in obstacles if x.cause not in (Refusal.SUMS_ROWS, Refusal.MIXES_ROWS)]
    if not detours:
        return None
    overhead = _TRANSFER_COST * transferred + _repeated_multiply_adds(partition)
    if overhead <= _SAVING_PER_FEATURE * computed:
        return None
    node, cause = detours[0]
    return Tiling.PHASES_COST_MORE.about(node, rows=rows, phases=phases, cause=cause)


def _largest_operand(obstacle: Obstacle) -> int:
    shapes = [x.shape for x in obstacle.node.inputs if is_concrete(x.shape)]
    return max((as_count(element_count(shape)) for shape in shapes), default=0)


def _transferred_features(partition: Partition[Batch]) -> int:
    """Count the features of a row that are loaded into the tiles or stored from them."""
    transferred = set()
    stored = set(partition.stored)
    for node, role in partition.members.items():
        for x, axis in role.row_operands(node):
            if not partition.is_in_tile(x, axis):
                transferred.add((x, axis))
        if node in stored and role.axis is not None:
            transferred.add((node.outputs[0], role.axis))
    return sum(width_of(x, axis) for x, axis in transferred)


def _repeated_multiply_adds(partition: Partition[Batch]) -> int:
    """Count, for one row, the work of the products that later phases compute again."""
    return sum(
        as_count(element_count(partition.members[node].weights(node).shape))
        for phase in range(1, partition.phase_count)
        for node in partition.computed_in(phase)
        if partition.members[node].kind is StepKind.PRODUCT and partition.phase[node] < phase
    )
