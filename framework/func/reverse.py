"""Reverse mode as a transform of functions."""

from collections.abc import Sequence
from typing import Any

import prim
from framework.calculus.pending_pullbacks import pull_back_later
from framework.calculus.reverse import BackwardSlice
from framework.core.placement import ones_beside, zeros_beside
from framework.core.taped import Taped, new_leaf
from framework.dygraph.backward_pass import BackwardPass
from framework.func.arguments import ArgNums, Function, as_tangents, tensors, transformed
from framework.func.forward import is_recording
from framework.func.scope import PartialCall, Scope
from prim.layout import reshaped
from prim.shapes import element_count, type_of
from prim.value import Value


class Pullback:
    """Runs a call on a tape of its own. Calling this pulls the results' cotangents back.

    With `is_readable`, Python may make constants of the values inside, as it may on the eager tape.
    """

    def __init__(
        self, name: str, call: PartialCall, has_aux: bool = False, is_readable: bool = False
    ) -> None:
        self._name = name
        with Scope(name, is_tape=True) as scope:
            scope.level.differentiating = None if is_readable else name
            self._level = scope.tape
            self._inputs = [new_leaf(value, scope.tape) for value in call.values]
            self.structure, self._outputs, aux = call.run(scope, self._inputs, has_aux)
            self.values = [scope.release(y) for y in self._outputs]
            self.aux = scope.release_all(aux)

    def __call__(self, cotangents: Sequence[Value | None]) -> list[Value]:
        return self._pull_back(self._outputs, cotangents)

    def of_element(self, k: int, position: int) -> list[Value]:
        """Give the gradient of one element of result `k`, counted in row-major order."""
        flat = reshaped(self._outputs[k], (element_count(self.values[k].shape),))
        element = prim.slice_axis(flat, axis=0, start=position, size=1, step=1)
        return self._pull_back([element], [ones_beside(element)])

    def _pull_back(
        self, outputs: Sequence[Value], cotangents: Sequence[Value | None]
    ) -> list[Value]:
        roots = []
        seeds = []
        for y, seed in zip(outputs, cotangents, strict=True):
            if seed is not None and type(y) is Taped and y.level == self._level:
                roots.append(y)
                seeds.append(seed)
        path = BackwardSlice([y.source for y in roots], [x.source for x in self._inputs])
        found = None
        if is_recording() and path.targets:
            found = pull_back_later(self._name, path, self._inputs, roots, seeds)
        if found is None:
            found = BackwardPass(roots, path, self._level, create_graph=False).run(seeds)
        return [found[x.source] if x.source in found else zeros_beside(x) for x in self._inputs]


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Compute `fun(*primals)`, and a function that pulls a cotangent of that result back.

    Args:
        fun: A function of tensors, or of trees of them.
        primals: Its arguments.
        has_aux: Whether `fun` returns `(result, aux)`. Then `aux` comes back as a third item.

    Returns:
        The result, and a function from its cotangent to a tuple with one for each primal.

    Example:
        >>> product, pull_back = fw.func.vjp(lambda a, b: a * b, 2.0, 3.0)
        >>> [cotangent.item() for cotangent in pull_back(1.0)]
        [3.0, 2.0]
    """
    call = PartialCall.of_all("vjp", fun, primals)
    pullback = Pullback("vjp", call, has_aux)

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        seeds = as_tangents("vjp: the cotangent", cotangent, pullback.structure, pullback.values)
        return tensors(call.structure, pullback(seeds))

    result = tensors(pullback.structure, pullback.values)
    return (result, pull_back, pullback.aux) if has_aux else (result, pull_back)


def value_and_grad(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """Make a function that returns `(fun(...), gradient)`.

    Args:
        fun, argnums: As for `grad`.
        has_aux: Whether `fun` returns `(value, aux)`. The result is `((value, aux), gradient)`.

    Example:
        >>> value, slope = fw.func.value_and_grad(lambda x: x**3)(2.0)
        >>> value.item(), slope.item()
        (8.0, 12.0)
    """

    @transformed("grad", fun)
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = PartialCall("grad", fun, argnums, args, kwargs)
        pullback = Pullback("grad", call, has_aux)
        if pullback.structure.kind is not None:
            found = pullback.structure.kind.__name__
            raise TypeError(
                f"grad: the function must return one scalar, not a {found}. "
                "Did you mean has_aux=True?"
            )
        (y,) = pullback.values
        if y.shape != () or y.dtype.kind != "f":
            raise TypeError(
                f"grad: the function must return a floating scalar, not {type_of(y)}. "
                "Sum it, or use jacrev."
            )
        value = tensors(pullback.structure, [y])
        gradient = tensors(call.structure, pullback([ones_beside(y)]))
        return (value, pullback.aux) if has_aux else value, gradient

    return value_and_gradient


def grad(fun: Function, argnums: ArgNums = 0, has_aux: bool = False) -> Function:
    """Make a function that computes the gradient of `fun`, by reverse mode.

    Args:
        fun: A function that returns a floating scalar.
        argnums: The position of the argument to differentiate with respect to, which may be a
            tree. A tuple of positions gives a tuple of gradients.
        has_aux: Whether `fun` returns `(value, aux)`. The result is then `(gradient, aux)`.

    Example:
        >>> slope = fw.func.grad(lambda x: x**4)
        >>> slope(2.0).item(), fw.func.grad(slope)(2.0).item()
        (32.0, 48.0)
    """
    both = value_and_grad(fun, argnums, has_aux)

    @transformed("grad", fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient
