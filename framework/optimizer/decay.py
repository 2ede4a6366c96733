"""Weight decay: a term added to the gradient."""

from dataclasses import dataclass
from typing import Any

import prim
from framework.optimizer.checks import non_negative
from prim.value import Value


@dataclass(frozen=True)
class Decay:
    """A penalty of `coeff` times a norm of the parameter."""

    coeff: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "coeff", non_negative("weight_decay", self.coeff))

    @property
    def _coeff(self) -> float:
        """Give `coeff` under Paddle's private name, which DeepXDE reads."""
        return self.coeff

    @staticmethod
    def _penalty_gradient(param: Value) -> Value:
        """Return the gradient of the penalty, for a `coeff` of 1."""
        raise NotImplementedError


class L1Decay(Decay):
    """Adds `coeff * sign(p)` to the gradient of `p`."""

    @staticmethod
    def _penalty_gradient(param: Value) -> Value:
        return prim.sign(param)


class L2Decay(Decay):
    """Adds `coeff * p` to the gradient of `p`. A plain number as `weight_decay` means this."""

    @staticmethod
    def _penalty_gradient(param: Value) -> Value:
        return param


def as_decay(weight_decay: Any) -> Decay:
    """Convert a `weight_decay` option to a penalty: a number is L2, and None is zero."""
    if isinstance(weight_decay, Decay):
        return weight_decay
    return L2Decay(0.0 if weight_decay is None else weight_decay)
