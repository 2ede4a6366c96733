"""Optimizers whose step is an update rule applied to each parameter."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from operator import is_
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from framework.core.atomic import set_atomically
from framework.core.gradient_slot import CLEARED, RowGradient
from framework.core.host_state import guarded, host_value
from framework.core.levels import innermost
from framework.core.placement import on_host
from framework.core.program import current_program
from framework.core.tensor import Tensor, constant, mark_as_follower, staged_store, stored, wrap
from framework.dygraph import enable_grad
from framework.dygraph.accumulation import dense
from framework.optimizer import snapshots
from framework.optimizer.base import Group, Optimizer, Parameters, learning_rate_of
from framework.optimizer.checks import flag, non_negative
from framework.optimizer.decay import as_decay
from framework.optimizer.rules import UpdateRule
from framework.optimizer.static_gradients import program_gradients
from framework.optimizer.step import Gradient, Step
from framework.optimizer.update import Layout, Recipe, Update
from framework.programs.mode import default_startup_program, static_program
from framework.programs.program import Program
from framework.row_sparse import arithmetic_dtype
from prim.dtypes import float64, is_complex, real_dtype
from prim.layout import broadcast
from prim.operand import recording

# A parameter's id, its group and its recipe.
_Entry: TypeAlias = tuple[int, int, Recipe]
# All that a `Step` depends on: the entries, the types of their gradients, and the number of groups.
_Basis: TypeAlias = tuple[list[_Entry], list[type], int]


class _ParsedGroup(NamedTuple):
    """A group's checked options. It is valid while the group holds the very same objects."""

    options: list[Any]
    recipe: Recipe
    # The values of `recipe.hyper_names`, without the learning rate, which is read at each step.
    hyper_values: list[float]


# Optimizers that the first release pickled refer to it by this name.
_Reading = _ParsedGroup


class _LatestStep(NamedTuple):
    basis: _Basis
    step: Step

    def __reduce__(self) -> tuple[Any, ...]:
        return NoneType, ()  # A copy of the optimizer makes its own.


