"""The first-order optimizers.

Positional arguments are Paddle's, and the keywords after them add torch's options.
`name`, `multi_precision` and `use_multi_tensor` are accepted and unused: float16 parameters always
have float32 state and arithmetic, and a step is always fused.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from framework.core.tensor import Tensor
from framework.optimizer.base import Group, LearningRate, Parameters, WeightDecay
from framework.optimizer.checks import flag, fraction, non_negative, real
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.decay import L1Decay, as_decay
from framework.optimizer.rules import (
    AdagradRule,
    AdamRule,
    RMSPropRule,
    SGDRule,
    UpdateRule,
)
from framework.optimizer.stepping import RuleOptimizer
from framework.optimizer.update import GRAD_SCALE, Recipe


def group_defaults(
    learning_rate: LearningRate,
    weight_decay: WeightDecay,
    grad_clip: ClipGradBase | None,
    maximize: bool,
    **options: Any,
) -> Group:
    """Gather the options that every rule has, and a rule's own."""
    return {
        "learning_rate": learning_rate,
        **options,
        "weight_decay": weight_decay,
        "grad_clip": grad_clip,
        "maximize": maximize,
    }


class SGD(RuleOptimizer):
    """Gradient descent: `p -= lr * g`.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        momentum: Above 0, a velocity `v = momentum * v + (1 - dampening) * g` takes the place of
            `g`, as in torch.
        dampening: The share of each gradient after the first that the velocity leaves out.
        nesterov: Whether the step is along `g + momentum * v`.
        multi_precision, name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> sgd = fw.optimizer.SGD(0.1, parameters=[w])
        >>> (w**2).backward()
        >>> sgd.step()
        >>> round(w.item(), 4)
        0.8
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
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
        options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        momentum = non_negative("momentum", group["momentum"])
        dampening = real("dampening", group["dampening"])
        nesterov = flag("nesterov", group["nesterov"])
        if nesterov and (dampening or not momentum):
            raise ValueError("nesterov needs a momentum above 0 and no dampening.")
        hyper = {"momentum": momentum, "one_minus_dampening": 1 - dampening}
        return SGDRule(has_momentum=momentum > 0, nesterov=nesterov), hyper


class Momentum(RuleOptimizer):
    """Gradient descent with momentum: `v = momentum * v + g; p -= lr * v`.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        momentum: The decay rate of the velocity `v`.
        use_nesterov: Whether the step is along `g + momentum * v`.
        rescale_grad: A factor on the clipped gradient, before weight decay is added.
        multi_precision, use_multi_tensor, name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> momentum = fw.optimizer.Momentum(0.1, 0.9, parameters=[w], use_nesterov=True)
        >>> (w**2).backward()
        >>> momentum.step()
        >>> round(w.item(), 4)
        0.62
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        momentum: float = 0.9,
        parameters: Parameters = None,
        use_nesterov: bool = False,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        multi_precision: bool = False,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"momentum": momentum, "use_nesterov": use_nesterov}
        if rescale_grad != 1:  # Optional, so that snapshots without it still load.
            options["rescale_grad"] = rescale_grad
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        momentum = non_negative("momentum", group["momentum"])
        rule = SGDRule(has_momentum=True, nesterov=flag("use_nesterov", group["use_nesterov"]))
        hyper = {"momentum": momentum, "one_minus_dampening": 1.0}
        if "rescale_grad" in group:
            hyper[GRAD_SCALE] = non_negative("rescale_grad", group["rescale_grad"])
        return rule, hyper


class Adam(RuleOptimizer):
    """Adam: `p -= lr * m / (sqrt(v) + epsilon)`, with bias-corrected averages of `g` and `g**2`.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        beta1, beta2: The decay rates of the averages of `g` and of `g**2`.
        epsilon: What is added to the divisor, to keep it from 0.
        lazy_mode: Whether a row-sparse gradient advances only the rows that it touches.
        amsgrad: Whether the step divides by the largest average of `g**2` so far.
        multi_precision, use_multi_tensor, name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> adam = fw.optimizer.Adam(0.1, parameters=[w])
        >>> (w**2).backward()
        >>> adam.step()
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
        lazy_mode: bool = False,
        multi_precision: bool = False,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        options = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "lazy_mode": lazy_mode,
            "amsgrad": amsgrad,
        }
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        return adam_rule(group, decoupled_decay=False)


class AdamW(RuleOptimizer):
    """Adam with decoupled weight decay: `p *= 1 - lr * weight_decay`, and then Adam's update.

    Args:
        learning_rate, parameters, grad_clip, maximize: See `Optimizer`.
        beta1, beta2, epsilon, lazy_mode, amsgrad: See `Adam`.
        weight_decay: The rate at which parameters shrink. It does not enter the averages.
        lr_ratio: `lr_ratio(param)` gives a factor on that parameter's learning rate.
        apply_decay_param_fun: `apply_decay_param_fun(param.name)` says whether a parameter decays.
        use_lowprecision_moment: Must be false.
        multi_precision, name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> adamw = fw.optimizer.AdamW(0.1, parameters=[w], weight_decay=0.5)
        >>> (w**2).backward()
        >>> adamw.step()
        >>> round(w.item(), 4)
        0.85
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: WeightDecay = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: ClipGradBase | None = None,
        lazy_mode: bool = False,
        multi_precision: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        # Older releases of Paddle have `lr_ratio` in this position, and `flag` refuses a function.
        if flag("use_lowprecision_moment", use_lowprecision_moment or False):
            raise NotImplementedError(
                "AdamW: use_lowprecision_moment is not supported; the state is at least float32."
            )
        self._lr_ratio = lr_ratio
        self._decays = apply_decay_param_fun
        options = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "lazy_mode": lazy_mode,
            "amsgrad": amsgrad,
        }
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        return adam_rule(group, decoupled_decay=True)

    def _recipe_for(self, param: Tensor, recipe: Recipe, group: Group) -> Recipe:
        recipe = super()._recipe_for(param, recipe._replace(decay=None), group)
        if self._lr_ratio is not None:
            ratio = non_negative("lr_ratio", self._lr_ratio(param))
            recipe = recipe._replace(lr_scale=recipe.lr_scale * ratio)
        if self._decays is not None and not self._decays(param.name or ""):
            assert isinstance(recipe.rule, AdamRule)
            recipe = recipe._replace(rule=dataclasses.replace(recipe.rule, decoupled_decay=False))
        return recipe


