"""The methods and operators of `Tensor`, declared here so that editors and type checkers see them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from framework import ops
from framework.core.tensor import Tensor
from framework.dygraph import accumulation
from framework.ops import in_place, indexing


def _reflected(function: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: function(other, self)


class TensorMethods:
    """`bind` copies every attribute to `Tensor`."""

    __slots__ = ()

    __add__, __radd__ = ops.add, _reflected(ops.add)
    __sub__, __rsub__ = ops.subtract, _reflected(ops.subtract)
    __mul__, __rmul__ = ops.multiply, _reflected(ops.multiply)
    __truediv__, __rtruediv__ = ops.divide, _reflected(ops.divide)
    __floordiv__, __rfloordiv__ = ops.floor_divide, _reflected(ops.floor_divide)
    __mod__, __rmod__ = ops.remainder, _reflected(ops.remainder)
    __pow__, __rpow__ = ops.pow, _reflected(ops.pow)
    __matmul__, __rmatmul__ = ops.matmul, _reflected(ops.matmul)
    __and__, __rand__ = ops.bitwise_and, _reflected(ops.bitwise_and)
    __or__, __ror__ = ops.bitwise_or, _reflected(ops.bitwise_or)
    __xor__, __rxor__ = ops.bitwise_xor, _reflected(ops.bitwise_xor)
    __lt__, __le__, __gt__, __ge__ = ops.less_than, ops.less_equal, ops.greater_than, ops.greater_equal
    __neg__, __abs__, __invert__ = ops.neg, ops.abs, ops.bitwise_not
    __getitem__ = indexing.getitem
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else ops.equal(self, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else ops.not_equal(self, other)

    def __iter__(self: Any) -> Iterator[Tensor]:
        return (self[k] for k in range(len(self)))

    grad = property(accumulation.get_grad, accumulation.set_grad)
    clear_grad = clear_gradient = accumulation.clear_gradient
    register_hook = accumulation.register_hook
    retain_grads = accumulation.retain_grads
    detach = in_place.detach
    set_value = in_place.set_value

    def backward(self: Any, grad_tensor: Tensor | None = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to `.grad` of every leaf under it. The seed defaults to ones."""
        accumulation.backward(self, grad_tensor, retain_graph)

    def cpu(self: Any) -> Tensor:
        """This tensor, which is on the CPU already."""
        return self

    def reshape(self, *shape: Any, **named: Any) -> Tensor:
        """`fw.reshape`, with the sizes as one list or one by one."""
        return ops.reshape(self, *([shape] if len(shape) > 1 else shape), **named)

    def transpose(self: Any, *perm: Any, **named: Any) -> Tensor:
        """`fw.transpose`, or, given two axes, this tensor with those two swapped."""
        if len(perm) != 2:
            return ops.transpose(self, *([perm] if len(perm) > 2 else perm), **named)
        order = list(range(self.ndim))
        order[perm[0]], order[perm[1]] = order[perm[1]], order[perm[0]]
        return ops.transpose(self, order)

    @property
    def T(self: Any) -> Tensor:
        """This tensor with its axes reversed."""
        return ops.transpose(self, range(self.ndim)[::-1])

    astype = ops.cast
    abs = ops.abs
    add = ops.add
    broadcast_to = ops.broadcast_to
    cast = ops.cast
    clone = ops.clone
    cos = ops.cos
    divide = ops.divide
    equal = ops.equal
    erf = ops.erf
    exp = ops.exp
    expm1 = ops.expm1
    flatten = ops.flatten
    log = ops.log
    log1p = ops.log1p
    matmul = ops.matmul
    max = ops.max
    maximum = ops.maximum
    mean = ops.mean
    min = ops.min
    minimum = ops.minimum
    multiply = ops.multiply
    pow = ops.pow
    rsqrt = ops.rsqrt
    sigmoid = ops.sigmoid
    sign = ops.sign
    sin = ops.sin
    split = ops.split
    sqrt = ops.sqrt
    square = ops.square
    squeeze = ops.squeeze
    subtract = ops.subtract
    sum = ops.sum
    tanh = ops.tanh
    unsqueeze = ops.unsqueeze


def bind() -> None:
    """Give `Tensor` its methods."""
    for name, attribute in vars(TensorMethods).items():
        if name not in ("__module__", "__doc__", "__slots__"):
            setattr(Tensor, name, attribute)
