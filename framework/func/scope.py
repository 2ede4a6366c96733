"""What every transform does around the function that it calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from framework import tree
from framework.core.levels import new_level
from framework.core.taped import CURRENT_TAPE, PAUSED_UP_TO, Taped, new_leaf, tape_of
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import as_value
from prim.dims import may_equal
from prim.errors import DTypeError, ShapeError
from prim.layout import astype
from prim.value import Value

Function: TypeAlias = Callable[..., Any]
ArgNums: TypeAlias = int | Sequence[int]


class Scope:
    """The level of one call of a transform, and a tape above it, on which `fw.grad` works inside.

    With `is_tape` the transform is reverse mode, and the two are one.
    """

    def __init__(self, name: str, is_tape: bool = False) -> None:
        self.name, self.level = name, new_level()
        self.tape = self.level if is_tape else new_level()
        self.tape.enrolled = []

    def __enter__(self) -> Scope:
        paused = PAUSED_UP_TO.get()
        # `no_grad` reaches into vmap and jvp, but a gradient that is asked for by name is still taken.
        stays_paused = paused >= CURRENT_TAPE.get() and self.tape != self.level
        self._tokens = (
            CURRENT_TAPE.set(self.tape),
            PAUSED_UP_TO.set(self.tape if stays_paused else paused),
        )
        return self

    def __exit__(self, *_: object) -> None:
        for token in self._tokens:
            token.var.reset(token)
        self.level.ended, self.level.differentiating = self.name, None
        enrolled, self.tape.enrolled = self.tape.enrolled or [], None
        for tensor, before, leaf in reversed(enrolled):
            # One that outlives this tape, as a tensor from a closure does, moves to the tape around it.
            if getattr(before, "level", 0) < self.level and tensor.value is leaf:
                tensor.rebind(before)
                if tape_of(before) is None:
                    tensor.stop_gradient = False

    def admit(self, value: Value) -> Tensor:
        """A tensor to pass in. If it needs a gradient outside, it is a variable inside too."""
        return wrap(
            value if tape_of(value) is None or self._holds(value) else new_leaf(value, self.tape)
        )

    def admit_all(self, argument: Any) -> Any:
        """`admit` over a tree that the transform has no interest in. Its other leaves are left alone."""

        def needs_gradient(leaf: Any) -> bool:
            return isinstance(leaf, Tensor) and not leaf.stop_gradient

        if not any(map(needs_gradient, tree.leaves(argument))):
            return argument
        return tree.map(
            lambda leaf: self.admit(leaf.value) if needs_gradient(leaf) else leaf, argument
        )

    def release(self, leaf: Any) -> Value:
        """The value of a result, off the inner tape."""
        value = as_value(leaf)
        return value.inner if self._holds(value) else value

    def release_all(
        self, result: Any, strip: Callable[[Value], Value] = lambda value: value
    ) -> Any:
        """`release`, then `strip`, over the tensors of a tree that may hold anything."""
        return tree.map(
            lambda leaf: wrap(strip(self.release(leaf))) if isinstance(leaf, Tensor) else leaf,
            result,
        )

    def _holds(self, value: Value) -> bool:
        return type(value) is Taped and value.level == self.tape


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf can be made a tensor."""
    return isinstance(leaf, Tensor | np.ndarray | np.number | np.bool_ | int | float)


def is_int(x: Any) -> bool:
    """Whether `x` can be an axis or a position."""
    return isinstance(x, int | np.integer) and not isinstance(x, bool)


def positions(what: str, argnums: Any) -> tuple[int, ...]:
    """One argument number, or a sequence of them, as a tuple."""
    numbers = tuple(argnums) if isinstance(argnums, Iterable) else (argnums,)
    if not all(map(is_int, numbers)):
        raise TypeError(f"{what} must be an int or a sequence of ints, not {argnums!r}.")
    return tuple(map(int, numbers))


def numeric_leaves(what: str, values: Any) -> tuple[list[Any], tree.Structure]:
    """`tree.flatten` of a tree that must hold tensors, arrays and numbers only."""
    leaves, structure = tree.flatten(values)
    for k, leaf in enumerate(leaves):
        if not is_numeric(leaf):
            raise TypeError(
                f"{what}{tree.paths(structure)[k]} is a {type(leaf).__name__}, not a tensor or a number."
            )
    return leaves, structure


