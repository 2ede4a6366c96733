"""Linear and bilinear ops. They state their transposes; the forward derivative is the op itself."""

from collections.abc import Sequence
from typing import Any

from prim.families.general import Primitive
from prim.layout import add_up
from prim.op import Flags, Rule
from prim.operand import Attrs
from prim.registry import register
from prim.value import Value


class LinearOp(Primitive):
    """An op that is linear in its first operand. Any others are indices.

    `transpose(cotangent, x, *indices, **attrs)` may read only the shape and dtype of `x`.
    `fills_zeros` says that some elements of the result may come from no element of `x`, and `mixes`
    that each is a sum of many, with weights that may cancel.
    """

    linear = True

    def __init__(
        self,
        name: str,
        *,
        transpose: Rule,
        fills_zeros: bool = False,
        mixes: bool = False,
        **declaration: Any,
    ) -> None:
        super().__init__(name, **declaration)
        self.transpose = transpose
        self.fills_zeros = fills_zeros
        self.mixes = mixes
        self.differentiable = True

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (False, *(True,) * (len(wanted) - 1)), False

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        return [self.transpose(cotangent, *operands, **attrs), *[None] * (len(operands) - 1)]

    def has_jvp(self, attrs: Attrs) -> bool:
        return True

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        return self(tangents[0], *operands[1:], **attrs)


class BilinearOp(Primitive):
    """An op that is linear in each of its two operands.

    `transposes[k](cotangent, x, y, **attrs)` may read only the shape and dtype of operand `k`.
    """

    def __init__(self, name: str, *, transposes: tuple[Rule, Rule], **declaration: Any) -> None:
        super().__init__(name, **declaration)
        self.transposes = transposes
        self.differentiable = True

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return wanted[::-1], False

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        return [
            transpose(cotangent, *operands, **attrs) if is_wanted else None
            for transpose, is_wanted in zip(self.transposes, wanted, strict=True)
        ]

    def has_jvp(self, attrs: Attrs) -> bool:
        return True

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        dx, dy = tangents
        x, y = operands
        through_x = None if dx is None else self(dx, y, **attrs)
        through_y = None if dy is None else self(x, dy, **attrs)
        return add_up([through_x, through_y])


def linear(name: str, *, numpy: Rule, **declaration: Any) -> LinearOp:
    """Register a `LinearOp` primitive."""
    return register(LinearOp(name, kernel=numpy, **declaration))


def bilinear(name: str, *, numpy: Rule, **declaration: Any) -> BilinearOp:
    """Register a `BilinearOp` primitive."""
    return register(BilinearOp(name, kernel=numpy, **declaration))
