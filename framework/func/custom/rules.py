"""`custom_jvp` and `custom_vjp`: a function's derivative, given as JAX gives it.

A `PyLayer` treats what its forward pass saves as constants. Here each derivative runs the user's
rule on the arguments themselves, so that higher orders differentiate all of it.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from framework import tree
from framework.calculus.reverse import BackwardSlice
from framework.control.blocks import symbol_of
from framework.core.levels import differentiating
from framework.core.placement import zeros_beside
from framework.core.program import current_program
from framework.core.random import STATE
from framework.core.taped import tape_of
from framework.core.tensor import Tensor, stored, wrap
from framework.dygraph import is_grad_enabled, set_grad_enabled
from framework.func.arguments import Function, as_tangents, as_tensors, positions, transformed
from framework.func.custom.pylayer import PyLayer, PyLayerContext
from framework.func.reverse import vjp
from prim.dtypes import is_inexact
from prim.value import Value


class _Call(NamedTuple):
    """A call's arguments. The `fixed` ones go by position, and the others form one tree."""

    function: "_CustomFunction"
    fixed: dict[int, Any]
    structure: tree.Structure
    # None stands for each tensor.
    leaves: Sequence[Any]
    keeps_tape: bool

    def others(self, tensors: Sequence[Any], number: Callable[[Any], Any] = lambda x: x) -> Any:
        """Rebuild the tuple of the other arguments, with `number` applied to any Python number."""
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is None else number(leaf) for leaf in self.leaves]
        return tree.unflatten(self.structure, leaves)

    def arguments(self, tensors: Sequence[Tensor]) -> list[Any]:
        others = iter(self.others(tensors))
        count = len(self.fixed) + len(self.structure.children)
        return [self.fixed[k] if k in self.fixed else next(others) for k in range(count)]


class _Known(NamedTuple):
    """A call whose rule is running, and its result."""

    call: _Call
    tensors: Sequence[Tensor]
    result: Any


_KNOWN: ContextVar[_Known | None] = ContextVar("known_call", default=None)


class _CustomFunction:
    def __init__(self, fun: Function, nondiff_argnums: Sequence[int], layer: type[PyLayer]) -> None:
        self._kind = type(self).__name__
        transformed(self._kind, fun)(self)
        self._fun = fun
        self._fixed = sorted(positions(f"{self._kind}: nondiff_argnums", nondiff_argnums))
        self._name = f"{self._kind} {getattr(fun, '__name__', type(fun).__name__)}"
        self._layer: Any = type(self._name, (layer,), {})
        self._rules: Sequence[Function] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._rules:
            raise RuntimeError(f"{self._name} has no rule yet: call def{self._kind[-3:]} on it.")
        if kwargs:
            bound = inspect.signature(self._fun).bind(*args, **kwargs)
            bound.apply_defaults()
            if bound.kwargs:
                raise TypeError(f"{self._name}: {list(bound.kwargs)} cannot be given by position.")
            args = bound.args
        if not all(0 <= k < len(args) for k in self._fixed):
            raise TypeError(
                f"{self._name}: nondiff_argnums is {self._fixed}, but the call has {len(args)} "
                "arguments."
            )
        fixed = {k: args[k] for k in self._fixed}
        others = as_tensors(tuple(arg for k, arg in enumerate(args) if k not in fixed))
        leaves, structure = tree.flatten(others)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        numbers = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        call = _Call(self, fixed, structure, numbers, is_grad_enabled())
        # A rule usually calls the function itself, which may be as dear as a solver.
        if (known := _KNOWN.get()) and _is_same(known, call, tensors):
            return known.result
        return self._layer.apply(_Opaque(call), *tensors)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)


class _Opaque:
    """Keeps a `PyLayer` from looking for tensors inside a call."""

    def __init__(self, call: _Call) -> None:
        self.call = call


def _is_same(known: _Known, call: _Call, tensors: Sequence[Tensor]) -> bool:
    def identities(call: _Call, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(id, [call.function, *call.fixed.values(), *call.leaves, *tensors]))

    is_alike = known.call.structure == call.structure
    return is_alike and identities(known.call, known.tensors) == identities(call, tensors)


class _CustomLayer(PyLayer):
    @staticmethod
    def forward(ctx: Any, opaque: _Opaque, *tensors: Tensor) -> Any:
        call = opaque.call
        # With the tape on, a result shows whether it depends on anything but the arguments.
        with set_grad_enabled(call.keeps_tape):
            result = call.function._fun(*call.arguments([x.detach() for x in tensors]))
        leaves, structure = tree.flatten(as_tensors(result))
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise TypeError(f"{call.function._name} must return a tensor, or a tree of tensors.")
        if _have_derivatives([y.value for y in leaves]):
            raise TypeError(
                f"{call.function._name} closes over a tensor that needs a derivative, which its "
                "rule cannot give. Pass that tensor as an argument, or detach it."
            )
        ctx.opaque = opaque
        ctx.tensors = tensors
        ctx.result = tree.unflatten(structure, leaves)
        return ctx.result


def _have_derivatives(results: Sequence[Value]) -> bool:
    """Tell whether results, computed from constant arguments, depend on a differentiated value."""
    if any(tape_of(y) is not None or differentiating(y) for y in results):
        return True
    if (block := current_program()) is None:
        return False
    # A traced function sees only a stand-in for what it closes over.
    outside = {x.symbol: stored(x.tensor) for x in block.captures if x.tensor is not None}
    moving = [symbol.source for symbol, value in outside.items() if differentiating(value)]
    return bool(BackwardSlice([symbol_of(y).source for y in results], moving).targets)


@contextmanager
def _running_rule(ctx: Any) -> Iterator[_Call]:
    call: _Call = ctx.opaque.call
    before = STATE.value
    token = _KNOWN.set(_Known(call, ctx.tensors, ctx.result))
    try:
        yield call
    finally:
        _KNOWN.reset(token)
    if STATE.value is not before:
        raise RuntimeError(
            f"The rule of {call.function._name} draws random numbers, which would not be those of "
            "the call. Draw them outside, and pass them as an argument."
        )


class _JvpLayer(_CustomLayer):
    @staticmethod
    def jvp(ctx: PyLayerContext, *tangents: Tensor) -> Any:
        return _push_forward(ctx, tangents)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        # The rule is linear in the tangents, so its own gradient is its transpose.
        zeros = [wrap(zeros_beside(x.value)) for x in ctx.tensors]
        floating = {k: x for k, x in enumerate(zeros) if is_inexact(x.value.dtype)}

        def linear(given: dict[int, Tensor]) -> list[Tensor]:
            return _push_forward(ctx, [given.get(k, zero) for k, zero in enumerate(zeros)])

        (found,) = vjp(linear, floating)[1](list(grads))
        return [found.get(k) for k in range(len(zeros))]


def _push_forward(ctx: Any, tangents: Sequence[Tensor]) -> list[Tensor]:
    with _running_rule(ctx) as call:
        (rule,) = call.function._rules
        given = call.others(tangents, lambda number: 0.0)
        pair = rule(*call.fixed.values(), call.others(ctx.tensors), given)
    what = f"the rule of {call.function._name}"
    results, structure = tree.flatten(ctx.result)
    values = [y.value for y in results]
    found = as_tangents(f"{what}: the tangent", _second(what, pair), structure, values)
    return [wrap(zeros_beside(y) if x is None else x) for x, y in zip(found, values, strict=True)]


