"""The optimizers that precondition each weight matrix as a whole. Other parameters get AdamW.

Their `weight_decay` is decoupled, as AdamW's is.
"""

import dataclasses

from framework.core.tensor import Tensor
from framework.optimizer.base import Group, LearningRate, Parameters, WeightDecay
from framework.optimizer.checks import count, flag, fraction
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.first_order import adam_rule, group_defaults
from framework.optimizer.matrix_rules import MuonRule, SOAPRule
from framework.optimizer.rules import AdamRule, UpdateRule
from framework.optimizer.stepping import RuleOptimizer
from framework.optimizer.update import Recipe

_ADAMW = AdamRule(amsgrad=False, lazy=False, decoupled_decay=True)


class SOAP(RuleOptimizer):
    """Adam in the eigenbases of Shampoo's preconditioners (Vyas et al.).

    For a matrix with gradient `G`, the bases are the eigenvectors of the averages of `G @ G.T` and
    `G.T @ G`. Its first gradient only starts those, and does not move it. Vectors get AdamW.

    Args:
        learning_rate, parameters, grad_clip, maximize: See `Optimizer`.
        epsilon, weight_decay: See `AdamW`.
        beta1: The decay rate of the gradient's average.
        beta2: The decay rate of the averages of its square and of the two products.
        precondition_frequency: The steps between renewals of the bases.
        max_precondition_dim: A longer axis, such as an embedding's rows, is not rotated.

    Example:
        >>> w = fw.zeros([2, 2], requires_grad=True)
        >>> target = fw.to_tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> rate = fw.optimizer.lr.CosineAnnealingDecay(0.3, T_max=300)
        >>> soap = fw.optimizer.SOAP(rate, parameters=[w])
        >>> for _ in range(300):
        ...     ((w - target) ** 2).sum().backward()
        ...     soap.step()
        ...     soap.clear_grad()
        ...     rate.step()
        >>> bool(fw.allclose(w, target, atol=0.01))
        True
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.003,
        beta1: float = 0.95,
        beta2: float = 0.99,
        epsilon: float = 1e-8,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        *,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 4096,
        maximize: bool = False,
    ) -> None:
        options = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "precondition_frequency": precondition_frequency,
            "max_precondition_dim": max_precondition_dim,
        }
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        period = count("precondition_frequency", group["precondition_frequency"])
        longest = count("max_precondition_dim", group["max_precondition_dim"])
        return SOAPRule(period, longest), adam_rule(group, decoupled_decay=True)[1]

    def _recipe_for(self, param: Tensor, recipe: Recipe, group: Group) -> Recipe:
        rule = recipe.rule
        assert isinstance(rule, SOAPRule)
        axes = tuple(k for k, size in enumerate(param.shape) if 1 < size <= rule.longest_axis)
        own = dataclasses.replace(rule, axes=axes) if axes and _is_matrix(param) else _ADAMW
        return super()._recipe_for(param, recipe._replace(rule=own, decay=None), group)


class Muon(RuleOptimizer):
    """Momentum whose update of each matrix is made orthogonal (Jordan). Vectors get AdamW.

    The update is scaled by `0.2 * sqrt(max(rows, columns))`, so that Adam's learning rates suit it.
    Its size ignores the gradient's, so the rate must decay. Further axes count as columns.

    Args:
        learning_rate, parameters, grad_clip, maximize: See `Optimizer`.
        beta1, beta2, epsilon, weight_decay: See `AdamW`.
        momentum: The decay rate of the velocity.
        nesterov: Whether the update looks one step of the velocity ahead.
        ns_steps: The Newton-Schulz iterations.
        orthogonalize: False gives matrices AdamW too. Set it in a group for the first and the last
            layer, and for embeddings.

    Example:
        >>> w = fw.zeros([2, 2], requires_grad=True)
        >>> target = fw.to_tensor([[1.0, 2.0], [3.0, 4.0]])
        >>> rate = fw.optimizer.lr.CosineAnnealingDecay(0.3, T_max=300)
        >>> muon = fw.optimizer.Muon(rate, parameters=[w])
        >>> for _ in range(300):
        ...     ((w - target) ** 2).sum().backward()
        ...     muon.step()
        ...     muon.clear_grad()
        ...     rate.step()
        >>> bool(fw.allclose(w, target, atol=0.01))
        True
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        momentum: float = 0.95,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        *,
        nesterov: bool = True,
        ns_steps: int = 5,
        orthogonalize: bool = True,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        options = {
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_steps": ns_steps,
            "orthogonalize": orthogonalize,
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
        }
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        rule = MuonRule(flag("nesterov", group["nesterov"]), count("ns_steps", group["ns_steps"]))
        _, hyper = adam_rule(group, decoupled_decay=True)
        hyper["momentum"] = fraction("momentum", group["momentum"])
        return rule if flag("orthogonalize", group["orthogonalize"]) else _ADAMW, hyper

    def _recipe_for(self, param: Tensor, recipe: Recipe, group: Group) -> Recipe:
        own = recipe.rule if _is_matrix(param) else _ADAMW
        return super()._recipe_for(param, recipe._replace(rule=own, decay=None), group)


def _is_matrix(param: Tensor) -> bool:
    return param.ndim > 1 and param.size > 0
