"""Functions that make tensors."""

import operator
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.core.conversion import (
    dtype_or_default,
    refuse_losing_imaginary,
    refuse_masked,
    snapshot,
    to_array,
)
from framework.core.cuda_driver import DEVICES
from framework.core.dlpack import import_array, is_on_gpu
from framework.core.lost_writes import take_lost_write
from framework.core.placement import creation_place, moved, requested_place
from framework.core.places import CPU
from framework.core.printing import set_printoptions
from framework.core.tensor import Tensor, constant, place_of_tensors, refuse_detaching, wrap
from framework.ops.arguments import TensorLike, as_value, contains_tensors, stack_nested, value_like
from framework.ops.checking import check_name, factory, in_one_place
from framework.ops.in_place import set_value
from framework.ops.sizes import as_shape, as_single_size
from framework.ops.write_back import refresh, write_back
from prim import layout
from prim.dims import Dim, Size, as_size, max_size
from prim.dtypes import complex128, int64
from prim.operand import LITERALS, RECORDER
from prim.shapes import Type, element_count
from prim.value import Value

__all__ = [
    "arange",
    "as_tensor",
    "asarray",
    "assign",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "is_empty",
    "is_floating_point",
    "is_integer",
    "is_tensor",
    "linspace",
    "logspace",
    "numel",
    "ones",
    "ones_like",
    "rank",
    "set_printoptions",
    "shape",
    "to_dlpack",
    "to_tensor",
    "tolist",
    "zeros",
    "zeros_like",
]


def to_tensor(
    data: Any,
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool = True,
    *,
    requires_grad: bool = False,
) -> Tensor:
    """Make a leaf tensor from a copy of `data`.

    Args:
        data: A number, a nested list, an array or a tensor.
        dtype: By default, arrays and tensors keep theirs and Python floats take the default one.
        place: By default, a tensor keeps its own and other data go where `set_device` chose.
        stop_gradient: False makes a tensor that needs a gradient.
        requires_grad: torch's spelling. True is `stop_gradient=False`.

    Example:
        >>> x = fw.to_tensor([[1, 2, 3]], "float64")
        >>> x.shape, x.tolist()
        ([1, 3], [[1.0, 2.0, 3.0]])
    """
    target = None if place is None else requested_place(place)
    if contains_tensors(data):
        target = target or place_of_tensors("to_tensor", [data])
        value = _detach("to_tensor", stack_nested(data, dtype))
    else:
        value = constant(to_array(data, dtype))
    if DEVICES:
        value = moved(value, target or creation_place())
    tensor = wrap(value)
    if requires_grad or not stop_gradient:
        tensor.stop_gradient = False
    return tensor


