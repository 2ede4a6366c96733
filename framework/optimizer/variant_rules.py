"""The update rules of the less common optimizers: Adam's relatives, Adadelta, Rprop and ASGD."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import prim
from framework.optimizer.rules import (
    STEP,
    Hyperparameters,
    State,
    UpdateRule,
    advance_moments,
    bias_corrections,
)
from prim.dtypes import DType, float64
from prim.layout import astype, reshaped
from prim.value import Value

_MOMENTS = (STEP, "moment1", "moment2")
# The base of NAdam's momentum schedule (Dozat).
_NADAM_BASE = 0.96
# RAdam trusts the second moment once its effective sample size is above this.
_RADAM_THRESHOLD = 5.0


@dataclass(frozen=True)
class AdamaxRule(UpdateRule):
    """Adam with a decaying maximum of `|g|` in place of the root mean square."""

    def slots(self) -> tuple[str, ...]:
        return (STEP, "moment", "inf_norm")

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        moment = hyper.beta1 * state["moment"] + hyper.one_minus_beta1 * grad
        inf_norm = prim.maximum(prim.abs(grad), hyper.beta2 * state["inf_norm"] + hyper.epsilon)
        state.update(moment=moment, inf_norm=inf_norm)
        bias_correction1, _ = bias_corrections(astype(state[STEP], param.dtype), hyper)
        return param - lr / bias_correction1 * moment / inf_norm


@dataclass(frozen=True)
class NAdamRule(UpdateRule):
    """Adam with Nesterov's momentum, whose coefficient `mu` rises with the step."""

    def slots(self) -> tuple[str, ...]:
        return (*_MOMENTS, "mu_product")

    def initial(
        self, slot: str, shape: tuple[int, ...], dtype: DType, group: Mapping[str, Any]
    ) -> np.ndarray:
        if slot == "mu_product":
            return np.ones((), dtype)
        return super().initial(slot, shape, dtype, group)

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        moment1, moment2 = advance_moments(grad, state, hyper)
        step = astype(state[STEP], param.dtype)
        decay = hyper.momentum_decay * math.log(_NADAM_BASE)
        mu = hyper.beta1 * (1.0 - 0.5 * prim.exp(step * decay))
        next_mu = hyper.beta1 * (1.0 - 0.5 * prim.exp((step + 1.0) * decay))
        product = state["mu_product"] * mu
        state["mu_product"] = product
        moment_weight = next_mu / (1.0 - product * next_mu)
        grad_weight = (1.0 - mu) / (1.0 - product)
        _, bias_correction2 = bias_corrections(step, hyper)
        root = prim.sqrt(moment2 / bias_correction2) + hyper.epsilon
        return param - lr * (moment_weight * moment1 + grad_weight * grad) / root


@dataclass(frozen=True)
class RAdamRule(UpdateRule):
    """Adam with its early steps rectified for the variance of the second moment (Liu et al.)."""

    def slots(self) -> tuple[str, ...]:
        return _MOMENTS

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        moment1, moment2 = advance_moments(grad, state, hyper)
        step = state[STEP]
        # The sample size is a small difference of large numbers, which float32 would lose.
        rate = -astype(hyper.log_beta2, float64)
        limit = 1.0 + 2.0 / prim.expm1(rate)
        size = limit - 2.0 * step / prim.expm1(step * rate)
        rectifier = prim.sqrt(_inverse_variance(size) / _inverse_variance(limit))
        bias_correction1, bias_correction2 = bias_corrections(astype(step, param.dtype), hyper)
        scale = astype(rectifier, param.dtype) * prim.sqrt(bias_correction2)
        adapted = scale * moment1 / (prim.sqrt(moment2) + hyper.epsilon)
        direction = prim.select(size > _RADAM_THRESHOLD, adapted, moment1)
        return param - lr / bias_correction1 * direction


def _inverse_variance(size: Value) -> Value:
    """Compute, up to a factor, one over the variance of Adam's step size at this sample size."""
    size = prim.maximum(size, _RADAM_THRESHOLD)
    return (size - 4.0) * (size - 2.0) / size


