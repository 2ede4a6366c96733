"""The Kullback-Leibler divergence, chosen by the classes of its two distributions."""

from collections.abc import Callable
from itertools import product
from typing import Any, TypeVar

from framework.core.tensor import Tensor
from framework.distribution.base import Distribution

__all__ = ["kl_divergence", "register_kl"]

Formula = TypeVar("Formula", bound=Callable[[Any, Any], Tensor])

_FORMULAS: dict[tuple[type, type], Callable[[Any, Any], Tensor]] = {}


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """Compute KL(p || q), the mean under `p` of `log(p / q)`.

    The formula is that of the classes nearest to `p`'s and then to `q`'s: one that was registered,
    or else the method of a class that both belong to.
    """
    for first, second in product(type(p).__mro__, type(q).__mro__):
        if (first, second) in _FORMULAS:
            return _FORMULAS[first, second](p, q)
        if first is second and first is not Distribution and "kl_divergence" in vars(first):
            return p.kl_divergence(q)
    raise NotImplementedError(
        f"kl_divergence has no formula for {type(p).__name__} and {type(q).__name__}. "
        "Add one with register_kl."
    )


def register_kl(
    cls_p: type[Distribution], cls_q: type[Distribution]
) -> Callable[[Formula], Formula]:
    """Make a decorator that gives `kl_divergence` its formula for two classes and their heirs."""
    for kind in (cls_p, cls_q):
        if not (isinstance(kind, type) and issubclass(kind, Distribution)):
            raise TypeError(f"register_kl takes subclasses of Distribution, not {kind!r}.")

    def register(formula: Formula) -> Formula:
        _FORMULAS[cls_p, cls_q] = formula
        return formula

    return register
