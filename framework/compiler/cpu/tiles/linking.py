"""A region's steps, linked to their operands, as the scheduler and the code generator use them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from framework.compiler.cpu.tiles.microkernels import is_in_panels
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
    """Link each step of a region. One that has no slot gets -1.

    Weights that a product reads by panels become a step of their own, whose attribute `panels_of`
    is the shape of the matrix.
    """
    linked: list[LinkedStep] = []
    panels: dict[tuple[LinkedStep, int], LinkedStep] = {}
    for kind, width, dtype, positions, op, attrs, slot in region.steps:
        operands = [linked[position] for position in positions]
        if kind is StepKind.PRODUCT and is_in_panels(operands[1].width, dtype):
            x, weights = operands
            packed = replace(weights, attrs={"panels_of": (x.width, width)})
            operands[1] = panels.setdefault((weights, width), packed)
        slot = -1 if slot is None else slot
        linked.append(LinkedStep(kind, width, dtype, operands, op, dict(attrs), slot))
    read = {x for step in linked for x in step.operands}
    return [*panels.values(), *(x for x in linked if x.kind is not StepKind.UNIFORM or x in read)]
