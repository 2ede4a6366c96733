"""Reverse mode as a transform of functions."""

from collections.abc import Sequence
from typing import Any

from framework.calculus.reverse import BackwardSlice
from framework.core.taped import new_leaf
from framework.dygraph.backward_pass import BackwardPass
from framework.dygraph.grad import on_tape
from framework.func.scope import (
    ArgNums,
    Call,
    Function,
    Scope,
    changes,
    numeric_leaves,
    split_aux,
    tensors,
    transformed,
)
from framework.ops.arguments import as_value
from prim.layout import ones_like, zeros_like
from prim.shapes import type_of
from prim.value import Value


class Pullback:
    """Runs a call on a tape of its own. Calling the result turns the outputs' cotangents into the inputs'.

    With `is_readable`, Python may make constants of the values inside, as it may on the eager tape.
    """

    def __init__(
        self, name: str, call: Call, has_aux: bool = False, is_readable: bool = False
    ) -> None:
        with Scope(name, is_tape=True) as scope:
            scope.level.differentiating = None if is_readable else name
            self._level = scope.tape
            self._inputs = [new_leaf(value, scope.tape) for value in call.values]
            result, aux = split_aux(name, call(scope, self._inputs), has_aux)
            leaves, self.structure = numeric_leaves(f"{name}: the function's result", result)
            self._outputs = [as_value(leaf) for leaf in leaves]
            self.values, self.aux = (
                [scope.release(y) for y in self._outputs],
                scope.release_all(aux),
            )

    def __call__(self, cotangents: Sequence[Value]) -> list[Value]:
        pairs = zip(self._outputs, cotangents, strict=True)
        seeded = [(y, seed) for y, seed in pairs if seed is not None and on_tape(y, self._level)]
        roots = [y for y, _ in seeded]
        path = BackwardSlice([y.source for y in roots], [x.source for x in self._inputs])
        found = BackwardPass(roots, path, self._level, create_graph=False).run(
            [seed for _, seed in seeded]
        )
        return [found[x.source] if x.source in found else zeros_like(x) for x in self._inputs]


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`fun(*primals)`, and a function from a cotangent of that result to a tuple with one for each primal.

    With `has_aux`, `fun` returns `(result, aux)` and `aux` comes back as a third item.
    """
    call = Call.of_all("vjp", fun, primals)
    pullback = Pullback("vjp", call, has_aux)

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        seeds = changes("vjp: the cotangent", cotangent, pullback.structure, pullback.values)
        return tensors(call.structure, pullback(seeds))

    result = tensors(pullback.structure, pullback.values)
    return (result, pull_back, pullback.aux) if has_aux else (result, pull_back)


def value_and_grad(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """A function that gives `(fun(...), gradient)`, or `((value, aux), gradient)` with `has_aux`."""

    @transformed("grad", fun)
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = Call("grad", fun, argnums, args, kwargs)
        pullback = Pullback("grad", call, has_aux)
        if pullback.structure.kind is not None:
            found = pullback.structure.kind.__name__
            raise TypeError(
                f"grad: the function must return one scalar, not a {found}. Did you mean has_aux=True?"
            )
        (y,) = pullback.values
        if y.shape != () or y.dtype.kind != "f":
            raise TypeError(
                f"grad: the function must return a floating scalar, not {type_of(y)}. Sum it, or use jacrev."
            )
        value = tensors(pullback.structure, [y])
        return (value, pullback.aux) if has_aux else value, tensors(
            call.structure, pullback([ones_like(y)])
        )

    return value_and_gradient


def grad(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of the scalar `fun` with respect to the arguments at `argnums`.

    With `has_aux`, `fun` returns `(value, aux)` and the result is `(gradient, aux)`.
    """
    both = value_and_grad(fun, argnums, has_aux)

    @transformed("grad", fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient
