"""Forward mode and Taylor mode as transforms of functions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from framework import tree
from framework.calculus.forward import make_dual, split_dual
from framework.calculus.jets import Jet, Seed, along
from framework.calculus.operators import Operator, single
from framework.calculus.pending_jets import PendingJet
from framework.core.graph import Graph
from framework.core.placement import zeros_beside
from framework.func.arguments import Function, as_tangents, tensors
from framework.func.scope import PartialCall, Scope
from prim.operand import RECORDER
from prim.value import Value


class Pushforward(NamedTuple):
    """The leaves of a function's result, and a list like them for each derivative taken."""

    structure: tree.Structure
    values: list[Value]
    derivatives: list[list[Value]]
    aux: Any


def is_recording() -> bool:
    """Tell whether a derivative can be left pending, for the compiler to expand."""
    return isinstance(RECORDER.get(), Graph)


def _push_tangents(
    name: str, call: PartialCall, tangents: Sequence[Value | None], has_aux: bool = False
) -> Pushforward:
    """Run a call in forward mode. A tangent of None is zero."""
    with Scope(name) as scope:
        scope.level.differentiating = name
        duals = [make_dual(x, t, scope.level) for x, t in zip(call.values, tangents, strict=True)]
        structure, results, aux = call.run(scope, duals, has_aux)
        pairs = [split_dual(scope.release(y), scope.level) for y in results]
        aux = scope.release_all(aux, lambda value: split_dual(value, scope.level)[0])
    found = [zeros_beside(y) if tangent is None else tangent for y, tangent in pairs]
    return Pushforward(structure, [y for y, _ in pairs], [found], aux)


def push_operators(
    name: str,
    call: PartialCall,
    seeds: Mapping[Seed, Value],
    operators: Sequence[Operator],
    has_aux: bool = False,
    pending: bool = False,
) -> Pushforward:
    """Run a call in Taylor mode, or with `pending` leave the derivatives as one node."""
    with Scope(name) as scope:
        scope.level.differentiating = name
        jet = PendingJet(scope.level, operators, name) if pending else Jet(scope.level, operators)
        structure, results, aux = call.run(scope, jet.start(call.values, seeds), has_aux)
        results = list(map(scope.release, results))
        derivatives = jet.finish(results)
        aux = scope.release_all(aux, jet.primal)
    return Pushforward(structure, list(map(jet.primal, results)), derivatives, aux)


def push_curve(
    name: str, call: PartialCall, series: Sequence[Sequence[Value | None]], has_aux: bool = False
) -> Pushforward:
    """Run a call along a curve. `series[k]` holds derivative `k + 1` of each input, or None."""
    if len(series) == 1 and not is_recording():
        return _push_tangents(name, call, series[0], has_aux)
    seeds = {
        Seed(argument, 0, order): value
        for order, values in enumerate(series, 1)
        for argument, value in enumerate(values)
        if value is not None
    }
    operators = [single(along(0, order + 1)) for order in range(len(series))]
    return push_operators(name, call, seeds, operators, has_aux, pending=is_recording())


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Compute `fun(*primals)` and its derivative along `tangents`, by forward mode.

    Args:
        fun: A function of tensors, or of trees of them.
        primals: A tuple of its arguments.
        tangents: A tuple that mirrors `primals`. None stands for zero.
        has_aux: Whether `fun` returns `(result, aux)`. Then `aux` comes back as a third item.

    Example:
        >>> value, tangent = fw.func.jvp(lambda a, b: a * b, (2.0, 3.0), (1.0, 0.0))
        >>> value.item(), tangent.item()
        (6.0, 3.0)
    """
    call = PartialCall.of_all("jvp", fun, primals)
    given = tuple(tangents) if isinstance(tangents, list) else tangents
    values = as_tangents("jvp: tangents", given, call.structure, call.values)
    pushed = push_curve("jvp", call, [values], has_aux)
    result = tensors(pushed.structure, pushed.values)
    tangent = tensors(pushed.structure, pushed.derivatives[0])
    return (result, tangent, pushed.aux) if has_aux else (result, tangent)


def jet(fun: Function, primals: Sequence[Any], series: Sequence[Sequence[Any]]) -> tuple[Any, Any]:
    """Compute `fun(*primals)` and its first `n` derivatives as the arguments move along a curve.

    As in JAX, the terms are derivatives: divide term `k` by `k!` for a power series.

    Args:
        fun: A function of tensors, or of trees of them.
        primals: A tuple of its arguments.
        series: For each argument, a list of its first `n` derivatives along the curve.

    Returns:
        The result, and the same tree with such a list at each leaf.

    Example:
        >>> value, terms = fw.func.jet(lambda x: x**4, (1.0,), ([1.0, 0.0, 0.0],))
        >>> [term.item() for term in terms]
        [4.0, 12.0, 24.0]
    """
    call = PartialCall.of_all("jet", fun, primals)
    if not isinstance(series, tuple | list) or not all(isinstance(x, tuple | list) for x in series):
        raise TypeError(
            "jet: series must hold a list of derivatives for each argument, such as ([dx, ddx],)."
        )
    lengths = [len(terms) for terms in series]
    if len(series) != len(primals) or len(set(lengths)) != 1:
        raise ValueError(
            f"jet: each of the {len(primals)} arguments needs a series of one length, "
            f"but got {lengths}."
        )
    by_order = [
        as_tangents(f"jet: term {k} of series", terms, call.structure, call.values)
        for k, terms in enumerate(zip(*series, strict=True))
    ]
    pushed = push_curve("jet", call, by_order)
    result = tensors(pushed.structure, pushed.values)
    terms = [tensors(pushed.structure, values) for values in pushed.derivatives]
    return result, tree.map(lambda _, *of_leaf: list(of_leaf), result, *terms)
