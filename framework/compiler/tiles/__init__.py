"""Runs a tile of rows through a whole step, so that no intermediate is ever as long as the batch.

`regions` finds the row-wise part of a graph, which `stacks`, `row_slices` and `late_factors` keep in one piece.
`steps` restates it for one tile, `schedule` orders and
fuses those steps, `memory` lays out their scratch, `emit` and `products` generate code, and `kernel` calls it.
"""

from framework.compiler.tiles.regions import cut_row_tiles

__all__ = ["cut_row_tiles"]