def variables(what: str, primals: Any) -> tuple[list[Value], tree.Structure]:
    """The values to differentiate with respect to."""
    leaves, structure = numeric_leaves(what, primals)
    values = [as_value(leaf) for leaf in leaves]
    for k, value in enumerate(values):
        if value.dtype.kind != "f":
            path = tree.paths(structure)[k]
            raise DTypeError(
                f"{what}{path} is {value.dtype}, but only floating values have derivatives."
            )
    return values, structure


def changes(
    what: str, given: Any, structure: tree.Structure, primals: Sequence[Value]
) -> list[Value]:
    """A tangent or cotangent for each primal, in its dtype. None stands for zero."""
    values: list[Value] = []
    for k, (leaf, primal) in enumerate(
        zip(tree.flatten_up_to(structure, given, what), primals, strict=True)
    ):
        if leaf is None or primal.dtype.kind != "f":
            values.append(None)
            continue
        value = as_value(np.asarray(leaf, primal.dtype) if isinstance(leaf, int | float) else leaf)
        if value.ndim != primal.ndim or not all(map(may_equal, value.shape, primal.shape)):
            raise ShapeError(
                f"{what}{tree.paths(structure)[k]} has shape {list(value.shape)}, "
                f"but the value that it belongs to has {list(primal.shape)}."
            )
        values.append(astype(value, primal.dtype))
    return values


def tensors(structure: tree.Structure, values: Sequence[Value]) -> Any:
    """The tree of tensors that hold these values."""
    return tree.unflatten(structure, map(wrap, values))


def as_tensors(values: Any) -> Any:
    """The tree with a tensor for each array. Without any, it is the very same object."""
    if not any(isinstance(leaf, np.ndarray) for leaf in tree.leaves(values)):
        return values
    return tree.map(
        lambda leaf: wrap(as_value(leaf)) if isinstance(leaf, np.ndarray) else leaf, values
    )


def split_aux(name: str, result: Any, has_aux: bool) -> tuple[Any, Any]:
    """What is to be differentiated, and what only passes through."""
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{name}: with has_aux=True the function must return a pair (result, aux).")
    return result[0], result[1]


class Call:
    """A call of `fun`, as a function of some of its positional arguments: one, or a tuple of them."""

    def __init__(
        self,
        name: str,
        fun: Function,
        argnums: ArgNums,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._fun, self._args, self._kwargs, self._single = fun, args, kwargs, is_int(argnums)
        numbers = positions(f"{name}: argnums", argnums)
        if not all(-len(args) <= k < len(args) for k in numbers):
            raise TypeError(
                f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments."
            )
        self._positions = [k % len(args) for k in numbers]
        if len(set(self._positions)) != len(numbers):
            raise ValueError(f"{name}: argnums {argnums} names one argument twice.")
        chosen = tuple(args[k] for k in self._positions)
        what = f"{name}: argument {argnums}" if self._single else f"{name}: arguments {argnums}"
        self.values, self.structure = variables(what, chosen[0] if self._single else chosen)

    @staticmethod
    def of_all(name: str, fun: Function, primals: Sequence[Any]) -> Call:
        """`fun(*primals)`, as a function of them all."""
        if not isinstance(primals, tuple | list):
            raise TypeError(
                f"{name}: primals must be a tuple of the function's arguments, such as (x,)."
            )
        return Call(name, fun, tuple(range(len(primals))), primals, {})

    def __call__(self, scope: Scope, values: Sequence[Value]) -> Any:
        chosen = tree.unflatten(self.structure, map(scope.admit, values))
        replaced = dict(zip(self._positions, [chosen] if self._single else chosen, strict=True))
        args = [
            replaced[k] if k in replaced else scope.admit_all(arg)
            for k, arg in enumerate(self._args)
        ]
        return self._fun(*args, **{key: scope.admit_all(arg) for key, arg in self._kwargs.items()})


def transformed(name: str, fun: Function) -> Callable[[Function], Function]:
    """Decorator that names a transform's result after `fun`."""
    if not callable(fun):
        raise TypeError(f"{name} takes a function, but got a {type(fun).__name__}.")
    # Not `fun.__dict__`: for a Layer that would be all its state.
    return functools.wraps(fun, updated=())
