"""Elementwise functions of one real operand. Integers give the default floating dtype."""

from typing import Protocol

import prim
from framework.core.shortcut import apply_unary
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import TensorLike, as_floating
from prim.op import Op

__all__ = ["cos", "erf", "exp", "expm1", "log", "log1p", "rsqrt", "sigmoid", "sin", "sqrt", "tanh"]


class Unary(Protocol):
    def __call__(self, x: TensorLike, name: str | None = None) -> Tensor: ...


def real_function(op: Op) -> Unary:
    """The public function for a floating op of one operand."""

    def function(x: TensorLike, name: str | None = None) -> Tensor:
        result = apply_unary(op, x._held) if isinstance(x, Tensor) else None
        return wrap(op(as_floating(x)) if result is None else result)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = op.__doc__
    return function


cos = real_function(prim.cos)
erf = real_function(prim.erf)
exp = real_function(prim.exp)
expm1 = real_function(prim.expm1)
log = real_function(prim.log)
log1p = real_function(prim.log1p)
sigmoid = real_function(prim.sigmoid)
sin = real_function(prim.sin)
sqrt = real_function(prim.sqrt)
tanh = real_function(prim.tanh)


def rsqrt(x: TensorLike, name: str | None = None) -> Tensor:
    """1 / sqrt(x)."""
    return wrap(prim.power(as_floating(x), exponent=-0.5))