@dataclass(frozen=True)
class LambRule(UpdateRule):
    """Adam's direction plus weight decay, scaled to the parameter's norm (You et al.)."""

    decays: bool
    always_adapt: bool

    def slots(self) -> tuple[str, ...]:
        return _MOMENTS

    def is_elementwise(self) -> bool:
        return not self._adapts

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        moment1, moment2 = advance_moments(grad, state, hyper)
        step = astype(state[STEP], param.dtype)
        bias_correction1, bias_correction2 = bias_corrections(step, hyper)
        root = prim.sqrt(moment2 / bias_correction2) + hyper.epsilon
        direction = moment1 / bias_correction1 / root
        if self.decays:
            direction = direction + hyper.lamb_weight_decay * param
        if self._adapts:
            param_norm = _norm(param)
            direction_norm = _norm(direction)
            has_ratio = prim.minimum(param_norm, direction_norm) > 0.0
            lr = lr * prim.select(has_ratio, param_norm / direction_norm, 1.0)
        return param - lr * direction

    @property
    def _adapts(self) -> bool:
        return self.decays or self.always_adapt


def _norm(x: Value) -> Value:
    return prim.sqrt(prim.reduce_sum(x * x, tuple(range(x.ndim))))


@dataclass(frozen=True)
class AdadeltaRule(UpdateRule):
    """Scales the gradient by the root mean square of past updates over that of past gradients."""

    def slots(self) -> tuple[str, ...]:
        return ("avg_squared_grad", "avg_squared_update")

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        grads = hyper.rho * state["avg_squared_grad"] + hyper.one_minus_rho * grad * grad
        updates = state["avg_squared_update"]
        move = prim.sqrt((updates + hyper.epsilon) / (grads + hyper.epsilon)) * grad
        state["avg_squared_grad"] = grads
        state["avg_squared_update"] = hyper.rho * updates + hyper.one_minus_rho * move * move
        return param - lr * move


@dataclass(frozen=True)
class RpropRule(UpdateRule):
    """Moves each element by a step size of its own, which grows while the gradient's sign holds."""

    def slots(self) -> tuple[str, ...]:
        return (STEP, "previous_sign", "step_size")

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        # Signs, because the product of two small gradients would underflow.
        sign = prim.sign(grad)
        agreement = sign * state["previous_sign"]
        flipped = agreement < 0.0
        growth = prim.select(agreement > 0.0, hyper.eta_plus, 1.0)
        factor = prim.select(flipped, hyper.eta_minus, growth)
        size = factor * prim.select(state[STEP] > 1.0, state["step_size"], lr)
        size = prim.minimum(prim.maximum(size, hyper.min_step), hyper.max_step)
        sign = prim.select(flipped, 0.0, sign)
        state.update(previous_sign=sign, step_size=size)
        return param - size * sign


@dataclass(frozen=True)
class ASGDRule(UpdateRule):
    """Descends along the mean of the last `window` gradients."""

    window: int

    def slots(self) -> tuple[str, ...]:
        return (STEP, "gradients")

    def initial(
        self, slot: str, shape: tuple[int, ...], dtype: DType, group: Mapping[str, Any]
    ) -> np.ndarray:
        return super().initial(slot, (self.window, *shape), dtype, group)

    def is_elementwise(self) -> bool:
        return False

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        kept = state["gradients"].shape[0]
        if kept != self.window:
            raise ValueError(
                f"ASGD: batch_num is {self.window}, but the state holds {kept} gradients. "
                "Make a new optimizer to change it."
            )
        positions = np.arange(self.window, dtype=float64)
        is_oldest = prim.equal(prim.remainder(state[STEP] - 1.0, float(self.window)), positions)
        is_oldest = reshaped(is_oldest, (self.window,) + (1,) * param.ndim)
        state["gradients"] = prim.select(is_oldest, grad, state["gradients"])
        # Summed afresh, as a running sum would keep the rounding errors of early, large gradients.
        total = prim.reduce_sum(state["gradients"], 0)
        count = prim.minimum(state[STEP], float(self.window))
        return param - lr / astype(count, param.dtype) * total
