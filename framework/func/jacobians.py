"""Whole Jacobians and second derivatives, taken along a basis of directions."""

from collections.abc import Sequence
from itertools import starmap
from numbers import Integral
from typing import Any

import numpy as np

import prim
from framework import tree
from framework.calculus.batching import Batched, unbatch
from framework.calculus.jets import Seed, along
from framework.calculus.notes import Cause, note_expansion
from framework.calculus.operators import DirectionBatch, Partial, single
from framework.calculus.pullback_op import is_point
from framework.core.levels import new_level
from framework.core.placement import beside
from framework.func.arguments import ArgNums, Function, tensors, transformed
from framework.func.forward import is_recording, jvp, push_curve, push_operators
from framework.func.reverse import Pullback, grad
from framework.func.scope import PartialCall
from framework.ops.random import randperm
from prim.dims import Size
from prim.dtypes import int64, is_complex, is_inexact
from prim.errors import DTypeError, NotConcreteError
from prim.layout import astype, expand_dims, full, move_axis, reshaped
from prim.primitives.complex_numbers import from_parts
from prim.shapes import element_count
from prim.value import HasType, Value


class Basis:
    """The unit directions of some values taken together, or the `chosen` ones, as one batch."""

    def __init__(self, values: Sequence[HasType], chosen: Value | None = None) -> None:
        self._spans: list[tuple[Size, Size]] = []
        size: Size = 0
        for value in values:
            self._spans.append((size, element_count(value.shape)))
            size += element_count(value.shape)
        numbers = expand_dims(prim.iota(size=size, dtype=int64) if chosen is None else chosen, 1)
        size = numbers.shape[0]
        self.stack = DirectionBatch(new_level(), size)
        self.directions = []
        for value, (start, count) in zip(values, self._spans, strict=True):
            own = prim.iota(size=count, dtype=int64) + prim.size_value(size=start, dtype=int64)
            units = astype(prim.equal(beside(numbers, value), beside(own, value)), value.dtype)
            self.directions.append(Batched(reshaped(units, (size, *value.shape)), self.stack.level))

    def stacked(self, result: Value) -> Value:
        """Lay what came of each direction out along axis 0."""
        return unbatch(result, *self.stack)

    def part(self, result: Value, k: int) -> Value:
        """Do as `stacked` does, for the directions of value `k` alone."""
        start, count = self._spans[k]
        if count == self.stack.size:
            return self.stacked(result)
        return prim.slice_axis(self.stacked(result), axis=0, start=start, size=count, step=1)


def _require_real(what: str, arguments: Sequence[Value]) -> None:
    if any(map(is_complex, arguments)):
        raise DTypeError(
            f"{what} needs real arguments, since a complex one moves in two directions. "
            "Pass its as_real(), and call as_complex() inside."
        )


