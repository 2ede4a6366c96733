"""Whole Jacobians and second derivatives: one batched pass over a basis of directions."""

from collections.abc import Sequence
from typing import Any

import prim
from framework import tree
from framework.calculus.batching import Batched, unbatch
from framework.core.levels import new_level
from framework.func.forward import jvp, push_forward
from framework.func.reverse import Pullback, grad
from framework.func.scope import ArgNums, Call, Function, tensors, transformed
from prim.dims import Size
from prim.dtypes import int64
from prim.layout import astype, expand_dims, move_axis, reshaped
from prim.shapes import element_count
from prim.value import Value


class Basis:
    """The unit directions of some values taken together, as one batch."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._level = new_level()
        self._spans: list[tuple[Size, Size]] = []
        self._size: Size = 0
        for value in values:
            self._spans.append((self._size, element_count(value.shape)))
            self._size += element_count(value.shape)
        which = expand_dims(prim.iota(size=self._size, dtype=int64), 1)
        self.directions = []
        for value, (start, count) in zip(values, self._spans, strict=True):
            own = prim.iota(size=count, dtype=int64) + prim.size_value(size=start, dtype=int64)
            units = reshaped(
                astype(prim.equal(which, own), value.dtype), (self._size, *value.shape)
            )
            self.directions.append(Batched(units, self._level))

    def stacked(self, result: Value) -> Value:
        """What came of each direction, along axis 0."""
        return unbatch(result, self._level, self._size)

    def part(self, result: Value, k: int) -> Value:
        """`stacked`, for the directions of value `k` alone."""
        stack, (start, count) = self.stacked(result), self._spans[k]
        return (
            stack
            if count == self._size
            else prim.slice_axis(stack, axis=0, start=start, size=count, step=1)
        )


def jacfwd(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """A function that gives the Jacobian of `fun` by forward mode, which suits few inputs.

    In place of each result `y` it has a tree like the arguments `x`, of shapes `y.shape + x.shape`.
    """

    @transformed("jacfwd", fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = Call("jacfwd", fun, argnums, args, kwargs)
        basis = Basis(call.values)
        pushed = push_forward("jacfwd", call, [basis.directions], has_aux)

        def blocks(dy: Value) -> Any:
            columns = [move_axis(basis.part(dy, k), 0, -1) for k in range(len(call.values))]
            pairs = zip(columns, call.values, strict=True)
            return tensors(
                call.structure, [reshaped(block, (*dy.shape, *x.shape)) for block, x in pairs]
            )

        result = tree.unflatten(pushed.structure, map(blocks, pushed.derivatives[0]))
        return (result, pushed.aux) if has_aux else result

    return jacobian


def jacrev(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """`jacfwd` by reverse mode, which suits few outputs."""

    @transformed("jacrev", fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = Call("jacrev", fun, argnums, args, kwargs)
        pullback = Pullback("jacrev", call, has_aux)

        def blocks(k: int, y: Value) -> Any:
            basis = Basis([y])
            rows = pullback(
                [basis.directions[0] if j == k else None for j in range(len(pullback.values))]
            )
            return tensors(
                call.structure, [reshaped(basis.stacked(dx), (*y.shape, *dx.shape)) for dx in rows]
            )

        result = tree.unflatten(
            pullback.structure, [blocks(k, y) for k, y in enumerate(pullback.values)]
        )
        return (result, pullback.aux) if has_aux else result

    return jacobian


def hessian(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """A function that gives all the second derivatives of `fun`, of shapes `y.shape + x.shape + x.shape`."""
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux)


def hvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The Hessian of the scalar `fun` at `primals`, times `tangents`. Several primals give a tuple."""

    def gradient(*args: Any) -> Any:
        return grad(fun, 0 if len(args) == 1 else tuple(range(len(args))))(*args)

    return jvp(gradient, primals, tangents)[1]


def laplacian(fun: Function, argnums: ArgNums = 0) -> Function:
    """A function that gives the sum of the second derivatives of `fun` along each element of the arguments."""

    @transformed("laplacian", fun)
    def trace_of_hessian(*args: Any, **kwargs: Any) -> Any:
        call = Call("laplacian", fun, argnums, args, kwargs)
        basis = Basis(call.values)
        pushed = push_forward("laplacian", call, [basis.directions, [None] * len(call.values)])
        return tensors(
            pushed.structure,
            [prim.reduce_sum(basis.stacked(term), 0) for term in pushed.derivatives[1]],
        )

    return trace_of_hessian
