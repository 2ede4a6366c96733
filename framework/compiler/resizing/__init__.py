"""Reuses the work of compiling for a graph that differs from an earlier one only in its sizes.

The compiler runs once on `traced` sizes, which act as integers and note every use on a tape. For
other sizes the tape is replayed. If each comparison comes out as it did, the compiler would take
the same path again, so its result is the old one with new numbers, which a `template` fills in.
Choices by cost are comparisons too, so no plan serves a size that it does not suit.

`structure` takes the sizes out of a graph. `plans` keeps the tapes and the templates of
one function, and `planner` applies that to the passes and to a backend.
"""

from framework.compiler.resizing.planner import PlannedGraph, Planner, lower
from framework.compiler.resizing.template import Unsized
from framework.compiler.resizing.traced import as_count, byte_count, computed, computed_items

__all__ = [
    "PlannedGraph",
    "Planner",
    "Unsized",
    "as_count",
    "byte_count",
    "computed",
    "computed_items",
    "lower",
]
