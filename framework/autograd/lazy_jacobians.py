"""Paddle's `jacobian` and `hessian`, which take tensors and compute only what is indexed."""

import contextvars
import operator
from collections.abc import Callable, Sequence
from typing import Any

import prim
from framework.core.placement import beside, zeros_beside
from framework.core.reported_shape import ReportedShape, reported_shape
from framework.core.stand_in import stands_in_for_paddle
from framework.core.tensor import LazyTensor, Tensor, stored, wrap
from framework.dygraph import enable_grad, grad
from framework.dygraph.grad import tensor_list
from framework.func.jacobians import Basis
from prim.dims import may_equal
from prim.errors import ShapeError
from prim.layout import broadcast, move_axis, reshaped
from prim.shapes import Type, element_count
from prim.value import Value


class Jacobian(LazyTensor):
    """The derivatives of `ys` with respect to `xs`: `[M, N]`, or `[B, M, N]` for batches of rows.

    It is a tensor that is computed when it is first used, and can be differentiated again. Indexing
    with an int for the `M` axis computes that row alone. After `install_as_paddle()`, it lacks an
    axis that `ys` or `xs` lacks.
    """

    def __init__(self, ys: Tensor, xs: Tensor, is_batched: bool = False) -> None:
        lead = int(is_batched)
        for name, tensor in (("ys", ys), ("xs", xs)):
            if not lead <= tensor.ndim <= lead + 1:
                mode = "with batch_axis=0" if is_batched else "without batch_axis"
                raise ShapeError(
                    f"{mode}, {name} needs {lead} or {lead + 1} dimensions, "
                    f"but has shape {tensor.shape}."
                )
        self._y = ys.value
        self._x = xs.value
        if is_batched and not may_equal(self._y.shape[0], self._x.shape[0]):
            raise ShapeError(
                "ys and xs must have one batch size, "
                f"but their shapes are {ys.shape} and {xs.shape}."
            )
        if xs.stop_gradient:
            raise ValueError("xs has stop_gradient=True, so nothing was recorded to differentiate.")
        self._batch = self._x.shape[:lead]
        self._m = element_count(self._y.shape[lead:])
        self._n = element_count(self._x.shape[lead:])
        self._shape = (*self._batch, self._m, self._n)
        # Paddle keeps the `M` axis for batched numbers of vectors, but leaves it out of an index.
        self._skips_row = stands_in_for_paddle() and is_batched and ys.ndim < xs.ndim
        if stands_in_for_paddle() and not self._skips_row:
            self._shape = (*self._batch, *self._y.shape[lead:], *self._x.shape[lead:])
        self._rows: dict[int, Value] = {}
        # What is computed later belongs to the present tape and Program, wherever it is asked for.
        self._context = contextvars.copy_context()

    @property
    def shape(self) -> ReportedShape:
        if self._computed is None:
            return reported_shape(self._shape)
        return super().shape

    def _compute(self) -> Value:
        return self._in_own_context(self._all_rows)

    def __getitem__(self, index: Any) -> Tensor:
        items = index if isinstance(index, tuple) else (index,)
        lead = len(self._batch)
        plain = all(type(item) in (int, slice) for item in items)
        if self._skips_row and plain and len(items) == 2:
            index = items = (items[0], 0, items[1])
        is_lazy = self._computed is None and len(self._shape) == lead + 2
        if is_lazy and plain and len(items) > lead and type(items[lead]) is int:
            count = operator.index(self._m)
            if not -count <= items[lead] < count:
                raise IndexError(
                    f"Row {items[lead]} is out of range for a Jacobian of shape {self.shape}."
                )
            row = self._in_own_context(self._row, items[lead] % count)
            return wrap(row)[(*items[:lead], *items[lead + 1 :])]
        return super().__getitem__(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap(stored(self)).__reduce__()

    def _in_own_context(self, compute: Callable[..., Value], *args: int) -> Value:
        return self._context.copy().run(enable_grad()(compute), *args)

    def _row(self, k: int) -> Value:
        if k not in self._rows:
            y = self._y
            if self._m != 1:
                y = prim.slice_axis(y, axis=y.ndim - 1, start=k, size=1, step=1)
            self._rows[k] = reshaped(_gradient(y, self._x), (*self._batch, self._n))
        return self._rows[k]

    def _all_rows(self) -> Value:
        if self._m == 1:
            whole = self._row(0)
        else:
            basis = Basis([Type((self._m,), self._y.dtype)])
            rows = _gradient(self._y, self._x, broadcast(basis.directions[0], self._y.shape))
            whole = move_axis(basis.stacked(rows), 0, len(self._batch))
        return reshaped(whole, self._shape)


class Hessian(Jacobian):
    """The Jacobian of a gradient."""


def _gradient(y: Value, x: Value, seed: Value | None = None) -> Value:
    seeds = None if seed is None else wrap(beside(seed, y))
    (result,) = grad(wrap(y), wrap(x), seeds, create_graph=True, allow_unused=True)
    return zeros_beside(x) if result is None else result.value


def _for_each(what: str, tensors: Tensor | Sequence[Tensor], make: Callable[[Tensor], Any]) -> Any:
    made = tuple(map(make, tensor_list(what, tensors)))
    return made[0] if isinstance(tensors, Tensor) else made


def _is_batched(caller: str, batch_axis: int | None) -> bool:
    if batch_axis not in (None, 0):
        raise ValueError(f"{caller}: batch_axis must be None or 0, not {batch_axis!r}.")
    return batch_axis is not None


def jacobian(
    ys: Tensor | Sequence[Tensor], xs: Tensor | Sequence[Tensor], batch_axis: int | None = None
) -> Any:
    """Return the `Jacobian` of `ys` with respect to `xs`, which is computed when it is used.

    Several `ys` or `xs` give a tuple, and several of both a tuple of tuples. With `batch_axis=0`,
    each row of `ys` must depend on the same row of `xs` alone.
    """
    batched = _is_batched("jacobian", batch_axis)
    return _for_each(
        "jacobian: ys",
        ys,
        lambda y: _for_each("jacobian: xs", xs, lambda x: Jacobian(y, x, batched)),
    )


def hessian(ys: Tensor, xs: Tensor | Sequence[Tensor], batch_axis: int | None = None) -> Any:
    """Return the `Hessian` of `ys` with respect to `xs`, which is computed when it is used.

    `ys` holds one number, or one for each row with `batch_axis=0`. Several `xs` give a tuple of
    tuples.
    """
    batched = _is_batched("hessian", batch_axis)
    if not isinstance(ys, Tensor):
        raise TypeError(f"hessian: ys must be one tensor, not a {type(ys).__name__}.")
    if ys.ndim < batched or element_count(ys.value.shape[batched:]) != 1:
        each = " for each row" if batched else ""
        raise ShapeError(f"hessian: ys must hold one number{each}, but has shape {ys.shape}.")

    def row_of_blocks(first: Tensor) -> Any:
        gradient = wrap(_gradient(ys.value, first.value))
        return _for_each("hessian: xs", xs, lambda second: Hessian(gradient, second, batched))

    return _for_each("hessian: xs", xs, row_of_blocks)
