"""What every transform does around the function that it calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from framework import tree
from framework.core.levels import new_level
from framework.core.taped import CURRENT_TAPE, PAUSED_UP_TO, Taped, new_leaf, tape_of
from framework.core.tensor import Tensor, wrap
from framework.func.arguments import (
    ArgNums,
    Function,
    as_primals,
    is_int,
    numeric_leaves,
    positions,
)
from framework.ops.arguments import as_value
from prim.value import Value


class Scope:
    """The level of one call of a transform, and a tape above it, on which `fw.grad` works inside.

    With `is_tape` the transform is reverse mode, and the two are one.
    """

    def __init__(self, name: str, is_tape: bool = False) -> None:
        self.name = name
        self.level = new_level()
        self.tape = self.level if is_tape else new_level()
        self.tape.enrolled = []

    def __enter__(self) -> Scope:
        paused = PAUSED_UP_TO.get()
        # `no_grad` reaches into vmap and jvp, but a gradient asked for by name is still taken.
        stays_paused = paused >= CURRENT_TAPE.get() and self.tape != self.level
        self._tokens = [
            CURRENT_TAPE.set(self.tape),
            PAUSED_UP_TO.set(self.tape if stays_paused else paused),
        ]
        return self

    def __exit__(self, *_: object) -> None:
        for token in self._tokens:
            token.var.reset(token)
        self.level.ended = self.name
        self.level.differentiating = None
        enrolled = self.tape.enrolled or []
        self.tape.enrolled = None
        for tensor, before, leaf in reversed(enrolled):
            # A tensor that outlives this tape, as one from a closure does, moves to the outer tape.
            if getattr(before, "level", 0) < self.level and tensor.value is leaf:
                tensor.rebind(before)
                if tape_of(before) is None:
                    tensor.stop_gradient = False

    def admit(self, value: Value) -> Tensor:
        """Make a tensor to pass in. If it needs a gradient outside, it is a variable inside too."""
        if tape_of(value) is None or (type(value) is Taped and value.level == self.tape):
            return wrap(value)
        return wrap(new_leaf(value, self.tape))

    def admit_all(self, argument: Any) -> Any:
        """Admit the tensors that need a gradient in a tree which is not being differentiated."""

        def needs_gradient(leaf: Any) -> bool:
            return isinstance(leaf, Tensor) and not leaf.stop_gradient

        if not any(map(needs_gradient, tree.leaves(argument))):
            return argument
        return tree.map(lambda x: self.admit(x.value) if needs_gradient(x) else x, argument)

    def release(self, leaf: Any) -> Value:
        """Take the value of a result off the inner tape."""
        value = as_value(leaf)
        return value.inner if type(value) is Taped and value.level == self.tape else value

    def release_all(self, result: Any, strip: Callable[[Value], Value] = lambda x: x) -> Any:
        """Release, and then `strip`, the tensors of a tree that may hold anything."""

        def released(leaf: Any) -> Any:
            return wrap(strip(self.release(leaf))) if isinstance(leaf, Tensor) else leaf

        return tree.map(released, result)


class PartialCall:
    """A call of `fun`, as a function of some of its positional arguments: one, or a tuple of them.

    `values` and `structure` are those arguments, flattened.
    """

    def __init__(
        self,
        name: str,
        fun: Function,
        argnums: ArgNums,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._fun = fun
        self._args = args
        self._kwargs = kwargs
        self._is_single = is_int(argnums)
        numbers = positions(f"{name}: argnums", argnums)
        if not all(-len(args) <= k < len(args) for k in numbers):
            raise TypeError(
                f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments."
            )
        self._positions = [k % len(args) for k in numbers]
        if len(set(self._positions)) != len(numbers):
            raise ValueError(f"{name}: argnums {argnums} names one argument twice.")
        chosen = tuple(args[k] for k in self._positions)
        if self._is_single:
            self.values, self.structure = as_primals(f"{name}: argument {argnums}", chosen[0])
        else:
            self.values, self.structure = as_primals(f"{name}: arguments {argnums}", chosen)

    @staticmethod
    def of_all(name: str, fun: Function, primals: Sequence[Any]) -> PartialCall:
        """Make `fun(*primals)` a function of all its arguments."""
        if not isinstance(primals, tuple | list):
            raise TypeError(
                f"{name}: primals must be a tuple of the function's arguments, such as (x,)."
            )
        return PartialCall(name, fun, tuple(range(len(primals))), primals, {})

    def run(
        self, scope: Scope, values: Sequence[Value], has_aux: bool
    ) -> tuple[tree.Structure, list[Value], Any]:
        """Call the function with these values, and return its result, flattened, and its `aux`."""
        chosen = tree.unflatten(self.structure, map(scope.admit, values))
        replaced = dict(zip(self._positions, [chosen] if self._is_single else chosen, strict=True))
        args = [
            replaced[k] if k in replaced else scope.admit_all(arg)
            for k, arg in enumerate(self._args)
        ]
        kwargs = {key: scope.admit_all(arg) for key, arg in self._kwargs.items()}
        result = self._fun(*args, **kwargs)
        aux = None
        if has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(
                    f"{scope.name}: with has_aux=True the function must return a pair "
                    "(result, aux)."
                )
            result, aux = result
        leaves, structure = numeric_leaves(f"{scope.name}: the function's result", result)
        return structure, list(map(as_value, leaves)), aux
