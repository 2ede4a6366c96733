"""Plans how tiles of rows go through a whole step, so that no intermediate is as long as the batch.

`tiling` decides whether to tile each batch. `classification` finds the nodes that a tile can
carry, and `phases` splits them into passes over the rows; `stacks`, `row_slices` and `hoisting`
rewrite a graph to need fewer. `outlining` replaces each phase by a `row_tiles` node, whose
`region` is plain data for a backend to compile. What is left, `chunks` outlines in the same way as
loops over the `slices` of some points.
"""

from framework.compiler.tiles.chunks import cut_chunks
from framework.compiler.tiles.reasons import Refusal, Tiling
from framework.compiler.tiles.selections import mask_selections
from framework.compiler.tiles.tiling import cut_row_tiles

__all__ = ["Refusal", "Tiling", "cut_chunks", "cut_row_tiles", "mask_selections"]
