"""A region's steps, linked to their operands, as the scheduler and the code generator use them."""

from __future__ import annotations

from dataclasses import dataclass

from framework.compiler.tiles.region import Region, StepKind
from prim.dtypes import DType
from prim.op import Op
from prim.operand import Attrs


@dataclass(eq=False)
class LinkedStep:
    """A `TileStep` that refers to its operands, and that is equal only to itself."""

    kind: StepKind
    width: int
    dtype: DType
    operands: list[LinkedStep]
    op: Op | None
    attrs: Attrs
    slot: int


def link(region: Region) -> list[LinkedStep]:
    """Link each step of a region. One that has no slot gets -1."""
    linked: list[LinkedStep] = []
    for kind, width, dtype, positions, op, attrs, slot in region.steps:
        operands = [linked[position] for position in positions]
        slot = -1 if slot is None else slot
        linked.append(LinkedStep(kind, width, dtype, operands, op, dict(attrs), slot))
    return linked
