"""The tensor methods that users of torch expect. Each either works or says what to write."""

from __future__ import annotations

import builtins
import re
from collections.abc import Callable
from typing import Any

from framework import ops
from framework.core.placement import moved, requested_place
from framework.core.places import CUDAPlace, default_place
from framework.core.reported_shape import UnknownSize
from framework.core.shortcut import apply_stop_gradient
from framework.core.stand_in import stands_in_for_paddle
from framework.core.tensor import Tensor, store, wrap
from framework.core.views import DATA, as_view, link_of, set_link
from framework.dygraph import accumulation
from framework.ops import in_place, write_back
from prim.dims import Dim
from prim.operand import RECORDER
from prim.shapes import element_count
from prim.value import Value


class _Count(int):
    """The `int` that `Tensor.size` returns. As in Paddle, a call gives the shape or one size."""

    of_shape: Any

    def __call__(self, dim: int | None = None) -> Any:
        return self.of_shape if dim is None else self.of_shape[dim]


class _UnknownCount(UnknownSize):
    __slots__ = ("of_shape",)
    of_shape: Any
    __call__ = _Count.__call__


class _Data(Tensor):
    """The result of `x.data`: a tensor without history, whose in-place changes reach `x`."""

    def __init__(self, owner: Tensor) -> None:
        value = owner.value
        store(self, apply_stop_gradient(value))
        as_view(self, owner, value.shape, DATA, None)

    def overwrite(self, value: Value) -> None:
        write_back.overwrite(self, value)


def _sizes(given: tuple[Any, ...]) -> Any:
    return given[0] if len(given) == 1 else given


def _beside(x: Tensor, make: Callable[..., Tensor], shape: tuple[Any, ...], dtype: Any) -> Tensor:
    return make(_sizes(shape), x.dtype if dtype is None else dtype, device=x.place)


