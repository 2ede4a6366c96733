"""What users who come from torch type on a tensor. Each either works or says what to write."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any, NoReturn

from framework import ops
from framework.core.places import as_place
from framework.core.reported_shape import UnknownSize
from framework.core.tensor import Tensor
from framework.dygraph import accumulation
from framework.ops import in_place
from prim.dims import Dim
from prim.dtypes import SUPPORTED
from prim.shapes import element_count
from prim.value import Value


class _Count(int):
    """`Tensor.size`: the number of elements, as in Paddle."""

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "Tensor.size is the number of elements. For torch's size(), write x.shape or x.shape[axis]."
        )


class _UnknownCount(UnknownSize):
    __slots__ = ()
    __call__ = _Count.__call__


class _Data(Tensor):
    """A tensor without history, whose in-place changes reach its owner, as those of `x.data` are expected to."""

    def __init__(self, owner: Tensor) -> None:
        self._held, self._owner = owner.detach().value, owner

    def rebind(self, value: Value) -> None:
        super().rebind(value)
        self._owner.overwrite(value)


def _sizes(given: tuple[Any, ...]) -> Any:
    return given[0] if len(given) == 1 else given


def _activation(name: str) -> Callable[..., Tensor]:
    def method(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        from framework.nn import (
            functional,  # Not at the top: `import framework` leaves `nn` unloaded.
        )

        return getattr(functional, name)(x, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"`fw.nn.functional.{name}`."
    return method


class TorchHabits:
    __slots__ = ()

    @property
    def size(self: Any) -> Any:
        """The number of elements."""
        count = element_count(self.shape)
        return _UnknownCount(count.terms) if isinstance(count, Dim) else _Count(count)

    @property
    def requires_grad(self: Any) -> builtins.bool:
        """The opposite of `stop_gradient`."""
        return not self.stop_gradient

    @requires_grad.setter
    def requires_grad(self: Any, required: builtins.bool) -> None:
        self.stop_gradient = not required

    def requires_grad_(self: Any, requires_grad: builtins.bool = True) -> Tensor:
        """Set `requires_grad`, and return this tensor."""
        self.stop_gradient = not requires_grad
        return self

    @property
    def data(self: Any) -> Tensor:
        """This tensor without its history. Assigning to it, or changing it in place, changes this tensor."""
        return _Data(self)

    @data.setter
    def data(self: Any, value: Any) -> None:
        in_place.set_value(self, value)

    @property
    def device(self: Any) -> Any:
        """`place`."""
        return self.place

    def to(
        self: Any, *targets: Any, dtype: Any = None, device: Any = None, blocking: Any = None
    ) -> Tensor:
        """This tensor in another dtype, or in that of another tensor. The only device is the CPU."""
        for target in targets:
            if isinstance(target, Tensor):
                dtype = target.dtype
            elif isinstance(target, type) or str(target) in map(str, SUPPORTED):
                dtype = target
            else:
                device = target
        as_place(device)
        return self if dtype is None or self.dtype == dtype else ops.cast(self, dtype)

    def cuda(self: Any, *_: Any, **__: Any) -> Tensor:
        """Raises: there is no GPU place."""
        return self.to("gpu")

    def contiguous(self: Any) -> Tensor:
        """This tensor. Its layout in memory never shows."""
        return self

    def dim(self: Any) -> builtins.int:
        """`ndim`."""
        return self.ndim

    def view(self, *shape: Any) -> Tensor:
        """`reshape`. The result shares no later change with this tensor."""
        return ops.reshape(self, _sizes(shape))

    def view_as(self, other: Tensor) -> Tensor:
        """`reshape` to the shape of another tensor."""
        return ops.reshape(self, other.shape)

    def permute(self, *perm: Any) -> Tensor:
        """`transpose`."""
        return ops.transpose(
            self, perm[0] if len(perm) == 1 and not isinstance(perm[0], builtins.int) else perm
        )

    def repeat(self, *counts: Any) -> Tensor:
        """`tile`."""
        return ops.tile(self, _sizes(counts))

    def new_zeros(self: Any, *shape: Any, dtype: Any = None) -> Tensor:
        """Zeros in this tensor's dtype."""
        return ops.zeros(_sizes(shape), self.dtype if dtype is None else dtype)

    def new_ones(self: Any, *shape: Any, dtype: Any = None) -> Tensor:
        """Ones in this tensor's dtype."""
        return ops.ones(_sizes(shape), self.dtype if dtype is None else dtype)

    def type_as(self, other: Tensor) -> Tensor:
        """This tensor in the dtype of another."""
        return self.to(other)

    def half(self) -> Tensor:
        """This tensor as float16."""
        return self.to("float16")

    def float(self) -> Tensor:
        """This tensor as float32."""
        return self.to("float32")

    def double(self) -> Tensor:
        """This tensor as float64."""
        return self.to("float64")

    def int(self) -> Tensor:
        """This tensor as int32."""
        return self.to("int32")

    def long(self) -> Tensor:
        """This tensor as int64."""
        return self.to("int64")

    def bool(self) -> Tensor:
        """This tensor as bool."""
        return self.to("bool")

    is_cuda = False
    relu, softmax, log_softmax = (
        _activation("relu"),
        _activation("softmax"),
        _activation("log_softmax"),
    )
    ndimension = dim
    reshape_as = view_as
    retain_grad = accumulation.retain_grads
    zero_grad = accumulation.clear_gradient
    clamp, clamp_ = ops.clip, in_place.in_place(ops.clip)
    sub, sub_ = ops.subtract, in_place.in_place(ops.subtract)
    mul, mul_ = ops.multiply, in_place.in_place(ops.multiply)
    div, div_ = ops.divide, in_place.in_place(ops.divide)
    eq, ne, lt, le, gt, ge = (
        ops.equal,
        ops.not_equal,
        ops.less_than,
        ops.less_equal,
        ops.greater_than,
        ops.greater_equal,
    )
