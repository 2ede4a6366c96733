"""One step of an optimizer as a pure function of values, and the two ways to carry it out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.compiler import CompiledGraph
from framework.core.atomic import NativeCall, call_atomically
from framework.core.graph import trace
from framework.core.levels import innermost
from framework.core.tensor import Tensor, wrap
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.decay import Decay
from framework.optimizer.row_ops import arithmetic_dtype, put_rows, row_totals
from framework.optimizer.rules import STEP, Rule
from prim.dtypes import DType
from prim.layout import astype, reshaped
from prim.shapes import Type
from prim.value import Value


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
    # One tensor, or the indices and the rows of a row-sparse gradient.
    gradient: Sequence[Tensor]


class _Part(NamedTuple):
    """A task without its tensors."""

    recipe: Recipe
    group: int
    sparse: bool


def record_step(tasks: Sequence[Task], vectors: Sequence[Value]) -> None:
    """Add the step to the Program that is being recorded."""
    values = [
        prim.stop_gradient(tensor.value)
        for task in tasks
        for tensor in (*task.targets, *task.gradient)
    ]
    results = _step(_plan(tasks), vectors, iter(values))
    for (target, indices), new in zip(_destinations(tasks), results, strict=True):
        target.overwrite(new if indices is None else put_rows(target.value, indices.value, new))


def run_step(tasks: Sequence[Task], vectors: Sequence[np.ndarray]) -> None:
    """Compute every new value in one call, and only then store them all."""
    tasks = [_padded(task) if len(task.gradient) > 1 else task for task in tasks]
    calls: list[NativeCall] = []
    for (target, indices), new in zip(_destinations(tasks), _computed(tasks, vectors), strict=True):
        if indices is None:
            calls.append((setattr, target, "_held", target.successor(new)))
        else:
            calls += put_rows.calls(target, indices.array(), new)
    call_atomically(calls)


def _padded(task: Task) -> Task:
    """The task with its look-ups rounded up to one of a few counts, since each count is compiled anew."""
    indices, rows = (part.array() for part in task.gradient)
    extra = -len(indices) % max(1 << len(indices).bit_length() >> 3, 32)
    if not extra:
        return task
    # More look-ups of a row that is already there, which add nothing to its gradient.
    padding = np.full(extra, indices[0]), np.zeros((extra, *rows.shape[1:]), rows.dtype)
    return task._replace(
        gradient=[wrap(np.concatenate(pair)) for pair in zip((indices, rows), padding, strict=True)]
    )


def _plan(tasks: Sequence[Task]) -> tuple[_Part, ...]:
    return tuple([_Part(task.recipe, task.group, len(task.gradient) > 1) for task in tasks])


def _destinations(tasks: Sequence[Task]) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For each result of the step, its tensor and, if it is only some rows of it, their indices."""
    for task in tasks:
        for target in task.targets:
            yield target, task.gradient[0] if len(task.gradient) > 1 and target._held.ndim else None


def _computed(tasks: Sequence[Task], vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
    tensors = [tensor for task in tasks for tensor in (*task.targets, *task.gradient)]
    arrays = [*vectors, *[np.asarray(innermost(tensor._held)) for tensor in tensors]]
    plan: Any = _plan(tasks)
    return _compiled(plan, len(vectors), tuple([(array.shape, array.dtype) for array in arrays]))(
        arrays
    )


@lru_cache(maxsize=64)
def _compiled(plan: tuple[_Part, ...], groups: int, types: tuple[Any, ...]) -> CompiledGraph:
    def step(*inputs: Value) -> list[Value]:
        return _step(plan, inputs[:groups], iter(inputs[groups:]))

    return CompiledGraph(trace(step, [Type(*known) for known in types]))


class _Numbers:
    """The entries of a group's vector as attributes, each taken out when it is first used."""

    def __init__(self, names: Sequence[str], vector: Value, dtype: DType) -> None:
        self._names, self._vector = names, astype(vector, dtype)

    def __getattr__(self, name: str) -> Value:
        k = self._names.index(name)
        number = vars(self)[name] = reshaped(
            prim.slice_axis(self._vector, axis=0, start=k, size=1, step=1), ()
        )
        return number


class _Update:
    """One parameter's values on their way through a step. With a row-sparse gradient, only those rows of them."""

    def __init__(self, part: _Part, values: Iterator[Value]) -> None:
        self.recipe, self.param = part.recipe, next(values)
        self.dtype = arithmetic_dtype(self.param.dtype)
        # The state follows its parameter into another dtype, as when a model is refined in float64.
        slots = self.recipe.rule.slots()
        self.state = {
            slot: next(values) if slot == STEP else astype(next(values), self.dtype)
            for slot in slots
        }
        indices = next(values) if part.sparse else None
        self.grad = self.share = astype(next(values), self.dtype)
        if indices is not None:
            self.grad = row_totals(indices, self.share, height=self.param.shape[0])
            self.param = prim.gather(self.param, indices)
            self.state = {
                slot: prim.gather(x, indices) if x.ndim else x for slot, x in self.state.items()
            }

    def results(self, numbers: _Numbers) -> list[Value]:
        recipe, state = self.recipe, self.state
        param, grad = astype(self.param, self.dtype), -self.grad if recipe.maximize else self.grad
        if recipe.decay is not None:
            coeff = recipe.decay.coeff if isinstance(recipe.decay, Decay) else numbers.weight_decay
            grad = grad + coeff * recipe.decay._slope(param)
        if STEP in state:
            state[STEP] = state[STEP] + 1.0
        rate = numbers.rate if recipe.rate_scale == 1 else numbers.rate * recipe.rate_scale
        param = recipe.rule.update(param, grad, state, rate, numbers)
        return [astype(param, self.param.dtype), *state.values()]


def _step(plan: Sequence[_Part], vectors: Sequence[Value], values: Iterator[Value]) -> list[Value]:
    updates = [_Update(part, values) for part in plan]
    _clip(updates)
    numbers: dict[tuple[int, DType], _Numbers] = {}
    results = []
    for update, part in zip(updates, plan, strict=True):
        key = part.group, update.dtype
        if key not in numbers:
            numbers[key] = _Numbers(part.recipe.numbers, vectors[part.group], update.dtype)
        results += update.results(numbers[key])
    return results


def _clip(updates: Sequence[_Update]) -> None:
    """Groups with equal `grad_clip` are clipped together, so that a global norm spans them."""
    together = defaultdict(list)
    for update in updates:
        if update.recipe.clip is not None:
            together[update.recipe.clip].append(update)
    for clip, members in together.items():
        clipped = clip._clip(
            [member.grad for member in members], [member.share for member in members]
        )
        for member, grad in zip(members, clipped, strict=True):
            member.grad = grad
