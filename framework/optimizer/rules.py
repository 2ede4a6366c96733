"""The update rules, each written once as ops for eager, static and compiled steps.

A rule's fields decide which ops it emits. Its numbers, such as the rate, are operands, so they change freely.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import prim
from prim.dtypes import DType, float64
from prim.layout import astype, reshaped
from prim.value import Value

# Slots by name. A rule replaces the entries with their new values. `step` is already advanced: it counts from 1.
State: TypeAlias = dict[str, Value]
# The numbers of a parameter's group as attributes, each a 0-d value in the dtype of the arithmetic.
Numbers: TypeAlias = Any
STEP = "step"


@dataclass(frozen=True)
class Rule:
    """How one parameter moves, given a gradient that is already clipped and regularised."""

    def slots(self) -> tuple[str, ...]:
        """The names of the state kept for each parameter."""
        return ()

    def initial(
        self, slot: str, shape: tuple[int, ...], dtype: DType, group: Mapping[str, Any]
    ) -> np.ndarray:
        """A slot's value before the first step."""
        return np.zeros((), float64) if slot == STEP else np.zeros(shape, dtype)

    def takes_rows(self, decays: bool) -> bool:
        """Whether a row-sparse gradient is applied to its own rows alone, rather than written out in full."""
        return False

    def update(self, param: Value, grad: Value, state: State, rate: Value, n: Numbers) -> Value:
        """The parameter's new value."""
        raise NotImplementedError


@dataclass(frozen=True)
class Descent(Rule):
    """Gradient descent, with or without momentum."""

    has_momentum: bool
    nesterov: bool

    def slots(self) -> tuple[str, ...]:
        return (STEP, "velocity") if self.has_momentum else ()

    def takes_rows(self, decays: bool) -> bool:
        return not (decays or self.has_momentum)

    def update(self, param: Value, grad: Value, state: State, rate: Value, n: Numbers) -> Value:
        if self.has_momentum:
            # The first gradient enters undampened.
            share = prim.select(state[STEP] > 1.0, n.undampened, 1.0)
            velocity = state["velocity"] = n.momentum * state["velocity"] + share * grad
            grad = grad + n.momentum * velocity if self.nesterov else velocity
        return param - rate * grad


@dataclass(frozen=True)
class AdaptiveMoments(Rule):
    """Adam. If it `shrinks`, it first takes AdamW's decoupled decay off the parameter."""

    amsgrad: bool
    lazy: bool
    shrinks: bool = False

    def slots(self) -> tuple[str, ...]:
        return (STEP, "moment1", "moment2", *(["moment2_max"] if self.amsgrad else []))

    def takes_rows(self, decays: bool) -> bool:
        return self.lazy

    def update(self, param: Value, grad: Value, state: State, rate: Value, n: Numbers) -> Value:
        if self.shrinks:
            param = param * (1.0 - rate * n.weight_decay)
        mean = state["moment1"] = n.beta1 * state["moment1"] + n.rest1 * grad
        square = state["moment2"] = n.beta2 * state["moment2"] + n.rest2 * grad * grad
        if self.amsgrad:
            square = state["moment2_max"] = prim.maximum(state["moment2_max"], square)
        # 1 - beta**step, in a form that keeps its digits when beta is near 1.
        step = astype(state[STEP], param.dtype)
        seen1, seen2 = -prim.expm1(step * n.log_beta1), -prim.expm1(step * n.log_beta2)
        root2 = prim.sqrt(seen2)
        return param - (rate * root2 / seen1) * mean / (prim.sqrt(square) + n.epsilon * root2)


@dataclass(frozen=True)
class RootMeanSquare(Rule):
    """RMSProp. Paddle's form has epsilon under the root and the rate inside the momentum; torch's has neither."""

    centered: bool
    paddle_form: bool

    def slots(self) -> tuple[str, ...]:
        return ("mean_square", "momentum", *(["mean_grad"] if self.centered else []))

    def update(self, param: Value, grad: Value, state: State, rate: Value, n: Numbers) -> Value:
        spread = state["mean_square"] = n.rho * state["mean_square"] + n.rest * grad * grad
        if self.centered:
            mean = state["mean_grad"] = n.rho * state["mean_grad"] + n.rest * grad
            # Rounding can leave the variance of a steady gradient below zero.
            spread = prim.maximum(spread - mean * mean, 0.0)
        push = (
            rate * grad / prim.sqrt(spread + n.epsilon)
            if self.paddle_form
            else grad / (prim.sqrt(spread) + n.epsilon)
        )
        move = state["momentum"] = n.momentum * state["momentum"] + push
        return param - (move if self.paddle_form else rate * move)


@dataclass(frozen=True)
class AdaptiveGradient(Rule):
    """Adagrad. With `row_wise`, a row shares one accumulator, which sums its mean squared gradient."""

    row_wise: bool

    def slots(self) -> tuple[str, ...]:
        return (STEP, self._accumulator)

    def initial(
        self, slot: str, shape: tuple[int, ...], dtype: DType, group: Mapping[str, Any]
    ) -> np.ndarray:
        if slot == STEP:
            return super().initial(slot, shape, dtype, group)
        return np.full(
            shape[:1] if self.row_wise else shape, group["initial_accumulator_value"], dtype
        )

    def takes_rows(self, decays: bool) -> bool:
        return not decays

    def update(self, param: Value, grad: Value, state: State, rate: Value, n: Numbers) -> Value:
        rate = rate / (1.0 + (astype(state[STEP], param.dtype) - 1.0) * n.lr_decay)
        param, state[self._accumulator] = adagrad_step(
            param, state[self._accumulator], grad, -rate, n.epsilon
        )
        return param

    @property
    def _accumulator(self) -> str:
        return "row_moment" if self.row_wise else "moment"


def adagrad_step(
    param: Value, moment: Value, grad: Value, gain: Value, epsilon: Value
) -> tuple[Value, Value]:
    """The new parameter and accumulator. The update is added. An accumulator with fewer axes is one for each row."""
    square, shared = grad * grad, tuple(range(moment.ndim, grad.ndim))
    moment = moment + (prim.mean(square, axis=shared, keepdims=False) if shared else square)
    root = reshaped(prim.sqrt(moment) + epsilon, (*moment.shape, *(1 for _ in shared)))
    return param + gain * grad / root, moment
