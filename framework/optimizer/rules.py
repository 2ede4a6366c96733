"""The update rules, each written once as ops for eager, static and compiled steps.

A rule's fields decide which ops it emits. Its hyperparameters, such as the learning rate, are
operands, so they change without recompiling.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

import prim
from framework.row_sparse import adagrad_step
from prim.dtypes import DType, float64
from prim.layout import astype
from prim.value import Value

# One parameter's state, by slot name.
State: TypeAlias = dict[str, Value]
# The slot that counts steps. It is advanced before a rule sees it, so it counts from 1.
STEP = "step"


class Hyperparameters(Protocol):
    """A group's hyperparameters as attributes, each a 0-d value in the dtype of the arithmetic."""

    def __getattr__(self, name: str) -> Value: ...


@dataclass(frozen=True)
class UpdateRule:
    """How one parameter is updated, given a gradient that is already clipped and regularised."""

    def slots(self) -> tuple[str, ...]:
        """Name the state that is kept for each parameter. The names are keys of `state_dict()`."""
        return ()

    def initial(
        self, slot: str, shape: tuple[int, ...], dtype: DType, group: Mapping[str, Any]
    ) -> np.ndarray:
        """Make a slot's value before the first step, for a parameter of this shape."""
        return np.zeros((), float64) if slot == STEP else np.zeros(shape, dtype)

    def supports_sparse(self, has_weight_decay: bool) -> bool:
        """Say whether a row-sparse gradient updates only its own rows, or must be made dense."""
        return False

    def is_elementwise(self) -> bool:
        """Say whether each element of a parameter is updated apart from the others."""
        return True

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        """Return the parameter's new value, and replace the entries of `state` with theirs."""
        raise NotImplementedError


@dataclass(frozen=True)
class SGDRule(UpdateRule):
    """Gradient descent, with or without momentum."""

    has_momentum: bool
    nesterov: bool

    def slots(self) -> tuple[str, ...]:
        return (STEP, "velocity") if self.has_momentum else ()

    def supports_sparse(self, has_weight_decay: bool) -> bool:
        return not (has_weight_decay or self.has_momentum)

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        if self.has_momentum:
            # The first gradient enters undampened.
            grad_weight = prim.select(state[STEP] > 1.0, hyper.one_minus_dampening, 1.0)
            velocity = hyper.momentum * state["velocity"] + grad_weight * grad
            state["velocity"] = velocity
            grad = grad + hyper.momentum * velocity if self.nesterov else velocity
        return param - lr * grad


@dataclass(frozen=True)
class AdamRule(UpdateRule):
    """Adam. With `decoupled_decay` it first shrinks the parameter, as AdamW does."""

    amsgrad: bool
    lazy: bool
    decoupled_decay: bool = False

    def slots(self) -> tuple[str, ...]:
        moments = (STEP, "moment1", "moment2")
        return (*moments, "moment2_max") if self.amsgrad else moments

    def supports_sparse(self, has_weight_decay: bool) -> bool:
        return self.lazy

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        if self.decoupled_decay:
            param = param * (1.0 - lr * hyper.weight_decay)
        moment1, moment2 = advance_moments(grad, state, hyper)
        if self.amsgrad:
            moment2 = prim.maximum(state["moment2_max"], moment2)
            state["moment2_max"] = moment2
        step = astype(state[STEP], param.dtype)
        bias_correction1, bias_correction2 = bias_corrections(step, hyper)
        sqrt_correction2 = prim.sqrt(bias_correction2)
        step_size = lr * sqrt_correction2 / bias_correction1
        return param - step_size * moment1 / (prim.sqrt(moment2) + hyper.epsilon * sqrt_correction2)


def advance_moments(grad: Value, state: State, hyper: Hyperparameters) -> tuple[Value, Value]:
    """Update Adam's averages of `g` and `g**2` in `state`, and return them."""
    moment1 = hyper.beta1 * state["moment1"] + hyper.one_minus_beta1 * grad
    moment2 = hyper.beta2 * state["moment2"] + hyper.one_minus_beta2 * grad * grad
    state.update(moment1=moment1, moment2=moment2)
    return moment1, moment2


def bias_corrections(step: Value, hyper: Hyperparameters) -> tuple[Value, Value]:
    """Compute `1 - beta**step` for both betas, in a form that keeps its digits near 1."""
    return -prim.expm1(step * hyper.log_beta1), -prim.expm1(step * hyper.log_beta2)


@dataclass(frozen=True)
class RMSPropRule(UpdateRule):
    """RMSProp.

    Paddle's form has epsilon under the root and the learning rate inside the momentum. torch's
    has neither.
    """

    centered: bool
    paddle_form: bool

    def slots(self) -> tuple[str, ...]:
        averages = ("mean_square", "momentum")
        return (*averages, "mean_grad") if self.centered else averages

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        second_moment = hyper.rho * state["mean_square"] + hyper.one_minus_rho * grad * grad
        state["mean_square"] = second_moment
        if self.centered:
            mean = hyper.rho * state["mean_grad"] + hyper.one_minus_rho * grad
            state["mean_grad"] = mean
            # Rounding can leave the variance of a steady gradient below zero.
            second_moment = prim.maximum(second_moment - mean * mean, 0.0)
        if self.paddle_form:
            scaled_grad = lr * grad / prim.sqrt(second_moment + hyper.epsilon)
        else:
            scaled_grad = grad / (prim.sqrt(second_moment) + hyper.epsilon)
        velocity = hyper.momentum * state["momentum"] + scaled_grad
        state["momentum"] = velocity
        return param - (velocity if self.paddle_form else lr * velocity)


@dataclass(frozen=True)
class AdagradRule(UpdateRule):
    """Adagrad. With `row_wise`, a row has one accumulator, which sums its mean squared gradient."""

    row_wise: bool

    def slots(self) -> tuple[str, ...]:
        return (STEP, self._accumulator)

    def initial(
        self, slot: str, shape: tuple[int, ...], dtype: DType, group: Mapping[str, Any]
    ) -> np.ndarray:
        if slot == STEP:
            return super().initial(slot, shape, dtype, group)
        accumulator_shape = shape[:1] if self.row_wise else shape
        return np.full(accumulator_shape, group["initial_accumulator_value"], dtype)

    def supports_sparse(self, has_weight_decay: bool) -> bool:
        return not has_weight_decay

    def is_elementwise(self) -> bool:
        return not self.row_wise

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        lr = lr / (1.0 + (astype(state[STEP], param.dtype) - 1.0) * hyper.lr_decay)
        param, moment = adagrad_step(param, state[self._accumulator], grad, -lr, hyper.epsilon)
        state[self._accumulator] = moment
        return param

    @property
    def _accumulator(self) -> str:
        return "row_moment" if self.row_wise else "moment"


# Optimizers that the first release pickled refer to the rules by these names.
Descent = SGDRule
AdaptiveMoments = AdamRule
RootMeanSquare = RMSPropRule
AdaptiveGradient = AdagradRule