def jacfwd(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """Make a function that computes the Jacobian of `fun` by forward mode, which suits few inputs.

    In place of each result `y` it has a tree like the arguments `x`, of shapes `y.shape + x.shape`.

    Args:
        fun: A function of real tensors, or of trees of them.
        argnums, has_aux: As for `grad`.

    Example:
        >>> fw.func.jacfwd(lambda x: x * x[0])(fw.to_tensor([2.0, 3.0])).tolist()
        [[4.0, 0.0], [3.0, 2.0]]
    """

    @transformed("jacfwd", fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = PartialCall("jacfwd", fun, argnums, args, kwargs)
        _require_real("jacfwd", call.values)
        if is_recording() and is_point(call.values):
            seeds = _unit_seeds(call.values)
            operators = [single(along(seed.curve, 1)) for seed in seeds]
            pushed = push_operators("jacfwd", call, seeds, operators, has_aux, pending=True)

            def columns(j: int, k: int) -> Value:
                own = [pushed.derivatives[seed.curve][j] for seed in seeds if seed.argument == k]
                return _stacked(own, -1, pushed.values[j])
        else:
            basis = Basis(call.values)
            pushed = push_curve("jacfwd", call, [basis.directions], has_aux)

            def columns(j: int, k: int) -> Value:
                return move_axis(basis.part(pushed.derivatives[0][j], k), 0, -1)

        def blocks(j: int, y: Value) -> Any:
            pairs = enumerate(call.values)
            found = [reshaped(columns(j, k), (*y.shape, *x.shape)) for k, x in pairs]
            return tensors(call.structure, found)

        result = tree.unflatten(pushed.structure, starmap(blocks, enumerate(pushed.values)))
        return (result, pushed.aux) if has_aux else result

    return jacobian


def jacrev(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """Make the function that `jacfwd` makes, but by reverse mode, which suits few outputs.

    Args:
        fun: A function of tensors, or of trees of them.
        argnums, has_aux: As for `grad`.

    Example:
        >>> fw.func.jacrev(lambda x: x * x[0])(fw.to_tensor([2.0, 3.0])).tolist()
        [[4.0, 0.0], [3.0, 2.0]]
    """

    @transformed("jacrev", fun)
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = PartialCall("jacrev", fun, argnums, args, kwargs)
        pullback = Pullback("jacrev", call, has_aux)

        def gradients(k: int, basis: Basis, directions: Value) -> list[Value]:
            seeds: list[Value | None] = [None] * len(pullback.values)
            seeds[k] = directions
            return list(map(basis.stacked, pullback(seeds)))

        def blocks(k: int, y: Value) -> Any:
            if is_complex(y):
                _require_real("jacrev of a complex result", call.values)
                basis = Basis([y])
                (units,) = basis.directions
                parts = (gradients(k, basis, units * np.asarray(x, y.dtype)) for x in (1, 1j))
                stacks = list(map(from_parts, *parts))
            elif is_recording() and is_point([y]) and is_point(call.values):
                rows = [pullback.of_element(k, i) for i in range(int(element_count(y.shape)))]
                stacks = [_stacked(own, 0, own[0]) for own in zip(*rows, strict=True)]
            else:
                basis = Basis([y])
                stacks = gradients(k, basis, *basis.directions)
            found = [reshaped(stack, (*y.shape, *stack.shape[1:])) for stack in stacks]
            return tensors(call.structure, found)

        rows = [blocks(k, y) for k, y in enumerate(pullback.values)]
        result = tree.unflatten(pullback.structure, rows)
        return (result, pullback.aux) if has_aux else result

    return jacobian


def hessian(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """Make a function that computes all the second derivatives of `fun`.

    For a result `y` and an argument `x`, they have the shape `y.shape + x.shape + x.shape`.

    Args:
        fun: A function of real tensors, or of trees of them.
        argnums, has_aux: As for `grad`.

    Example:
        >>> fw.func.hessian(lambda x: x[0] ** 3 * x[1])(fw.to_tensor([1.0, 2.0])).tolist()
        [[12.0, 3.0], [3.0, 0.0]]
    """
    return jacfwd(jacrev(fun, argnums, has_aux), argnums, has_aux)


def hvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Multiply the Hessian of `fun` at `primals` by `tangents`, without forming it.

    Args:
        fun: A function that returns a floating scalar.
        primals: A tuple of its arguments. With several, the result is a tuple too.
        tangents: A tuple that mirrors `primals`.

    Example:
        >>> x, v = fw.to_tensor([1.0, 2.0]), fw.to_tensor([1.0, 0.0])
        >>> fw.func.hvp(lambda x: x[0] ** 3 * x[1], (x,), (v,)).tolist()
        [12.0, 3.0]
    """

    def gradient(*args: Any) -> Any:
        return grad(fun, 0 if len(args) == 1 else tuple(range(len(args))))(*args)

    return jvp(gradient, primals, tangents)[1]


def laplacian(fun: Function, argnums: ArgNums = 0, samples: int | None = None) -> Function:
    """Make a function that sums the second derivatives of `fun` along each input element.

    The sum travels as one stream, so `d` elements cost about `d + 2` passes. Under `vmap`, it is
    the Laplacian at each point.

    Args:
        fun: A function of real tensors, or of trees of them.
        argnums: As for `grad`.
        samples: How many of the elements each call draws, without replacement. Their sum is scaled
            by `d / samples`, so the estimate is unbiased. By default the sum is exact.

    Example:
        >>> operator = fw.func.laplacian(lambda point: (point**3).sum())
        >>> fw.func.vmap(operator)(fw.to_tensor([[1.0, 2.0], [0.0, 1.0]])).tolist()
        [18.0, 6.0]
    """
    if samples is not None:
        if isinstance(samples, bool) or not isinstance(samples, Integral):
            raise TypeError(f"laplacian: samples must be a whole number, not {samples!r}.")
        if samples < 1:
            raise ValueError(f"laplacian: samples must be at least 1, but is {samples}.")

    @transformed("laplacian", fun)
    def trace_of_hessian(*args: Any, **kwargs: Any) -> Any:
        call = PartialCall("laplacian", fun, argnums, args, kwargs)
        _require_real("laplacian", call.values)
        chosen, scale = _sampled_elements(call.values, samples)
        pending = chosen is None and is_recording() and is_point(call.values)
        seeds: dict[Seed, Value]
        if pending:
            seeds = _unit_seeds(call.values)
            operator = tuple(Partial(along(seed.curve, 2)) for seed in seeds)
        else:
            note_expansion("laplacian", Cause.BATCHED_DIRECTIONS)
            basis = Basis(call.values, chosen)
            seeds = {Seed(k, 0, 1): units for k, units in enumerate(basis.directions)}
            operator = (Partial(along(0, 2), stack=basis.stack),)
        pushed = push_operators("laplacian", call, seeds, [operator], pending=pending)
        sums = pushed.derivatives[0]
        if chosen is not None:
            sums = [x * scale if is_inexact(x.dtype) else x for x in sums]
        return tensors(pushed.structure, sums)

    return trace_of_hessian


def _sampled_elements(values: Sequence[Value], samples: int | None) -> tuple[Value | None, float]:
    """Draw positions among the values' elements, or None for all, with the weight of each."""
    if samples is None:
        return None, 1.0
    count = sum(element_count(value.shape) for value in values)
    if not isinstance(count, int):
        raise NotConcreteError("laplacian with samples needs to know the size of its input")
    if samples >= count:
        return None, 1.0
    order = randperm(count).value
    return prim.slice_axis(order, axis=0, start=0, size=int(samples), step=1), count / int(samples)


def _unit_seeds(values: Sequence[Value]) -> dict[Seed, Value]:
    """Make a straight line along each element of the values."""
    seeds: dict[Seed, Value] = {}
    for k, value in enumerate(values):
        for unit in np.eye(int(element_count(value.shape)), dtype=value.dtype):
            seeds[Seed(k, len(seeds), 1)] = unit.reshape(value.shape)
    return seeds


def _stacked(values: Sequence[Value], axis: int, like: Value) -> Value:
    """Stack values of the type of `like` along a new first or last axis. There may be none."""
    if not values:
        return beside(full((*like.shape, 0), 0, like.dtype), like)
    return prim.concat(*(expand_dims(x, axis) for x in values), axis=axis % (like.ndim + 1))