def as_tensor(
    data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """Make a leaf tensor from a copy of `data`, as `to_tensor` does, with torch's keywords."""
    return to_tensor(data, dtype, device, not requires_grad)


def asarray(
    obj: Any,
    *,
    dtype: Any = None,
    device: Any = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Make a leaf tensor from a copy of `obj`, as `to_tensor` does. `copy=False` is refused."""
    if copy is False:
        raise ValueError("asarray: a tensor never shares its elements, so copy cannot be False.")
    return to_tensor(obj, dtype, device, not requires_grad)


def _detach(caller: str, value: Value) -> Value:
    refuse_detaching(value, f"giving a tensor to {caller}")
    return prim.stop_gradient(value)


class _CapsuleExporter(NamedTuple):
    """Offers a DLPack capsule in the form that NumPy takes."""

    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule


def from_dlpack(dlpack: Any, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """Make a tensor from a DLPack capsule, or from an object with a `__dlpack__` method.

    Host memory is copied, and a GPU's is shared. A capsule can be read only once. `copy=True`
    copies in either case, and `copy=False` refuses to. `device` moves the result.
    """
    if device is not None or copy is not None:
        imported = from_dlpack(dlpack)
        result = imported.to(device=device)
        is_copy = result is not imported or result.place == CPU
        if copy is False and is_copy:
            raise BufferError("from_dlpack: only a GPU's memory is shared, and only on that GPU.")
        return from_dlpack(result.__dlpack__(copy=True)) if copy and not is_copy else result
    refuse_masked(dlpack)
    is_capsule = type(dlpack).__name__ == "PyCapsule"
    # Its consumer renames a capsule, and only the `repr` shows the name.
    if is_capsule and '"used_dltensor' in repr(dlpack):
        raise ValueError("from_dlpack: this capsule has been consumed. Export a new one.")
    if not is_capsule and not hasattr(dlpack, "__dlpack__"):
        raise TypeError(
            "from_dlpack takes a DLPack capsule or an object with a __dlpack__ method, "
            f"not a {type(dlpack).__name__}."
        )
    if not is_on_gpu(dlpack):
        return to_tensor(
            np.from_dlpack(_CapsuleExporter(dlpack) if is_capsule else dlpack), place=CPU
        )
    array = import_array(dlpack)
    return wrap(array if RECORDER.get() is None else prim.identity(array))


def to_dlpack(x: Tensor) -> Any:
    """Export `x` as a DLPack capsule. Host memory is copied, and a GPU's is shared."""
    return x.__dlpack__()


def tolist(x: Tensor) -> Any:
    """Return the elements of `x` as nested lists."""
    return x.tolist()


def is_tensor(x: Any) -> bool:
    """Tell whether `x` is a `Tensor`."""
    return isinstance(x, Tensor)


@factory
def full(shape: Any, fill_value: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """Make a tensor of `shape` with `fill_value` in every element.

    Without `dtype`, a bool gives bool, a complex number complex128, and anything else the default
    floating dtype. No gradient flows to a tensor that is given as `fill_value`.
    """
    if dtype is None and isinstance(fill_value, bool | np.bool_):
        dtype = "bool"
    if isinstance(fill_value, complex | np.complexfloating):
        dtype = complex128 if dtype is None else dtype
        refuse_losing_imaginary(complex128, dtype_or_default(dtype))
    dtype = dtype_or_default(dtype)
    if isinstance(fill_value, Tensor | Dim):
        fill = _detach("full", value_like(fill_value, Type((), dtype)))
        return wrap(prim.broadcast_to(layout.reshaped(fill, ()), shape=as_shape(shape)))
    return wrap(layout.full(as_shape(shape), snapshot(fill_value), dtype))


@factory
def zeros(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Make a tensor of zeros, in the default floating dtype unless `dtype` is given."""
    return full(shape, 0, dtype)


@factory
def ones(shape: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Make a tensor of ones, in the default floating dtype unless `dtype` is given."""
    return full(shape, 1, dtype)


@factory
def full_like(
    x: TensorLike, fill_value: TensorLike, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Make a tensor of `fill_value` with the shape of `x` and, by default, its dtype."""
    return _filled_like(x, fill_value, dtype)


def _filled_like(x: TensorLike, fill_value: TensorLike, dtype: Any) -> Tensor:
    value = as_value(x)
    if dtype is None and type(fill_value) in LITERALS:
        return wrap(layout.full(value.shape, fill_value, value.dtype))
    return full(value.shape, fill_value, value.dtype if dtype is None else dtype)


@factory
def zeros_like(x: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """Make a tensor of zeros with the shape of `x` and, by default, its dtype."""
    return _filled_like(x, 0, dtype)


@factory
def ones_like(x: TensorLike, dtype: Any = None, name: str | None = None) -> Tensor:
    """Make a tensor of ones with the shape of `x` and, by default, its dtype."""
    return _filled_like(x, 1, dtype)


@factory
def arange(
    start: Any = 0, end: Any = None, step: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Make a vector of values `step` apart, from `start` up to but not including `end`.

    A single bound is the end, and the start is then 0. Without `dtype`, integer arguments give
    int64 and others the default floating dtype.
    """
    if end is None:
        end = start
        start = 0
    start, end = (
        as_single_size(x) if isinstance(x, Tensor) and is_integer(x) else x for x in (start, end)
    )
    if isinstance(start, Dim) or isinstance(end, Dim):
        values = _symbolic_range(as_size(start), as_size(end), operator.index(step))
        return values.astype(int64 if dtype is None else dtype)
    bounds = [x.item() if isinstance(x, Tensor | np.generic) else x for x in (start, end, step)]
    if bounds[2] == 0:
        raise ValueError("arange: step must not be 0.")
    if dtype is None and all(isinstance(bound, int) for bound in bounds):
        dtype = int64
    return to_tensor(np.arange(*bounds), dtype_or_default(dtype))


def _symbolic_range(start: Size, end: Size, step: int) -> Tensor:
    """Compute `arange` for bounds that are not known until run time."""
    span = end - start if step > 0 else start - end
    # Counting up from 0 needs no clamp, so the length stays the symbolic size that was given.
    if not (start == 0 and step > 0):
        span = max_size(span, 0)
    count = (span + abs(step) - 1) // abs(step)
    steps = wrap(prim.iota(size=count, dtype=int64))
    return steps if start == 0 and step == 1 else steps * step + start


@factory
def linspace(start: Any, stop: Any, num: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Make a vector of `num` evenly spaced values from `start` to `stop`, both included."""
    return to_tensor(np.linspace(float(start), float(stop), int(num)), dtype_or_default(dtype))


@factory
def eye(
    num_rows: int, num_columns: int | None = None, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Make a matrix with ones on the main diagonal and zeros elsewhere, square by default."""
    shape = as_shape([num_rows, num_rows if num_columns is None else num_columns])
    rows, columns = (prim.iota(size=size, dtype=int64) for size in shape)
    on_diagonal = prim.equal(layout.expand_dims(rows, 1), columns)
    return wrap(layout.astype(on_diagonal, dtype_or_default(dtype)))


@factory
def logspace(
    start: Any, stop: Any, num: Any, base: Any = 10.0, dtype: Any = None, name: str | None = None
) -> Tensor:
    """Make a vector of `base` raised to each value of `linspace(start, stop, num)`."""
    values = np.logspace(float(start), float(stop), int(num), base=float(base))
    return to_tensor(values, dtype_or_default(dtype))


def assign(x: TensorLike, output: Tensor | None = None) -> Tensor:
    """Return a copy of `x` through which gradients flow, or write that copy to `output`.

    An `output` that is a leaf and needs a gradient stays one, and takes only the elements.
    """
    copy = wrap(prim.identity(as_value(x)))
    if output is None:
        return copy
    take_lost_write(output)
    if output.is_leaf and not output.stop_gradient:
        set_value(output, copy)
    elif copy.value.shape == (old := refresh(output)).shape and copy.dtype == old.dtype:
        write_back(output, copy.value, Tensor.rebind)
    else:
        output.rebind(copy.value)
    return output


def delivered(result: Tensor, out: Tensor | None) -> Tensor:
    """Return `result`, or else the tensor `out` after writing it there."""
    if out is not None and not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor to write the result to, not {out!r}.")
    return result if out is None else assign(result, out)


@in_one_place
def is_empty(x: TensorLike, name: str | None = None) -> Tensor:
    """Test whether `x` has no elements. The result is a 0-d tensor."""
    check_name(name)
    return numel(x) == 0


@in_one_place
def numel(x: TensorLike, name: str | None = None) -> Tensor:
    """Count the elements of `x`. The result is a 0-d int64 tensor."""
    check_name(name)
    return wrap(prim.size_value(size=element_count(as_value(x).shape), dtype=int64))


@in_one_place
def shape(input: TensorLike) -> Tensor:
    """Return the sizes of `input` as an int64 vector. In a Program they are those of each run."""
    return to_tensor(list(as_value(input).shape), int64)


@in_one_place
def rank(input: TensorLike) -> Tensor:
    """Return the number of dimensions of `input`, as a 0-d int32 tensor."""
    return to_tensor(as_value(input).ndim, "int32")


def is_floating_point(x: TensorLike) -> bool:
    """Tell whether `x` has a floating dtype."""
    return bool(as_value(x).dtype.kind == "f")


def is_integer(x: TensorLike) -> bool:
    """Tell whether `x` has an integer dtype. Bool is not one."""
    return as_value(x).dtype.kind in "iu"


empty = zeros
empty_like = zeros_like