class RuleOptimizer(Optimizer):
    """An optimizer whose subclass turns a group's options into a rule and its hyperparameters."""

    _latest: _LatestStep | None = None

    def __init__(self, parameters: Parameters, defaults: Group) -> None:
        # A slot's tensor is never replaced, because Programs recorded earlier read and write it.
        self._state: dict[Tensor, dict[str, Tensor]] = {}
        self._finds_parameters = parameters is None
        super().__init__(parameters=parameters, defaults=defaults)

    @cached_property
    def _parsed_groups(self) -> dict[int, _ParsedGroup]:
        # Not set in __init__, because an optimizer that the first release pickled lacks it.
        return {}

    def _rule(self, group: Group) -> tuple[UpdateRule, dict[str, float]]:
        """Return the rule and the hyperparameters that it reads, refusing invalid options."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        loss = None if closure is None else enable_grad()(closure)()
        self._apply(_accumulated_gradient)
        return loss

    def minimize(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Iterable[Tensor] | None = None,
        no_grad_set: Iterable[Tensor] | None = None,
    ) -> tuple[list[Any], list[tuple[Tensor, Tensor]]]:
        gradients = self._gradients(loss, parameters, no_grad_set)
        pairs = _dense_pairs(gradients)
        return self._step_with(gradients, startup_program), pairs

    def backward(
        self,
        loss: Tensor,
        startup_program: Any = None,
        parameters: Iterable[Tensor] | None = None,
        no_grad_set: Iterable[Tensor] | None = None,
    ) -> list[tuple[Tensor, Tensor]]:
        """Do the first half of `minimize`, and return the (parameter, gradient) pairs."""
        return _dense_pairs(self._gradients(loss, parameters, no_grad_set))

    def apply_gradients(self, params_grads: Iterable[tuple[Tensor, Tensor | None]]) -> list[Any]:
        """Do the second half of `minimize`: step with these gradients, and return the new ops."""
        gradients: dict[Tensor, Gradient] = {}
        for k, (param, gradient) in enumerate(params_grads):
            if gradient is None or param.stop_gradient:
                continue
            if param in gradients:
                raise ValueError(f"apply_gradients: the parameter of pair {k} appears twice.")
            if gradient.shape != param.shape:
                raise ValueError(
                    f"apply_gradients: pair {k} has a gradient of shape {gradient.shape} "
                    f"for a parameter of shape {param.shape}."
                )
            gradients[param] = gradient
        return self._step_with(gradients, None)

    def _gradients(
        self,
        loss: Tensor,
        parameters: Iterable[Tensor] | None,
        no_grad_set: Iterable[Tensor] | None,
    ) -> dict[Tensor, Gradient]:
        program = static_program()
        if parameters is None and not self._finds_parameters:
            parameters = self._parameters()
        if program is None:
            return _accumulated_gradients(parameters or (), set(no_grad_set or ()))
        return program_gradients(program, loss, parameters, no_grad_set)

    def _step_with(self, gradients: dict[Tensor, Gradient], startup_program: Any) -> list[Any]:
        program = static_program()
        listed = set(self._parameters())
        self.param_groups[0]["params"].extend(param for param in gradients if param not in listed)
        first_new_node = len(program.nodes) if program else 0
        self._apply(gradients.get, among=set(gradients))
        if program is None:
            return []
        self._reset_with_parameters(startup_program or default_startup_program())
        return program.nodes[first_new_node:]

    def state_dict(self) -> dict[str, Any]:
        state = {
            position: {
                slot: wrap(np.array(on_host(innermost(stored(tensor)))))
                for slot, tensor in self._state[param].items()
            }
            for position, param in enumerate(self._parameters())
            if self._state.get(param)
        }
        return {"state": state, "param_groups": snapshots.store_groups(self.param_groups)}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups, restore_groups = snapshots.read_groups(self, state_dict)
        saved = {str(position): slots for position, slots in state_dict["state"].items()}
        members = [(param, group) for group in groups for param in group["params"]]
        loaded = []
        for position, (param, group) in enumerate(members):
            saved_slots = saved.pop(str(position), {})
            rule, _ = self._rule(group)
            for slot in dict.fromkeys([*self._state.get(param, ()), *saved_slots]):
                array = _initial_state(param, slot, rule, group)
                if slot in saved_slots:
                    what = f"state[{position}][{slot!r}]"
                    array = snapshots.read_array(what, saved_slots[slot], array.shape, array.dtype)
                loaded.append((param, slot, array))
        if saved:
            raise ValueError(
                f"set_state_dict: there is state for {sorted(saved)}, but no such parameters."
            )
        restore_groups()
        writes = []
        for param, slot, array in loaded:
            tensor = self._state.setdefault(param, {}).setdefault(
                slot, _new_slot(param, slot, array)
            )
            writes.append(staged_store(tensor, array))
        set_atomically(writes)

    def _reset_with_parameters(self, startup: Program) -> None:
        """Have a startup Program reset the state of each parameter that it initialises."""
        with recording(startup):
            for group in self.param_groups:
                rule, _ = self._rule(group)
                for param in filter(startup.written.__contains__, group["params"]):
                    for slot, tensor in self._state.get(param, {}).items():
                        current = stored(tensor)
                        fill = np.asarray(rule.initial(slot, (), current.dtype, group).flat[0])
                        tensor.overwrite(broadcast(constant(fill), current.shape))

    def _check(self, group: Group) -> None:
        super()._check(group)
        self._parse(group)

    def _parse(self, group: Group) -> _ParsedGroup:
        rule, hyper = self._rule(group)
        decay = as_decay(group["weight_decay"])
        recipe = Recipe(
            rule,
            hyper_names=("lr", "weight_decay", *hyper),
            maximize=flag("maximize", group["maximize"]),
            clip=group["grad_clip"],
            decay=type(decay) if decay.coeff else None,
        )
        # A tensor or an array can change and stay the same object, so its group is never cached.
        mutable = any(isinstance(option, Tensor | np.ndarray) for option in group.values())
        options = [] if mutable else list(group.values())
        return _ParsedGroup(options, recipe, [decay.coeff, *hyper.values()])

    def _parsed_group(self, index: int) -> _ParsedGroup:
        """Parse the group at `index`, unless it is unchanged since the last time."""
        group = self.param_groups[index]
        parsed = self._parsed_groups.get(index)
        if (
            parsed is None
            or len(group) != len(parsed.options)
            or not all(map(is_, group.values(), parsed.options))
        ):
            super()._check(group)
            parsed = self._parse(group)
            self._parsed_groups[index] = parsed
        return parsed

    def _hyper_values(self, index: int) -> list[float]:
        lr = learning_rate_of(self.param_groups[index])
        return [lr, *self._parsed_group(index).hyper_values]

    def _recipe_for(self, param: Tensor, recipe: Recipe, group: Group) -> Recipe:
        """Adjust the group's recipe by what `ParamAttr` says of this one parameter."""
        attributes = vars(param)
        scale = attributes.get("optimize_attr", {}).get("learning_rate", 1.0)
        if scale != 1:
            recipe = recipe._replace(lr_scale=non_negative("ParamAttr's learning_rate", scale))
        if (decay := attributes.get("regularizer")) is not None:
            recipe = recipe._replace(decay=as_decay(decay))
        return recipe if attributes.get("need_clip", True) else recipe._replace(clip=None)

    def _recipes(self, among: Container[Tensor] | None) -> list[_Entry]:
        """List each parameter's entry, which is all that a recorded step relies on."""
        recipes = []
        for index, group in enumerate(self.param_groups):
            recipe = self._parsed_group(index).recipe
            params = group["params"]
            if among is not None:
                params = [param for param in params if param in among]
            recipes += [(id(p), index, self._recipe_for(p, recipe, group)) for p in params]
        return recipes

    def _apply(
        self,
        gradient_of: Callable[[Tensor], Gradient | None],
        among: Container[Tensor] | None = None,
    ) -> None:
        """Run or record one step for those parameters, of `among` or all, that have a gradient."""
        what = "the optimizer's list of parameters and rules"
        recipes = guarded(what, partial(self._recipes, among), strict=True)
        params = self._parameters()
        if among is not None:
            params = [param for param in params if param in among]
        gradients = list(map(gradient_of, params))
        if RowGradient in map(type, gradients):
            gradients = list(map(_as_rule_takes, gradients, params, recipes))
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return
        basis = recipes, list(map(type, gradients)), len(self.param_groups)
        latest = self._latest
        if latest is None or latest.basis != basis:
            latest = _LatestStep(basis, self._new_step(params, basis))
        hyper_vectors = [
            host_value(partial(self._hyper_values, index), float64)
            for index in range(len(self.param_groups))
        ]
        if current_program() is None:
            self._latest = latest
            latest.step.run(present, hyper_vectors)
        else:
            latest.step.record(present, hyper_vectors)

    def _new_step(self, params: Sequence[Tensor], basis: _Basis) -> Step:
        recipes, gradient_types, group_count = basis
        updates = []
        members = []
        for param, (_, index, recipe), kind in zip(params, recipes, gradient_types, strict=True):
            if kind is not NoneType:
                updates.append(Update(recipe, index, kind is RowGradient))
                members.append([param, *self._slots(param, recipe.rule, self.param_groups[index])])
        return Step(Layout(updates, group_count), members)

    def _slots(self, param: Tensor, rule: UpdateRule, group: Group) -> Sequence[Tensor]:
        """Return a parameter's state. New slots are arrays, which a recording then captures."""
        state = self._state.setdefault(param, {})
        for slot in rule.slots():
            if slot not in state:
                state[slot] = _new_slot(param, slot, _initial_state(param, slot, rule, group))
        return [mark_as_follower(state[slot]) for slot in rule.slots()]


