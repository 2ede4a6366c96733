"""The first-order optimizers. Positional arguments are Paddle's; keywords after them add torch's options.

`name` is accepted and unused, and so are `multi_precision` and `use_multi_tensor`: float16 parameters always
have float32 state and arithmetic, and a step is always fused.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from framework.core.tensor import Tensor
from framework.optimizer.base import Group, Parameters, Rate, WeightDecay
from framework.optimizer.checks import flag, fraction, non_negative, real
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.decay import L1Decay, as_decay
from framework.optimizer.rules import (
    AdaptiveGradient,
    AdaptiveMoments,
    Descent,
    RootMeanSquare,
    Rule,
)
from framework.optimizer.stepping import RuleOptimizer
from framework.optimizer.update import Recipe


def _options(
    rate: Rate, decay: WeightDecay, clip: ClipGradBase | None, maximize: bool, **own: Any
) -> Group:
    return {
        "learning_rate": rate,
        **own,
        "weight_decay": decay,
        "grad_clip": clip,
        "maximize": maximize,
    }


class SGD(RuleOptimizer):
    """Gradient descent: `p -= lr * g`. With `momentum`, `g` is a velocity, as in torch."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        *,
        momentum: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
    ) -> None:
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(
            parameters, _options(learning_rate, weight_decay, grad_clip, maximize, **own)
        )

    def _rule(self, group: Group) -> tuple[Rule, dict[str, float]]:
        momentum, dampening = (
            non_negative("momentum", group["momentum"]),
            real("dampening", group["dampening"]),
        )
        nesterov = flag("nesterov", group["nesterov"])
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum above 0 and no dampening.")
        return Descent(momentum > 0, nesterov), {"momentum": momentum, "undampened": 1 - dampening}


class Momentum(RuleOptimizer):
    """`v = momentum * v + g; p -= lr * v`, or with `use_nesterov`, `p -= lr * (g + momentum * v)`."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        momentum: float = 0.9,
        parameters: Parameters = None,
        use_nesterov: bool = False,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        multi_precision: bool = False,
        *,
        use_multi_tensor: bool = False,
        name: str | None = None,
        maximize: bool = False,
    ) -> None:
        own = {"momentum": momentum, "use_nesterov": use_nesterov}
        super().__init__(
            parameters, _options(learning_rate, weight_decay, grad_clip, maximize, **own)
        )

    def _rule(self, group: Group) -> tuple[Rule, dict[str, float]]:
        numbers = {"momentum": non_negative("momentum", group["momentum"]), "undampened": 1.0}
        return Descent(True, flag("use_nesterov", group["use_nesterov"])), numbers


class Adam(RuleOptimizer):
    """Adam with bias correction. With `lazy_mode`, a row-sparse gradient advances only the rows that it touches."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        own = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "lazy_mode": lazy_mode,
            "amsgrad": amsgrad,
        }
        super().__init__(
            parameters, _options(learning_rate, weight_decay, grad_clip, maximize, **own)
        )

    def _rule(self, group: Group) -> tuple[Rule, dict[str, float]]:
        return _adam_rule(group, shrinks=False)


class AdamW(RuleOptimizer):
    """Adam after `p *= 1 - lr * weight_decay`.

    `apply_decay_param_fun(param.name)` says whether a parameter decays, and `lr_ratio(param)` scales its rate.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: WeightDecay = 0.01,
        *,  # Paddle's releases differ in the order of the rest.
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        maximize: bool = False,
    ) -> None:
        self._lr_ratio, self._decays = lr_ratio, apply_decay_param_fun
        own = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "lazy_mode": lazy_mode,
            "amsgrad": amsgrad,
        }
        super().__init__(
            parameters, _options(learning_rate, weight_decay, grad_clip, maximize, **own)
        )

    def _rule(self, group: Group) -> tuple[Rule, dict[str, float]]:
        decay = as_decay(group["weight_decay"])
        if isinstance(decay, L1Decay):
            raise ValueError(
                "AdamW: weight_decay shrinks a parameter by a factor, so it cannot be an L1Decay."
            )
        return _adam_rule(group, shrinks=True)

    def _recipe_for(self, param: Tensor, recipe: Recipe) -> Recipe:
        recipe = super()._recipe_for(param, recipe._replace(decay=None))
        if self._lr_ratio is not None:
            recipe = recipe._replace(
                rate_scale=recipe.rate_scale * non_negative("lr_ratio", self._lr_ratio(param))
            )
        if self._decays is not None and not self._decays(param.name or ""):
            assert isinstance(recipe.rule, AdaptiveMoments)
            recipe = recipe._replace(rule=dataclasses.replace(recipe.rule, shrinks=False))
        return recipe


def _adam_rule(group: Group, shrinks: bool) -> tuple[Rule, dict[str, float]]:
    numbers = {"epsilon": non_negative("epsilon", group["epsilon"])}
    for k in "12":
        beta = fraction(f"beta{k}", group[f"beta{k}"])
        numbers |= {
            f"beta{k}": beta,
            f"rest{k}": 1 - beta,
            f"log_beta{k}": math.log(beta) if beta else -math.inf,
        }
    return AdaptiveMoments(
        flag("amsgrad", group["amsgrad"]), flag("lazy_mode", group["lazy_mode"]), shrinks
    ), numbers


class RMSProp(RuleOptimizer):
    """`s = rho * s + (1 - rho) * g**2; u = momentum * u + lr * g / sqrt(s + epsilon); p -= u`.

    `epsilon_in_root=False` gives torch's rule: `u = momentum * u + g / (sqrt(s) + epsilon); p -= lr * u`.
    """

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        name: str | None = None,
        *,
        epsilon_in_root: bool = True,
        maximize: bool = False,
    ) -> None:
        own = {"rho": rho, "epsilon": epsilon, "momentum": momentum, "centered": centered}
        own["epsilon_in_root"] = epsilon_in_root
        super().__init__(
            parameters, _options(learning_rate, weight_decay, grad_clip, maximize, **own)
        )

    def _rule(self, group: Group) -> tuple[Rule, dict[str, float]]:
        rho = fraction("rho", group["rho"])
        numbers = {name: non_negative(name, group[name]) for name in ("epsilon", "momentum")}
        rule = RootMeanSquare(
            flag("centered", group["centered"]), flag("epsilon_in_root", group["epsilon_in_root"])
        )
        return rule, numbers | {"rho": rho, "rest": 1 - rho}


class Adagrad(RuleOptimizer):
    """`s += g**2; p -= lr * g / (sqrt(s) + epsilon)`, with `lr` divided by `1 + (t - 1) * lr_decay` at step `t`.

    With `row_wise`, each row has one `s`, which sums the mean of the row's `g**2`.
    """

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
        *,
        lr_decay: float = 0.0,
        row_wise: bool = False,
        maximize: bool = False,
    ) -> None:
        own = {
            "epsilon": epsilon,
            "initial_accumulator_value": initial_accumulator_value,
            "lr_decay": lr_decay,
        }
        own["row_wise"] = row_wise
        super().__init__(
            parameters, _options(learning_rate, weight_decay, grad_clip, maximize, **own)
        )

    def _rule(self, group: Group) -> tuple[Rule, dict[str, float]]:
        non_negative("initial_accumulator_value", group["initial_accumulator_value"])
        numbers = {name: non_negative(name, group[name]) for name in ("epsilon", "lr_decay")}
        return AdaptiveGradient(flag("row_wise", group["row_wise"])), numbers
