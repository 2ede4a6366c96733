"""Forward mode and Taylor mode as transforms of functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from framework import tree
from framework.calculus.forward import make_dual, split_dual
from framework.calculus.series import make_series, split_series
from framework.func.scope import Call, Function, Scope, changes, numeric_leaves, split_aux, tensors
from prim.layout import zeros_like
from prim.value import Value


class Pushed(NamedTuple):
    """The leaves of a function's result. `derivatives[k]` holds derivative `k + 1` of each."""

    structure: tree.Structure
    values: list[Value]
    derivatives: list[list[Value]]
    aux: Any


def push_forward(
    name: str, call: Call, derivatives: Sequence[Sequence[Value]], has_aux: bool = False
) -> Pushed:
    """Run a call along a curve. `derivatives[k]` holds derivative `k + 1` of each input, or None for zero."""
    order = len(derivatives)
    with Scope(name) as scope:
        scope.level.differentiating = name

        def join(value: Value, *terms: Value) -> Value:
            return (
                make_dual(value, terms[0], scope.level)
                if order == 1
                else make_series(value, terms, scope.level)
            )

        def split(value: Value) -> tuple[Value, Sequence[Value]]:
            if order != 1:
                return split_series(value, scope.level, order)
            primal, tangent = split_dual(value, scope.level)
            return primal, [tangent]

        result, aux = split_aux(
            name, call(scope, list(map(join, call.values, *derivatives))), has_aux
        )
        leaves, structure = numeric_leaves(f"{name}: the function's result", result)
        pairs = [split(scope.release(leaf)) for leaf in leaves]
        aux = scope.release_all(aux, lambda value: split(value)[0])
    terms = [
        [zeros_like(y) if found[k] is None else found[k] for y, found in pairs]
        for k in range(order)
    ]
    return Pushed(structure, [y for y, _ in pairs], terms, aux)


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`fun(*primals)` and its derivative along `tangents`, which mirrors `primals`.

    With `has_aux`, `fun` returns `(result, aux)` and `aux` comes back as a third item.
    """
    call = Call.of_all("jvp", fun, primals)
    given = tuple(tangents) if isinstance(tangents, list) else tangents
    pushed = push_forward(
        "jvp", call, [changes("jvp: tangents", given, call.structure, call.values)], has_aux
    )
    pair = (
        tensors(pushed.structure, pushed.values),
        tensors(pushed.structure, pushed.derivatives[0]),
    )
    return (*pair, pushed.aux) if has_aux else pair


def jet(fun: Function, primals: Sequence[Any], series: Sequence[Sequence[Any]]) -> tuple[Any, Any]:
    """`fun(*primals)`, and its first `n` derivatives as the arguments move along a curve.

    `series[i]` lists the first `n` derivatives of argument `i`. Each leaf of the second result is
    such a list. As in JAX, the terms are derivatives: divide term `k` by `k!` for a power series.
    """
    call = Call.of_all("jet", fun, primals)
    if not isinstance(series, tuple | list) or not all(
        isinstance(terms, tuple | list) for terms in series
    ):
        raise TypeError(
            "jet: series must hold a list of derivatives for each argument, such as ([dx, ddx],)."
        )
    lengths = [len(terms) for terms in series]
    if len(series) != len(primals) or len(set(lengths)) != 1:
        raise ValueError(
            f"jet: each of the {len(primals)} arguments needs a series of one length, but got {lengths}."
        )
    derivatives = [
        changes(f"jet: term {k} of series", terms, call.structure, call.values)
        for k, terms in enumerate(zip(*series, strict=True))
    ]
    pushed = push_forward("jet", call, derivatives)
    result = tensors(pushed.structure, pushed.values)
    terms = [tensors(pushed.structure, values) for values in pushed.derivatives]
    return result, tree.map(lambda _, *of_leaf: list(of_leaf), result, *terms)