def _activation(name: str) -> Callable[..., Tensor]:
    def method(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # Not at the top, so that `import framework` leaves `nn` unloaded.
        from framework.nn import functional

        return getattr(functional, name)(x, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"Apply `fw.nn.functional.{name}` to this tensor."
    return method


def _cast_to(dtype: str) -> Callable[[Any], Tensor]:
    def method(self: Tensor) -> Tensor:
        return self.to(dtype)

    method.__name__ = dtype
    method.__doc__ = f"Cast to {dtype}."
    return method


class TorchHabits:
    __slots__ = ()

    @property
    def size(self: Any) -> Any:
        """Return the number of elements, which can also be called as torch's `size()` is."""
        shape = self.shape
        count = element_count(shape)
        size = _UnknownCount(count.terms) if isinstance(count, Dim) else _Count(count)
        size.of_shape = shape
        return size

    @property
    def requires_grad(self: Any) -> builtins.bool:
        """Tell whether this tensor needs a gradient: the opposite of `stop_gradient`."""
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
        """Return this tensor without its history.

        Assigning to `data`, or changing it in place, changes this tensor's elements.
        """
        return _Data(self)

    @data.setter
    def data(self: Any, value: Any) -> None:
        in_place.set_value(self, value)

    @property
    def device(self: Any) -> Any:
        """Return `place`, under torch's name for it."""
        return self.place

    def to(
        self: Any, *targets: Any, dtype: Any = None, device: Any = None, blocking: Any = None
    ) -> Tensor:
        """Move to a place, cast to a dtype, or take both from another tensor. Gradients follow.

        If nothing changes, return this tensor itself. `blocking` has no effect.
        """
        for target in targets:
            if isinstance(target, Tensor):
                dtype = target.dtype
                device = target.place
            elif isinstance(target, type) or re.match("b?float|bool|complex|u?int", str(target)):
                dtype = target
            else:
                device = target
        result = self
        if device is not None and (place := requested_place(device)) != self.place:
            result = self if RECORDER.get() is not None else wrap(moved(self.value, place))
        return result if dtype is None or self.dtype == dtype else ops.cast(result, dtype)

    def cuda(self: Any, device_id: Any = None, *_: Any, device: Any = None, **__: Any) -> Tensor:
        """Return this tensor on a GPU: the one named, its own, or else the default one.

        `device` is torch's name for `device_id`. Options such as `blocking` have no effect.
        """
        known = [place for place in (self.place, default_place()) if place.is_gpu_place()]
        target = next(x for x in (device_id, device, *known, 0) if x is not None)
        return self.to(CUDAPlace(target) if isinstance(target, builtins.int) else target)

    @property
    def is_cuda(self: Any) -> builtins.bool:
        """Tell whether this tensor is on a GPU."""
        return self.place.is_gpu_place()

    def contiguous(self: Any) -> Tensor:
        """Return this tensor or, under `install_as_paddle()`, a copy where Paddle makes one."""
        link = link_of(self)
        if link is None or write_back.is_contiguous(self):
            return self
        if stands_in_for_paddle():
            return ops.clone(self)
        if not link.kind.always_writes:
            set_link(self, None)  # A change would not reach the source in Paddle either.
        return self

    def dim(self: Any) -> builtins.int:
        """Return the number of dimensions, `ndim`."""
        return self.ndim

    def view(self, *shape: Any) -> Tensor:
        """Apply `fw.reshape`, with the sizes as one list or one by one."""
        return ops.view(self, _sizes(shape))

    def view_as(self, other: Tensor) -> Tensor:
        """Reshape this tensor to the shape of `other`."""
        return ops.reshape(self, other.shape)

    def permute(self, *perm: Any) -> Tensor:
        """Permute the axes as `fw.transpose` does, given as one list or one by one."""
        return ops.permute(self, *perm)

    def repeat(self, *counts: Any) -> Tensor:
        """Repeat this tensor as `fw.tile` does, with the counts as one list or one by one."""
        return ops.tile(self, _sizes(counts))

    def new_zeros(self: Any, *shape: Any, dtype: Any = None) -> Tensor:
        """Make a tensor of zeros, by default in this tensor's dtype."""
        return _beside(self, ops.zeros, shape, dtype)

    def new_ones(self: Any, *shape: Any, dtype: Any = None) -> Tensor:
        """Make a tensor of ones, by default in this tensor's dtype."""
        return _beside(self, ops.ones, shape, dtype)

    def new_full(self: Any, size: Any, fill_value: Any, *, dtype: Any = None) -> Tensor:
        """Make a tensor of `fill_value`, by default in this tensor's dtype."""
        return ops.full_like(self.new_zeros(size, dtype=dtype), fill_value)

    def split_with_sizes(self, split_sizes: Any, dim: builtins.int = 0) -> list[Tensor]:
        """Cut this tensor along the axis `dim` into pieces of the listed sizes."""
        return ops.split(self, list(split_sizes), dim)

    def type_as(self, other: Tensor) -> Tensor:
        """Cast to the dtype of `other`."""
        return self.to(other.dtype)

    bool = _cast_to("bool")
    uint8 = byte = _cast_to("uint8")
    int8 = char = _cast_to("int8")
    int16 = short = _cast_to("int16")
    int32 = int = _cast_to("int32")
    int64 = long = _cast_to("int64")
    float16 = half = _cast_to("float16")
    float32 = float = _cast_to("float32")
    float64 = double = _cast_to("float64")
    complex64 = cfloat = _cast_to("complex64")
    complex128 = cdouble = _cast_to("complex128")
    new_empty = new_zeros
    relu = _activation("relu")
    softmax = _activation("softmax")
    log_softmax = _activation("log_softmax")
    ndimension = dim
    reshape_as = view_as
    retain_grad = accumulation.retain_grads
    zero_grad = accumulation.clear_gradient
    clamp = ops.clip
    sub = ops.subtract
    mul = ops.multiply
    div = ops.divide
    eq = ops.equal
    ne = ops.not_equal
    lt = ops.less_than
    le = ops.less_equal
    gt = ops.greater_than
    ge = ops.greater_equal