class _VjpLayer(_CustomLayer):
    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        with _running_rule(ctx) as call:
            forward, backward = call.function._rules
            name = call.function._name
            residuals = _second(f"fwd of {name}", forward(*call.arguments(ctx.tensors)))
            cotangent = tree.unflatten(tree.structure(ctx.result), grads)
            found = backward(*call.fixed.values(), residuals, cotangent)
        arguments = call.structure.children
        if not isinstance(found, tuple | list) or len(found) != len(arguments):
            raise TypeError(
                f"bwd of {name} must return a tuple with a cotangent, or None, for each of its "
                f"{len(arguments)} arguments."
            )
        by_leaf: list[Any] = []
        for structure, own in zip(arguments, found, strict=True):
            blanks = [None] * len(tree.paths(structure))
            what = f"bwd of {name}: the cotangent"
            by_leaf += blanks if own is None else tree.flatten_up_to(structure, own, what)
        given = [x for x, leaf in zip(by_leaf, call.leaves, strict=True) if leaf is None]
        # Here None stands for zeros, where a `PyLayer` would leave the argument no gradient.
        pairs = zip(given, ctx.tensors, strict=True)
        return [wrap(zeros_beside(x.value)) if g is None else g for g, x in pairs]


def _second(what: str, pair: Any) -> Any:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{what} must return a pair, with the function's result first.")
    return pair[1]


class custom_jvp(_CustomFunction):
    """Give a function a forward rule of your own, from which every other derivative follows.

    Use it as a decorator, and then `defjvp`.

    Args:
        fun: The function. It must not close over a tensor that needs a derivative.
        nondiff_argnums: The positions of arguments that may be anything, and have no derivative.

    Example:
        >>> @fw.func.custom_jvp
        ... def softplus(x):
        ...     return fw.log(1 + fw.exp(x))
        >>> softplus.defjvps(lambda tangent, result, x: tangent * fw.sigmoid(x))
        >>> fw.func.grad(softplus)(100.0).item()  # The formula's own slope overflows here.
        1.0
    """

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        super().__init__(fun, nondiff_argnums, _JvpLayer)

    def defjvp(self, jvp: Function) -> Function:
        """Set `jvp(*nondiff, primals, tangents)`, which returns the result and its tangent.

        The tangent must be linear in `tangents`. This returns `jvp`, so it serves as a decorator.
        """
        self._rules = [jvp]
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Set a rule `jvp(tangent, result, *primals)` for each argument. None stands for zero."""
        if self._fixed:
            raise TypeError(f"{self._name}: defjvps cannot be used with nondiff_argnums.")

        def summed(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            if len(jvps) != len(primals):
                raise TypeError(f"{self._name} has {len(jvps)} rules for {len(primals)} arguments.")
            result = self(*primals)
            pairs = zip(jvps, tangents, strict=True)
            terms = [jvp(tangent, result, *primals) for jvp, tangent in pairs if jvp is not None]
            return result, tree.map(
                lambda y, *own: sum(own, wrap(zeros_beside(y.value))), result, *terms
            )

        self.defjvp(summed)


class custom_vjp(_CustomFunction):
    """Give a function a reverse rule of your own. It then has no forward derivative.

    Use it as a decorator, and then `defvjp`.

    Args:
        fun: The function. It must not close over a tensor that needs a derivative.
        nondiff_argnums: The positions of arguments that may be anything, and have no derivative.

    Example:
        >>> @fw.func.custom_vjp
        ... def clip_gradient(x):
        ...     return x.clone()
        >>> clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1, 1),))
        >>> fw.func.grad(lambda x: 5 * clip_gradient(x))(2.0).item()
        1.0
    """

    def __init__(self, fun: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        super().__init__(fun, nondiff_argnums, _VjpLayer)

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set the rule. Both halves run in the backward pass, and higher orders differentiate both.

        Args:
            fwd: Takes the function's arguments, and returns its result and any `residuals`. If it
                calls the function on those arguments, it gets the result that is already known.
            bwd: `bwd(*nondiff, residuals, cotangent)` returns a tuple with a cotangent, or None,
                for each of the other arguments.
        """
        self._rules = [fwd, bwd]
