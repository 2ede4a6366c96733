"""Elementwise ops that pass values on: unchanged, chosen by a condition, or in another dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.casting import convert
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
from prim.value import Scalar, Value

__all__ = ["cast", "finite_or", "identity", "select", "stop_gradient", "where"]

identity = elementwise(
    "identity",
    doc="Return the operand as a value of its own.",
    numpy=lambda x: x,
    derivative=1,
    linear_in=[(0,)],
    accepts=ANY,
)

stop_gradient = elementwise(
    "stop_gradient",
    doc="Return the operand as a constant for every derivative.",
    numpy=lambda x: x,
    derivative=None,
    accepts=ANY,
)
stop_gradient.differentiable = False


class Cast(Elementwise):
    """The conversion to another dtype, whose derivatives convert too."""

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
        doc="Convert the operand to another dtype.",
        kernel=convert,
        partials=[1],
        samples=[Sample((2, 3), dtype=np.dtype("float64"))],
    )
)


class Selection(Elementwise):
    """An op that chooses between two branches.

    Its derivatives select too. Multiplying by 0 and 1 would let a NaN in from the other branch.
    """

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
        self, k: int, tangent: Value, operands: Sequence[Value], out: Value, attrs: Attrs
    ) -> Value:
        return self(operands[0], tangent, 0) if k == 1 else self(operands[0], 0, tangent)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        branches = [0 if tangent is None else tangent for tangent in tangents[1:]]
        return broadcast(self(operands[0], *branches), out.shape)


def _selector(name: str, doc: str) -> Selection:
    def kernel(*operands: np.ndarray | Scalar) -> Any:
        arrays: list[Any] = op.typed(operands)
        return np.where(*arrays)

    sample = Sample(np.array([[True, False, True], [False, False, True]]), (2, 3), (3,))
    op = Selection(name, doc=doc, kernel=kernel, partials=[None, 1, 1], samples=[sample])
    return register(op)


where = _selector(
    "where",
    "Take the second operand where the first is true, else the third. The branch not taken adds "
    "exactly zero to every derivative, even where it is NaN or infinite.",
)

select = _selector(
    "select",
    "Choose as `where` does, between branches whose derivatives are finite everywhere, so that "
    "no mask need follow them.",
)

finite_or = elementwise(
    "finite_or",
    doc="Take the first operand where it is finite, else the second, which is the same quantity "
    "computed with more care. The derivatives are those of the first throughout.",
    numpy=lambda x, fallback: np.where(np.isfinite(x), x, fallback),
    derivative=(1, 0),
)
finite_or.linear = True
finite_or.expansion = lambda x, fallback: select(abs(x) < np.inf, x, fallback)
