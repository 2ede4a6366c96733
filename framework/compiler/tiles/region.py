"""What is done to one tile of rows, as plain data that can be compared, hashed and pickled.

A value in a tile is `width` features of each row. Its features are its elements along all the
other axes, in row-major order.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from framework.compiler.native.ops import refuse_to_interpret
from prim.dtypes import DType
from prim.families import Primitive
from prim.op import Op


class StepKind(Enum):
    """What a step does. Names in backquotes are its attributes."""

    # An operand that is the same for every row. It has `shape`, which is `width` elements.
    UNIFORM = auto()
    # An operand whose first axis is the rows or, with `as_tiles`, that holds whole tiles in turn.
    LOAD = auto()
    # An elementwise op. An operand has as many features as the result, or one.
    MAP = auto()
    # The same features under another shape. Only a node has this kind: it needs no step.
    RESHAPE = auto()
    # The features from `start` on, in place.
    SLICE = auto()
    # The operands, laid into zeros at the features `starts`.
    JOIN = auto()
    # Feature k is feature `picks[k]` of the operands laid end to end, or zero for -1.
    PICK = auto()
    # Feature k is feature positions[k] of the first operand. The positions are the second, a
    # uniform int64, and always in range.
    GATHER = auto()
    # Zeros, with feature k of the first operand added to feature positions[k], in float64.
    SCATTER_ADD = auto()
    # Each row times a matrix.
    PRODUCT = auto()
    # Combines, with the elementwise `op`, runs of features that lie `stride` apart.
    REDUCE = auto()
    # Running sums in float64, forwards or in `reverse`, of `length` features `stride` apart.
    CUMSUM = auto()
    # A result that is laid out as for a LOAD.
    STORE = auto()
    # A result: the sum of the operand over all rows.
    TOTAL = auto()
    # A result: the sum, over all rows and each pair of operands, of their outer product.
    CONTRACT = auto()


SUMS = (StepKind.TOTAL, StepKind.CONTRACT)


class TileStep(NamedTuple):
    """One step of a region.

    Attributes:
        operands: The positions of earlier steps in the region.
        attrs: Pairs of a name and a value. Those of a MAP are its op's.
        slot: For a step that reads an operand of the node or writes a result, which one.
    """

    kind: StepKind
    width: int
    dtype: DType
    operands: tuple[int, ...] = ()
    op: Op | None = None
    attrs: tuple[tuple[str, Any], ...] = ()
    slot: int | None = None


@dataclass(frozen=True)
class Region:
    """The steps of one pass over any number of rows. Its products and its sums are in `dtype`."""

    dtype: DType
    steps: tuple[TileStep, ...]

    def count(self, kind: StepKind) -> int:
        """Count the steps of one kind."""
        return sum(step.kind is kind for step in self.steps)

    @property
    def multiply_adds(self) -> int:
        """The work of the products and the contractions, for each row."""
        total = 0
        for step in self.steps:
            if step.kind is StepKind.PRODUCT:
                total += step.width * self.steps[step.operands[0]].width
            elif step.kind is StepKind.CONTRACT:
                total += step.width * len(step.operands) // 2
        return total


row_tiles = Primitive(
    "row_tiles",
    doc="A `region` that a backend runs, tile by tile, over `rows` rows. The results have `types`.",
    kernel=refuse_to_interpret,
    infer=lambda *_, region, rows, types: types,
    multiple=True,
)
