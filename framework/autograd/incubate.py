"""`vjp` and `jvp` in the form of Paddle's `incubate.autograd`."""

from collections.abc import Callable, Sequence
from typing import Any

from framework import tree
from framework.core.placement import ones_beside
from framework.core.tensor import Tensor, wrap
from framework.func import forward, reverse


def vjp(func: Callable[..., Any], xs: Tensor | Sequence[Tensor], v: Any = None) -> tuple[Any, Any]:
    """Return `func(*xs)`, and `v` times its Jacobian for each of `xs`. `v` defaults to ones."""
    result, pull_back = reverse.vjp(func, *_as_tuple(xs))
    products = pull_back(_seeds_like("vjp", v, result))
    return result, products if isinstance(xs, Sequence) else products[0]


def jvp(func: Callable[..., Any], xs: Tensor | Sequence[Tensor], v: Any = None) -> tuple[Any, Any]:
    """Return `func(*xs)`, and its Jacobian times `v`, which defaults to ones."""
    primals = _as_tuple(xs)
    result, product = forward.jvp(func, primals, _seeds_like("jvp", v, primals))
    return result, product


def _as_tuple(xs: Any) -> tuple[Any, ...]:
    return tuple(xs) if isinstance(xs, Sequence) else (xs,)


def _seeds_like(caller: str, v: Any, values: Any) -> Any:
    """Nest `v`, or ones, as `values` are nested."""
    leaves, structure = tree.flatten(values)
    given = [wrap(ones_beside(leaf.value)) for leaf in leaves] if v is None else _as_tuple(v)
    if len(given) != len(leaves):
        raise ValueError(f"{caller}: v must hold {len(leaves)} tensors, but holds {len(given)}.")
    return tree.unflatten(structure, given)
