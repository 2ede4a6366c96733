"""Derivatives of functions, in the form of Paddle's `incubate.autograd`."""

from collections.abc import Callable, Sequence
from typing import Any

import prim
from framework import dygraph, ops, tree
from framework.autograd import lazy_jacobians
from framework.core.placement import ones_beside
from framework.core.tensor import Tensor, wrap
from framework.dygraph.grad import Tensors, tensor_list
from framework.func import forward, reverse
from prim.dims import Size, may_equal
from prim.dtypes import is_inexact
from prim.errors import DTypeError, ShapeError
from prim.layout import reshaped
from prim.shapes import element_count


class _WrongShapeError(ShapeError, RuntimeError):
    """A `ShapeError` where Paddle raises a `RuntimeError`."""


class Jacobian(lazy_jacobians.Jacobian):
    """The derivatives of `func(*xs)`, computed when they are used: `[M, N]`, or `[B, M, N]`.

    Several inputs or results are flattened and joined in order. If `is_batched`, each keeps its
    first axis, and a row of the results must depend on the same row of the inputs alone.
    """

    def __init__(self, func: Callable[..., Tensors], xs: Tensors, is_batched: bool = False) -> None:
        y, x = _flat_call("Jacobian", func, xs, int(is_batched))
        super().__init__(y, x, is_batched)


class Hessian(lazy_jacobians.Hessian):
    """The second derivatives of `func(*xs)`, which gives one number, or one for each row.

    It is `[N, N]` or `[B, N, N]`, over inputs that are joined as for `Jacobian`.
    """

    def __init__(self, func: Callable[..., Tensors], xs: Tensors, is_batched: bool = False) -> None:
        y, x = _flat_call("Hessian", func, xs, int(is_batched))
        if y.shape[-1] != 1:
            each = " for each row" if is_batched else ""
            raise _WrongShapeError(
                f"Hessian: the function must give one number{each}, but gives {y.shape[-1]}."
            )
        with dygraph.enable_grad():
            gradient = grad(y, x)
        super().__init__(ops.zeros_like(x) if gradient is None else gradient, x, is_batched)


@dygraph.enable_grad()
def _flat_call(
    caller: str, func: Callable[..., Tensors], xs: Tensors, lead: int
) -> tuple[Tensor, Tensor]:
    """Call `func` on the parts of one new variable. Return the joined results, and the variable."""
    inputs = tensor_list(f"{caller}: xs", xs)
    if wrong := [x.dtype for x in inputs if not is_inexact(x.dtype)]:
        raise DTypeError(f"{caller}: xs must be floating, but holds a tensor of {wrong[0]}.")
    # A value of its own, so that other uses of `xs`, as by a closure, do not count.
    joined = _joined(f"{caller}: xs", inputs, lead)
    joined.stop_gradient = False
    parts = []
    start: Size = 0
    for x in inputs:
        shape = x.value.shape
        size = element_count(shape[lead:])
        part = prim.slice_axis(joined.value, axis=lead, start=start, size=size, step=1)
        parts.append(ops.cast(wrap(reshaped(part, shape)), x.dtype))
        start += size
    what = f"{caller}: the function's result"
    return _joined(what, tensor_list(what, func(*parts)), lead), joined


def _joined(what: str, tensors: list[Tensor], lead: int) -> Tensor:
    batch = tensors[0].value.shape[:lead]
    rows = []
    for x in tensors:
        shape = x.value.shape
        if len(shape) < lead or not all(map(may_equal, shape, batch)):
            shapes = [x.shape for x in tensors]
            raise ShapeError(f"{what} must have one batch size, but the shapes are {shapes}.")
        rows.append(wrap(reshaped(x.value, (*batch, element_count(shape[lead:])))))
    return ops.clone(ops.concat(rows, axis=lead))


def grad(outputs: Tensors, inputs: Tensors, grad_outputs: Tensors | None = None) -> Any:
    """Return the gradient for one input, or a list for several. An unused input gets None."""
    found = dygraph.grad(outputs, inputs, grad_outputs, create_graph=True, allow_unused=True)
    return found[0] if isinstance(inputs, Tensor) else found


def forward_grad(outputs: Tensors, inputs: Tensors, grad_inputs: Tensors | None = None) -> Any:
    """Return the outputs' tangents, given the inputs' tangents, which default to ones."""
    ys = tensor_list("forward_grad: outputs", outputs)
    xs = tensor_list("forward_grad: inputs", inputs)
    tangents = _seeds_like("forward_grad", grad_inputs, xs)
    # A gradient is linear in its seed, so its own gradient is the product that is wanted.
    seeds = [ops.zeros_like(y) for y in ys]
    for seed in seeds:
        seed.stop_gradient = False
    pulled = dygraph.grad(ys, xs, seeds, create_graph=True)
    found = grad(pulled, seeds, tangents)
    found = [ops.zeros_like(y) if x is None else x for x, y in zip(found, ys, strict=True)]
    return found[0] if isinstance(outputs, Tensor) else found


def vjp(func: Callable[..., Any], xs: Tensor | Sequence[Tensor], v: Any = None) -> tuple[Any, Any]:
    """Return `func(*xs)`, and `v` times its Jacobian for each of `xs`. `v` defaults to ones."""
    result, pull_back = reverse.vjp(func, *_as_tuple(xs))
    products = pull_back(_seeds_like("vjp", v, result))
    return result, products if isinstance(xs, Sequence) else products[0]


def jvp(func: Callable[..., Any], xs: Tensor | Sequence[Tensor], v: Any = None) -> tuple[Any, Any]:
    """Return `func(*xs)`, and its Jacobian times `v`, which defaults to ones."""
    primals = _as_tuple(xs)
    result, product = forward.jvp(func, primals, _seeds_like("jvp", v, primals))
    return result, product


def _as_tuple(xs: Any) -> tuple[Any, ...]:
    return tuple(xs) if isinstance(xs, Sequence) else (xs,)


def _seeds_like(caller: str, v: Any, values: Any) -> Any:
    """Nest `v`, or ones, as `values` are nested."""
    leaves, structure = tree.flatten(values)
    given = [wrap(ones_beside(leaf.value)) for leaf in leaves] if v is None else _as_tuple(v)
    if len(given) != len(leaves):
        raise ValueError(f"{caller}: v must hold {len(leaves)} tensors, but holds {len(given)}.")
    for seed, leaf in zip(given, leaves, strict=True):
        is_tensor_pair = isinstance(seed, Tensor) and isinstance(leaf, Tensor)
        if is_tensor_pair and not may_equal(*(element_count(x.value.shape) for x in (seed, leaf))):
            raise _WrongShapeError(f"{caller}: v has shape {seed.shape} in place of {leaf.shape}.")
    return tree.unflatten(structure, given)
