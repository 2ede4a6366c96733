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
    """Adam that divides by `u = max(|g|, beta2 * u + epsilon)` in place of the root mean square.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        beta1, beta2: The decay rates of the average of `g`, and of `u`.
        epsilon: What keeps `u` from 0.
        name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> adamax = fw.optimizer.Adamax(0.1, parameters=[w])
        >>> (w**2).backward()
        >>> adamax.step()
        >>> round(w.item(), 4)
        0.9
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
        return AdamaxRule(), adam_hyperparameters(group)


class NAdam(RuleOptimizer):
    """Adam with Nesterov's momentum.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        beta1, beta2, epsilon: See `Adam`.
        momentum_decay: At step `t`, the momentum is `beta1 * (1 - 0.96**(t * momentum_decay) / 2)`.
        name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> nadam = fw.optimizer.NAdam(0.1, parameters=[w])
        >>> (w**2).backward()
        >>> nadam.step()
        >>> round(w.item(), 4)
        0.8944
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

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        beta1, beta2, epsilon: See `Adam`.
        name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> radam = fw.optimizer.RAdam(0.1, parameters=[w])
        >>> (w**2).backward()
        >>> radam.step()
        >>> round(w.item(), 4)
        0.8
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

    Args:
        learning_rate, parameters, grad_clip, maximize: See `Optimizer`.
        beta1, beta2, epsilon: See `Adam`.
        lamb_weight_decay: `r` is Adam's direction plus this times `p`.
        exclude_from_weight_decay_fn: A function of a parameter. True gives it no decay.
        always_adapt: Whether a parameter without decay has the factor `|p| / |r|` too.
        multi_precision, name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> lamb = fw.optimizer.Lamb(0.1, parameters=[w])
        >>> (w**2).backward()
        >>> lamb.step()
        >>> round(w.item(), 4)
        0.9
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

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        rho: The decay rate of `s` and `u`, the averages of `g**2` and `d**2`.
        epsilon: What is added to both. It sets the size of the first steps.
        name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> adadelta = fw.optimizer.Adadelta(1.0, parameters=[w])
        >>> (w**2).backward()
        >>> adadelta.step()
        >>> round(w.item(), 4)
        0.9955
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

    Args:
        parameters, grad_clip, maximize: See `Optimizer`.
        learning_rate: Each element's first step size. It cannot be a scheduler.
        learning_rate_range: The least and the largest step size.
        etas: Two factors on an element's step size. The second applies while its sign holds. The
            first applies when the sign flips, and the element then rests for that step.
        multi_precision, name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> rprop = fw.optimizer.Rprop(0.1, parameters=[w])
        >>> (w**2).backward()
        >>> rprop.step()
        >>> round(w.item(), 4)
        0.9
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
    """Stochastic average gradient, which descends along the mean of the latest gradients.

    torch's optimizer of this name is another method, which averages parameters.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        batch_num: How many gradients are averaged. All of them are stored.
        multi_precision, name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> asgd = fw.optimizer.ASGD(0.1, batch_num=4, parameters=[w])
        >>> (w**2).backward()
        >>> asgd.step()
        >>> round(w.item(), 4)
        0.8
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
