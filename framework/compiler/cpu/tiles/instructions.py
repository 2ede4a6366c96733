"""A region's steps, linked to their operands, as the scheduler and the code generator use them."""

from __future__ import annotations

from dataclasses import dataclass

from framework.compiler.tiles.region import Region, StepKind
from prim.dtypes import DType
from prim.op import Op
from prim.operand import Attrs


@dataclass(eq=False)
class Instruction:
    """A `TileStep` that refers to its operands, and that is equal only to itself."""

    kind: StepKind
    width: int
    dtype: DType
    operands: list[Instruction]
    op: Op | None
    attrs: Attrs
    slot: int


def link(region: Region) -> list[Instruction]:
    """Return an instruction for each step. One that has no slot gets -1."""
    linked: list[Instruction] = []
    for step in region.steps:
        operands = [linked[position] for position in step.operands]
        slot = -1 if step.slot is None else step.slot
        linked.append(
            Instruction(
                step.kind, step.width, step.dtype, operands, step.op, dict(step.attrs), slot
            )
        )
    return linked
