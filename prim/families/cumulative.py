"""Ops that run along one axis, so that each result depends only on the elements up to it."""

from collections.abc import Sequence
from typing import Any

from prim.axis_maps import other_axes
from prim.errors import ShapeError
from prim.families.elementwise import FLOATS, common_dtype
from prim.families.general import Primitive
from prim.layout import batch_all
from prim.op import Flags, Rule
from prim.operand import Attrs
from prim.registry import register
from prim.shapes import Type, normalise_axis, same_shape
from prim.value import Value


class Cumulative(Primitive):
    """Runs along `axis` over operands of one shape: from its start or, with `reverse`, its end.

    The family supplies the type, the axis map and batching. The op states `vjp` and `jvp`, which
    must be finite where all the operands and the result are 1.
    """

    def __init__(self, name: str, *, accepts: str = FLOATS, **declaration: Any) -> None:
        super().__init__(name, infer=infer_cumulative(accepts), axis_map=other_axes, **declaration)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        return self(*batch_all(operands, batched), **{**attrs, "axis": attrs["axis"] + 1})


def infer_cumulative(accepts: str) -> Rule:
    """Make the type rule of a cumulative op that accepts the given dtype kinds."""

    def infer(*types: Type, axis: int, **_: Any) -> Type:
        shape = types[0].shape
        normalise_axis(axis, len(shape))
        if any(not same_shape(t.shape, shape) for t in types):
            raise ShapeError("the operands must have one shape")
        return Type(shape, common_dtype(types, accepts))

    return infer


def cumulative(name: str, *, numpy: Rule, **declaration: Any) -> Cumulative:
    """Register a `Cumulative` primitive."""
    return register(Cumulative(name, kernel=numpy, **declaration))
