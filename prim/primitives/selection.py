"""Elementwise ops that pass values on: unchanged, chosen by a condition, or in another dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.dtypes import bool_
from prim.errors import DTypeError
from prim.families import Elementwise, elementwise
from prim.families.elementwise import ANY, common_dtype
from prim.layout import astype, broadcast
from prim.op import Flags
from prim.operand import LITERALS, Attrs
from prim.registry import register
from prim.samples import Sample
from prim.shapes import Type, broadcast_shapes
from prim.value import Value

__all__ = ["cast", "identity", "select", "stop_gradient", "where"]

identity = elementwise(
    "identity",
    doc="The operand, as a value of its own.",
    numpy=lambda x: x,
    derivative=1,
    linear_in=[(0,)],
    accepts=ANY,
)

stop_gradient = elementwise(
    "stop_gradient",
    doc="The operand, as a constant for every derivative.",
    numpy=lambda x: x,
    derivative=None,
    accepts=ANY,
)
stop_gradient.differentiable = False


class Cast(Elementwise):
    linear = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        return Type(types[0].shape, attrs["dtype"])

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        return [astype(cotangent, operands[0].dtype)]

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        return astype(tangents[0], out.dtype)


cast = register(
    Cast(
        "cast",
        doc="The operand converted to another dtype.",
        kernel=lambda x, *, dtype: x.astype(dtype, copy=False),
        partials=[1],
        samples=[Sample((2, 3), dtype=np.dtype("float64"))],
    )
)


class Select(Elementwise):
    """Derivatives select too. Multiplying by 0 and 1 would let a NaN in from the other branch."""

    linear = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        if types[0].dtype != bool_:
            raise DTypeError("the condition must be bool")
        return Type(broadcast_shapes(*(t.shape for t in types)), common_dtype(types[1:]))

    def typed(self, operands: Sequence[Any]) -> list[Value]:
        condition, *branches = operands
        return [
            np.asarray(condition) if type(condition) in LITERALS else condition,
            *super().typed(branches),
        ]

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (True, False, False), False

    def scale(
        self, k: int, change: Value, operands: Sequence[Value], out: Value, attrs: Attrs
    ) -> Value:
        return self(operands[0], change, 0) if k == 1 else self(operands[0], 0, change)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        return broadcast(
            self(operands[0], *(0 if t is None else t for t in tangents[1:])), out.shape
        )


def _selector(name: str, doc: str) -> Select:
    def kernel(*operands: Value) -> Value:
        return np.where(*op.typed(operands))

    sample = Sample(np.array([[True, False, True], [False, False, True]]), (2, 3), (3,))
    op = Select(name, doc=doc, kernel=kernel, partials=[None, 1, 1], samples=[sample])
    return register(op)


where = _selector(
    "where",
    "The second operand where the first is true, else the third. The branch not taken adds exactly zero to "
    "every derivative, even where it is NaN or infinite.",
)

select = _selector(
    "select",
    "`where` for branches whose derivatives are finite everywhere, so that no mask need follow them.",
)