def adam_rule(group: Group, decoupled_decay: bool) -> tuple[UpdateRule, dict[str, float]]:
    """Return Adam's rule for a group, and its hyperparameters."""
    if decoupled_decay and isinstance(as_decay(group["weight_decay"]), L1Decay):
        raise ValueError(
            "This weight_decay shrinks a parameter by a factor, so it cannot be an L1Decay."
        )
    amsgrad = flag("amsgrad", group.get("amsgrad", False))
    lazy = flag("lazy_mode", group.get("lazy_mode", False))
    return AdamRule(amsgrad, lazy, decoupled_decay), adam_hyperparameters(group)


def adam_hyperparameters(group: Group) -> dict[str, float]:
    """Return a group's `epsilon`, and its betas in each form that the rules read."""
    hyper = {"epsilon": non_negative("epsilon", group["epsilon"])}
    for k in "12":
        beta = fraction(f"beta{k}", group[f"beta{k}"])
        hyper |= {
            f"beta{k}": beta,
            f"one_minus_beta{k}": 1 - beta,
            f"log_beta{k}": math.log(beta) if beta else -math.inf,
        }
    return hyper


class RMSProp(RuleOptimizer):
    """RMSProp, which divides by a running root mean square of the gradient.

    The rule is `s = rho * s + (1 - rho) * g**2`, `u = momentum * u + lr * g / sqrt(s + epsilon)`,
    `p -= u`.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        rho: The decay rate of `s`.
        epsilon: What is added to `s`, to keep the divisor from 0.
        momentum: The decay rate of `u`.
        centered: Whether the square of the running mean of `g` is taken off `s` under the root.
        epsilon_in_root: False gives torch's rule, `u = momentum * u + g / (sqrt(s) + epsilon)` and
            `p -= lr * u`.
        name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> rmsprop = fw.optimizer.RMSProp(0.1, rho=0.75, parameters=[w])
        >>> (w**2).backward()
        >>> rmsprop.step()
        >>> round(w.item(), 4)
        0.8
    """

    def __init__(
        self,
        learning_rate: LearningRate,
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
        options = {
            "rho": rho,
            "epsilon": epsilon,
            "momentum": momentum,
            "centered": centered,
            "epsilon_in_root": epsilon_in_root,
        }
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        rho = fraction("rho", group["rho"])
        hyper = {name: non_negative(name, group[name]) for name in ("epsilon", "momentum")}
        rule = RMSPropRule(
            centered=flag("centered", group["centered"]),
            paddle_form=flag("epsilon_in_root", group["epsilon_in_root"]),
        )
        return rule, hyper | {"rho": rho, "one_minus_rho": 1 - rho}


class Adagrad(RuleOptimizer):
    """Adagrad: `s += g**2; p -= lr * g / (sqrt(s) + epsilon)`.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        epsilon: What is added to the divisor, to keep it from 0.
        initial_accumulator_value: Where `s` starts.
        lr_decay: At step `t`, `lr` is divided by `1 + (t - 1) * lr_decay`.
        row_wise: Whether each row has one `s`, which sums the mean of the row's `g**2`.
        name: Accepted for Paddle's sake, and unused.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> adagrad = fw.optimizer.Adagrad(0.1, parameters=[w])
        >>> (w**2).backward()
        >>> adagrad.step()
        >>> round(w.item(), 4)
        0.9
    """

    def __init__(
        self,
        learning_rate: LearningRate,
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
        options = {
            "epsilon": epsilon,
            "initial_accumulator_value": initial_accumulator_value,
            "lr_decay": lr_decay,
            "row_wise": row_wise,
        }
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        non_negative("initial_accumulator_value", group["initial_accumulator_value"])
        hyper = {name: non_negative(name, group[name]) for name in ("epsilon", "lr_decay")}
        return AdagradRule(flag("row_wise", group["row_wise"])), hyper