def _as_rule_takes(gradient: Gradient | None, param: Tensor, entry: _Entry) -> Gradient | None:
    """Write a row-sparse gradient out, unless the parameter's rule can update those rows alone."""
    _, _, recipe = entry
    if gradient is None or recipe.rule.supports_sparse(recipe.decay is not None):
        return gradient
    return _to_dense(gradient, param)


def _new_slot(param: Tensor, slot: str, array: np.ndarray) -> Tensor:
    """Wrap a slot's first value, with the name under which `static.save` stores it."""
    tensor = wrap(array)
    if param.name:
        tensor.name = f"{param.name}_{slot}"
    return tensor


def _initial_state(param: Tensor, slot: str, rule: UpdateRule, group: Group) -> np.ndarray:
    value = stored(param)
    shape = (*value.shape, 2) if is_complex(value) else value.shape
    return rule.initial(slot, shape, arithmetic_dtype(real_dtype(value.dtype)), group)


def _accumulated_gradient(param: Tensor) -> Gradient | None:
    gradient = None if param.stop_gradient else param.gradient_slot().gradient
    return None if gradient is CLEARED else gradient


def _accumulated_gradients(
    parameters: Iterable[Tensor], excluded: Container[Tensor]
) -> dict[Tensor, Gradient]:
    gradients = {}
    for param in parameters:
        if param not in excluded and (gradient := _accumulated_gradient(param)) is not None:
            gradients[param] = gradient
    return gradients


def _dense_pairs(gradients: Mapping[Tensor, Gradient]) -> list[tuple[Tensor, Tensor]]:
    return [(param, _to_dense(gradient, param)) for param, gradient in gradients.items()]


def _to_dense(gradient: Gradient, param: Tensor) -> Tensor:
    if isinstance(gradient, RowGradient):
        return wrap(dense(gradient, param.value.shape))
    return gradient
