"""The base for an optimizer of the user's own, whose rule is written in tensor ops."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

from framework.core.tensor import Tensor, wrap
from framework.optimizer.base import Group, LearningRate, Parameters, WeightDecay
from framework.optimizer.checks import real
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.first_order import group_defaults
from framework.optimizer.rules import STEP, Hyperparameters, State, UpdateRule
from framework.optimizer.stepping import RuleOptimizer
from prim.layout import astype
from prim.shapes import type_of
from prim.value import Value

_COMMON_OPTIONS = ("learning_rate", "weight_decay", "grad_clip", "maximize")


class CustomOptimizer(RuleOptimizer):
    """Subclass this, name the `slots` and write `update`, to get a whole optimizer.

    It then works in eager, static and compiled steps, with groups, schedulers, clipping, weight
    decay and `state_dict`.

    Args:
        learning_rate, parameters, weight_decay, grad_clip, maximize: See `Optimizer`.
        options: Numbers, which become options of each group.

    Attributes:
        slots: The names of a parameter's state. Each starts as zeros of the parameter's shape.

    Example:
        >>> class SignDescent(fw.optimizer.CustomOptimizer):
        ...     @staticmethod
        ...     def update(param, grad, state, options):
        ...         return param - options.learning_rate * fw.sign(grad)
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> (w**2).backward()
        >>> SignDescent(0.25, parameters=[w]).step()
        >>> w.item()
        0.75
    """

    slots: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        parameters: Parameters = None,
        weight_decay: WeightDecay = None,
        grad_clip: ClipGradBase | None = None,
        *,
        maximize: bool = False,
        **options: float,
    ) -> None:
        name = type(self).__name__
        if self.update is not type(self).update or self.update is CustomOptimizer.update:
            raise TypeError(f"{name} must define update() as a staticmethod.")
        if isinstance(self.slots, str):
            raise TypeError(f"{name}.slots must be a tuple of names, not a str.")
        if taken := sorted({STEP, "lr", "params"}.intersection([*self.slots, *options])):
            raise ValueError(f"{name}: no slot or option can have the reserved names {taken}.")
        defaults = group_defaults(learning_rate, weight_decay, grad_clip, maximize, **options)
        super().__init__(parameters, defaults)

    @staticmethod
    def update(param: Tensor, grad: Tensor, state: dict[str, Tensor], options: Any) -> Tensor:
        """Return the parameter's new value, and replace the entries of `state` with theirs.

        `options` has the group's own options, its `learning_rate`, and the `step` counted from 1,
        each as a 0-d tensor. The function is recorded, so it must read nothing else that changes.
        """
        raise NotImplementedError

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        names = tuple(name for name in self._defaults if name not in _COMMON_OPTIONS)
        rule = _UserRule(self.update, tuple(self.slots), names)
        return rule, {name: real(name, group[name]) for name in names}


@dataclass(frozen=True)
class _UserRule(UpdateRule):
    function: Callable[..., Tensor]
    slot_names: tuple[str, ...]
    option_names: tuple[str, ...]

    def slots(self) -> tuple[str, ...]:
        return (STEP, *self.slot_names)

    def is_elementwise(self) -> bool:
        return False

    def update(
        self, param: Value, grad: Value, state: State, lr: Value, hyper: Hyperparameters
    ) -> Value:
        numbers = {name: getattr(hyper, name) for name in self.option_names}
        numbers |= {"learning_rate": lr, STEP: astype(state[STEP], param.dtype)}
        options = SimpleNamespace(**{name: wrap(x) for name, x in numbers.items()})
        own = {name: wrap(state[name]) for name in self.slot_names}
        result = self.function(wrap(param), wrap(grad), own, options)
        if own.keys() != set(self.slot_names):
            raise ValueError(
                f"{self.function.__qualname__} leaves the state {sorted(own)}, "
                f"but the slots are {sorted(self.slot_names)}."
            )
        state.update({x: self._checked(f"state[{x!r}]", own[x], param) for x in self.slot_names})
        return self._checked("its result", result, param)

    def _checked(self, what: str, found: object, param: Value) -> Value:
        kind = type_of(found.value) if isinstance(found, Tensor) else type(found).__name__
        if not isinstance(found, Tensor) or kind != type_of(param):
            raise TypeError(
                f"{self.function.__qualname__}: {what} must be a {type_of(param)} tensor like the "
                f"parameter, not {kind}."
            )
        return found.value
