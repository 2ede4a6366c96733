"""One step of an optimizer as a pure function of values, and the two ways to carry it out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.compiler import Executable
from framework.core.graph import trace
from framework.core.levels import innermost
from framework.core.program import set_atomically
from framework.core.tensor import Tensor
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.decay import Decay
from framework.optimizer.rules import STEP, Rule
from prim.dtypes import DType, float16, float32
from prim.layout import astype, reshaped
from prim.operand import Value
from prim.shapes import Type


class Recipe(NamedTuple):
    """All that decides the ops of one parameter's update, apart from types."""

    rule: Rule
    # The names of the entries in the group's vector of numbers.
    numbers: tuple[str, ...]
    maximize: bool
    clip: ClipGradBase | None
    # The kind of the group's weight decay, whose coefficient is among the numbers, or the parameter's own.
    decay: type[Decay] | Decay | None
    rate_scale: float = 1.0


class Task(NamedTuple):
    """One parameter's part in a step."""

    recipe: Recipe
    group: int
    # The parameter, and then its state in the order of the rule's slots.
    targets: Sequence[Tensor]
    gradient: Sequence[Tensor]


def arithmetic_dtype(dtype: DType) -> DType:
    """The dtype of a parameter's state and of its update's arithmetic. Squared gradients underflow in float16."""
    return float32 if dtype == float16 else dtype


def record_step(tasks: Sequence[Task], vectors: Sequence[Value]) -> None:
    """Add the step to the Program that is being recorded."""
    values = [prim.stop_gradient(tensor.value) for task in tasks for tensor in (*task.targets, *task.gradient)]
    results = iter(_step(_plan(tasks), vectors, iter(values)))
    for task in tasks:
        for target in task.targets:
            target.overwrite(next(results))


def run_step(tasks: Sequence[Task], vectors: Sequence[np.ndarray]) -> None:
    """Compute every new value in one call, and only then store them all."""
    arrays = [*vectors, *[innermost(tensor._held) for task in tasks for tensor in (*task.targets, *task.gradient)]]
    executable = _compiled(_plan(tasks), len(vectors), tuple([(array.shape, array.dtype) for array in arrays]))
    results = iter(executable([np.asarray(array) for array in arrays]))
    set_atomically([(target, "_held", target.successor(next(results))) for task in tasks for target in task.targets])


_Plan = tuple[tuple[Recipe, int], ...]


def _plan(tasks: Sequence[Task]) -> _Plan:
    return tuple([(task.recipe, task.group) for task in tasks])


@lru_cache(maxsize=64)
def _compiled(plan: _Plan, groups: int, types: tuple[Any, ...]) -> Executable:
    def step(*inputs: Value) -> list[Value]:
        return _step(plan, inputs[:groups], iter(inputs[groups:]))

    return Executable(trace(step, [Type(*known) for known in types]))


class _Numbers:
    """The entries of a group's vector as attributes, each taken out when it is first used."""

    def __init__(self, names: Sequence[str], vector: Value, dtype: DType) -> None:
        self._names, self._vector = names, astype(vector, dtype)

    def __getattr__(self, name: str) -> Value:
        k = self._names.index(name)
        number = vars(self)[name] = reshaped(prim.slice_axis(self._vector, axis=0, start=k, size=1, step=1), ())
        return number


class _Update:
    """One parameter's values on their way through a step."""

    def __init__(self, recipe: Recipe, values: Iterator[Value]) -> None:
        self.recipe, self.param = recipe, next(values)
        self.dtype = arithmetic_dtype(self.param.dtype)
        self.state = {slot: next(values) for slot in recipe.rule.slots()}
        self.grad = self.share = astype(next(values), self.dtype)

    def results(self, numbers: _Numbers) -> list[Value]:
        recipe, state = self.recipe, self.state
        param, grad = astype(self.param, self.dtype), -self.grad if recipe.maximize else self.grad
        if recipe.decay is not None:
            coeff = recipe.decay.coeff if isinstance(recipe.decay, Decay) else numbers.weight_decay
            grad = grad + coeff * recipe.decay.slope(param)
        if STEP in state:
            state[STEP] = state[STEP] + 1.0
        rate = numbers.rate if recipe.rate_scale == 1 else numbers.rate * recipe.rate_scale
        param = recipe.rule.update(param, grad, state, rate, numbers)
        return [astype(param, self.param.dtype), *state.values()]


def _step(plan: _Plan, vectors: Sequence[Value], values: Iterator[Value]) -> list[Value]:
    updates = [_Update(recipe, values) for recipe, _ in plan]
    _clip(updates)
    numbers: dict[tuple[int, DType], _Numbers] = {}
    results = []
    for update, (recipe, group) in zip(updates, plan, strict=True):
        if (group, update.dtype) not in numbers:
            numbers[group, update.dtype] = _Numbers(recipe.numbers, vectors[group], update.dtype)
        results += update.results(numbers[group, update.dtype])
    return results


def _clip(updates: Sequence[_Update]) -> None:
    """Groups with equal `grad_clip` are clipped together, so that a global norm spans them."""
    together = defaultdict(list)
    for update in updates:
        if update.recipe.clip is not None:
            together[update.recipe.clip].append(update)
    for clip, members in together.items():
        clipped = clip._clip([member.grad for member in members], [member.share for member in members])
        for member, grad in zip(members, clipped, strict=True):
            member.grad = grad
