"""The less common first-order optimizers. Arguments follow the conventions of `first_order`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from framework.core.tensor import Tensor
from framework.optimizer.base import Group, LearningRate, Parameters, WeightDecay
from framework.optimizer.checks import count, flag, fraction, non_negative, positive
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.first_order import adam_hyperparameters, group_defaults
from framework.optimizer.lr import LRScheduler
from framework.optimizer.rules import UpdateRule
from framework.optimizer.stepping import RuleOptimizer
from framework.optimizer.update import Recipe
from framework.optimizer.variant_rules import (
    AdadeltaRule,
    AdamaxRule,
    ASGDRule,
    LambRule,
    NAdamRule,
    RAdamRule,
    RpropRule,
)


class Adamax(RuleOptimizer):
    """Adam that divides by `u = max(|g|, beta2 * u + epsilon)` in place of the root mean square."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        return AdamaxRule(), adam_hyperparameters(group)


class NAdam(RuleOptimizer):
    """Adam with Nesterov's momentum.

    At step `t`, the momentum is `beta1 * (1 - 0.96**(t * momentum_decay) / 2)`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.002,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        momentum_decay: float = 0.004,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        options = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "momentum_decay": momentum_decay,
        }
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        decay = non_negative("momentum_decay", group["momentum_decay"])
        return NAdamRule(), adam_hyperparameters(group) | {"momentum_decay": decay}


class RAdam(RuleOptimizer):
    """Rectified Adam, which needs no warm-up.

    Its first few steps use momentum alone, and Adam's steps then grow to their full size.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        return RAdamRule(), adam_hyperparameters(group)


class Lamb(RuleOptimizer):
    """Adam for large batches: `p -= lr * |p| / |r| * r`.

    `r` is Adam's direction plus `lamb_weight_decay * p`. A parameter for which
    `exclude_from_weight_decay_fn(param)` holds has no decay. One without decay has no factor
    `|p| / |r|` either, unless `always_adapt` is set.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Parameters = None,
        grad_clip: ClipGradBase | None = None,
        exclude_from_weight_decay_fn: Callable[[Tensor], bool] | None = None,
        multi_precision: bool = False,
        always_adapt: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        self._excludes = exclude_from_weight_decay_fn
        options = {
            "lamb_weight_decay": lamb_weight_decay,
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "always_adapt": always_adapt,
        }
        defaults = group_defaults(learning_rate, None, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        decay = non_negative("lamb_weight_decay", group["lamb_weight_decay"])
        rule = LambRule(decays=decay > 0, always_adapt=flag("always_adapt", group["always_adapt"]))
        return rule, adam_hyperparameters(group) | {"lamb_weight_decay": decay}

    def _recipe_for(self, param: Tensor, recipe: Recipe, group: Group) -> Recipe:
        excludes = group.get("exclude_from_weight_decay_fn", self._excludes)
        if excludes is not None and excludes(param):
            assert isinstance(recipe.rule, LambRule)
            recipe = recipe._replace(rule=dataclasses.replace(recipe.rule, decays=False))
        return super()._recipe_for(param, recipe, group)


class Adadelta(RuleOptimizer):
    """Adadelta: `d = sqrt((u + epsilon) / (s + epsilon)) * g; p -= lr * d`.

    `s` and `u` are the averages of `g**2` and `d**2`, which decay at the rate `rho`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"epsilon": epsilon, "rho": rho}
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        rho = fraction("rho", group["rho"])
        epsilon = non_negative("epsilon", group["epsilon"])
        return AdadeltaRule(), {"epsilon": epsilon, "rho": rho, "one_minus_rho": 1 - rho}


class Rprop(RuleOptimizer):
    """Resilient backpropagation, for full batches. It reads only the gradient's sign.

    Each element's step size starts at `learning_rate` and stays within `learning_rate_range`. It
    is multiplied by `etas[1]` while the sign holds. When the sign flips it is multiplied by
    `etas[0]`, and the element rests for that step.
    """

    def __init__(
        self,
        learning_rate: float = 0.001,
        learning_rate_range: Sequence[float] = (1e-5, 50),
        parameters: Parameters = None,
        etas: Sequence[float] = (0.5, 1.2),
        grad_clip: ClipGradBase | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"learning_rate_range": learning_rate_range, "etas": etas}
        defaults = group_defaults(learning_rate, None, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        rate = group["learning_rate"]
        if isinstance(rate, LRScheduler):
            raise TypeError("Rprop adapts its own step sizes, so it takes no scheduler.")
        least, most = _positive_pair("learning_rate_range", group["learning_rate_range"])
        if not least <= rate <= most:
            raise ValueError(
                f"learning_rate must lie in the learning_rate_range {[least, most]}, but is {rate}."
            )
        shrink, grow = _positive_pair("etas", group["etas"])
        if not shrink < 1 < grow:
            raise ValueError(f"etas must lie below and above 1, but are {[shrink, grow]}.")
        hyper = {"min_step": least, "max_step": most, "eta_minus": shrink, "eta_plus": grow}
        return RpropRule(), hyper

    def _set_learning_rate(self, rate: LearningRate) -> None:
        raise TypeError(
            "Rprop's learning_rate is only its first step size, so it cannot be set later."
        )


def _positive_pair(name: str, pair: Any) -> tuple[float, float]:
    if not isinstance(pair, Sequence) or len(pair) != 2:
        raise TypeError(f"{name} must be two numbers, not {pair!r}.")
    return positive(name, pair[0]), positive(name, pair[1])


class ASGD(RuleOptimizer):
    """Stochastic average gradient: descends along the mean of the last `batch_num` gradients.

    It stores them all. torch's optimizer of this name is another method, which averages parameters.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        batch_num: int = 1,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        multi_precision: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"batch_num": batch_num}
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        return ASGDRule(count("batch_num", group["batch_num"])), {}
