"""Optimizers whose step is an update rule applied to each parameter."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from framework.core.atomic import set_atomically
from framework.core.gradient_slot import CLEARED, RowGradient, gradient_parts
from framework.core.levels import innermost
from framework.core.program import current_program, guarded, host_value
from framework.core.tensor import Tensor, constant, wrap
from framework.dygraph import enable_grad
from framework.dygraph.accumulation import dense
from framework.optimizer import snapshots
from framework.optimizer.base import Group, Optimizer, Parameters, rate_of
from framework.optimizer.checks import flag, non_negative
from framework.optimizer.decay import as_decay
from framework.optimizer.row_ops import arithmetic_dtype
from framework.optimizer.rules import Rule
from framework.optimizer.static_gradients import program_gradients
from framework.optimizer.update import Recipe, Task, record_step, run_step
from framework.static import Program, default_startup_program, static_program
from prim.dtypes import float64
from prim.layout import broadcast
from prim.operand import recording


class _Reading(NamedTuple):
    """What a group's options come to. It is kept for as long as the group holds the very same objects."""

    options: list[Any]
    recipe: Recipe
    numbers: list[float]


class RuleOptimizer(Optimizer):
    """A subclass turns a group's options into a rule and its numbers."""

    def __init__(self, parameters: Parameters, defaults: Group) -> None:
        # A slot's tensor is never replaced, because Programs that were recorded earlier read and write it.
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._readings: dict[int, _Reading] = {}
        self._finds_parameters = parameters is None
        super().__init__(parameters, defaults)

    def _rule(self, group: Group) -> tuple[Rule, dict[str, float]]:
        """The rule and the numbers that it reads. Invalid options are refused here."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = None if closure is None else enable_grad()(closure)()
        self._apply(_held_gradient)
        return loss

    def minimize(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Iterable[Tensor] | None = None,
        no_grad_set: Iterable[Tensor] | None = None,
    ) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        program = static_program()
        chosen = (
            parameters if parameters is not None or self._finds_parameters else self._parameters()
        )
        gradients: dict[Tensor, Any]
        if program is None:
            excluded = set(no_grad_set or ())
            gradients = {
                p: g
                for p in chosen or ()
                if p not in excluded and (g := _held_gradient(p)) is not None
            }
        else:
            gradients = program_gradients(program, loss, chosen, no_grad_set)
        known = set(self._parameters())
        self.param_groups[0]["params"].extend(param for param in gradients if param not in known)
        pairs = [(param, _written_out(gradient, param)) for param, gradient in gradients.items()]
        first = len(program.nodes) if program else 0
        self._apply(gradients.get, among=set(gradients))
        if program is None:
            return [], pairs
        self._reset_with_parameters(startup_program or default_startup_program())
        return program.nodes[first:], pairs

    def state_dict(self) -> dict[str, Any]:
        state = {
            position: {
                slot: wrap(np.array(innermost(tensor._held)))
                for slot, tensor in self._state[param].items()
            }
            for position, param in enumerate(self._parameters())
            if self._state.get(param)
        }
        return {"state": state, "param_groups": snapshots.store_groups(self.param_groups)}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups, restore_groups = snapshots.read_groups(self, state_dict)
        saved = {str(position): slots for position, slots in state_dict["state"].items()}
        writes = []
        members = [(param, group) for group in groups for param in group["params"]]
        for position, (param, group) in enumerate(members):
            given, rule = saved.pop(str(position), {}), self._rule(group)[0]
            for slot in dict.fromkeys([*self._state.get(param, ()), *given]):
                array = self._initial(param, slot, rule, group)
                if slot in given:
                    array = snapshots.read_array(
                        f"state[{position}][{slot!r}]", given[slot], array.shape, array.dtype
                    )
                writes.append((param, slot, array))
        if saved:
            raise ValueError(
                f"set_state_dict: there is state for {sorted(saved)}, but no such parameters."
            )
        restore_groups()
        set_atomically(
            [
                (self._state.setdefault(p, {}).setdefault(slot, wrap(array)), "_held", array)
                for p, slot, array in writes
            ]
        )

    def _reset_with_parameters(self, startup: Program) -> None:
        """Have a startup Program that initialises a parameter also start that parameter's state afresh."""
        with recording(startup):
            for group in self.param_groups:
                rule = self._rule(group)[0]
                for param in filter(startup.written.__contains__, group["params"]):
                    for slot, tensor in self._state.get(param, {}).items():
                        fill = np.asarray(rule.initial(slot, (), tensor._held.dtype, group))
                        tensor.overwrite(broadcast(constant(fill), tensor._held.shape))

    def _check(self, group: Group) -> None:
        super()._check(group)
        self._interpret(group)

    def _interpret(self, group: Group) -> _Reading:
        rule, numbers = self._rule(group)
        decay = as_decay(group["weight_decay"])
        names, kind = ("rate", "weight_decay", *numbers), type(decay) if decay.coeff else None
        recipe = Recipe(rule, names, flag("maximize", group["maximize"]), group["grad_clip"], kind)
        # A tensor or an array can change and stay the same object, so then the group is read anew for each step.
        mutable = any(isinstance(option, Tensor | np.ndarray) for option in group.values())
        return _Reading(
            [] if mutable else list(group.values()), recipe, [decay.coeff, *numbers.values()]
        )

    def _reading(self, index: int) -> _Reading:
        group, known = self.param_groups[index], self._readings.get(index)
        if (
            known is None
            or len(group) != len(known.options)
            or not all(map(is_, group.values(), known.options))
        ):
            super()._check(group)
            known = self._readings[index] = self._interpret(group)
        return known

    def _numbers(self, index: int) -> list[float]:
        return [rate_of(self.param_groups[index]), *self._reading(index).numbers]

    def _recipe_for(self, param: Tensor, recipe: Recipe) -> Recipe:
        """The group's recipe, with what `ParamAttr` says of this one parameter."""
        attributes = vars(param)
        if (scale := attributes.get("optimize_attr", {}).get("learning_rate", 1.0)) != 1:
            recipe = recipe._replace(rate_scale=non_negative("ParamAttr's learning_rate", scale))
        if (decay := attributes.get("regularizer")) is not None:
            recipe = recipe._replace(decay=as_decay(decay))
        return recipe if attributes.get("need_clip", True) else recipe._replace(clip=None)

    def _layout(self, among: Container[Tensor] | None) -> list[tuple[int, int, Recipe]]:
        """The identity, the group and the recipe of each parameter: all that a recorded step relies on."""
        layout = []
        for index, group in enumerate(self.param_groups):
            recipe = self._reading(index).recipe
            chosen = (
                group["params"]
                if among is None
                else [param for param in group["params"] if param in among]
            )
            layout += [(id(param), index, self._recipe_for(param, recipe)) for param in chosen]
        return layout

    def _apply(
        self, gradient_of: Callable[[Tensor], Any], among: Container[Tensor] | None = None
    ) -> None:
        tasks, by_identity = [], {id(param): param for param in self._parameters()}
        what = "the optimizer's list of parameters and rules"
        for identity, index, recipe in guarded(what, partial(self._layout, among), strict=True):
            param = by_identity[identity]
            gradient = gradient_of(param)
            if gradient is None:
                continue
            if not recipe.rule.takes_rows(recipe.decay is not None):
                gradient = _written_out(gradient, param)
            targets = [param, *self._slots(param, recipe.rule, self.param_groups[index])]
            tasks.append(Task(recipe, index, targets, gradient_parts(gradient)))
        if tasks:
            vectors = [
                host_value(partial(self._numbers, index), float64)
                for index in range(len(self.param_groups))
            ]
            (run_step if current_program() is None else record_step)(tasks, vectors)

    def _slots(self, param: Tensor, rule: Rule, group: Group) -> Sequence[Tensor]:
        """A parameter's state. It is made as arrays even during a recording, which then captures it."""
        state = self._state.setdefault(param, {})
        for slot in rule.slots():
            if slot not in state:
                state[slot] = wrap(self._initial(param, slot, rule, group))
        return [state[slot] for slot in rule.slots()]

    @staticmethod
    def _initial(param: Tensor, slot: str, rule: Rule, group: Group) -> np.ndarray:
        return rule.initial(slot, param._held.shape, arithmetic_dtype(param._held.dtype), group)


def _held_gradient(param: Tensor) -> Tensor | RowGradient | None:
    gradient = None if param.stop_gradient else param.gradient_slot().gradient
    return None if gradient is CLEARED else gradient


def _written_out(gradient: Tensor | RowGradient, param: Tensor) -> Tensor:
    return (
        wrap(dense(gradient, param.value.shape)) if isinstance(gradient, RowGradient) else gradient
    )
