"""One step of an optimizer as a pure function of values, which is either recorded or run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

import prim
from framework.compiler import CompiledGraph
from framework.compiler.elementwise_composite import ElementwiseComposite
from framework.core.atomic import NativeCall, call_atomically
from framework.core.graph import trace
from framework.core.lazy import Lazy
from framework.core.levels import innermost
from framework.core.symbol import Symbol
from framework.core.taped import Taped
from framework.core.tensor import Tensor, staged_overwrite, store_atomically, stored, wrap
from framework.deferred.signatures import EngineOp
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.decay import Decay
from framework.optimizer.rules import STEP, UpdateRule
from framework.row_sparse import arithmetic_dtype, put_rows, row_totals
from prim.dtypes import DType
from prim.layout import astype, reshaped
from prim.operand import RECORDER, Attrs
from prim.registry import add_engine_node
from prim.shapes import Shape, Type, type_of
from prim.value import Value

_shape_and_dtype = attrgetter("shape", "dtype")


class Recipe(NamedTuple):
    """All that decides the ops of one parameter's update, apart from types."""

    rule: UpdateRule
    # The names of the entries in the group's vector of hyperparameters.
    hyper_names: tuple[str, ...]
    maximize: bool
    clip: ClipGradBase | None
    # The parameter's own weight decay, or the class of the group's, whose coefficient is then
    # among the hyperparameters.
    decay: type[Decay] | Decay | None
    lr_scale: float = 1.0


class ParameterUpdate(NamedTuple):
    """One parameter's part in a step."""

    recipe: Recipe
    group: int
    # The parameter, and then its state in the order of the rule's slots.
    targets: Sequence[Tensor]
    # One tensor, or the indices and the rows of a row-sparse gradient.
    gradient: Sequence[Tensor]


# A `ParameterUpdate` without its tensors: its recipe, its group and whether its gradient is sparse.
# Compiled steps are cached by these. Each step makes them anew, so they are plain tuples.
_UpdateKey: TypeAlias = tuple[Recipe, int, bool]


def record_step(updates: Sequence[ParameterUpdate], hyper_vectors: Sequence[Value]) -> None:
    """Add the step to the Program that is being recorded. Each group has one of `hyper_vectors`."""
    values = [tensor.value for tensor in _operands(updates)]
    results = _step(_keys(updates), hyper_vectors, iter(values))
    for (target, indices), new in zip(_destinations(updates), results, strict=True):
        if indices is not None:
            target.overwrite(put_rows(target.value, indices.value, new))
        elif type(new) is Symbol and new.node.op is _update:
            target.rebind(target.successor(new))  # It needs no `stop_gradient` node.
        else:
            target.overwrite(new)


def run_step(updates: Sequence[ParameterUpdate], hyper_vectors: Sequence[Value]) -> None:
    """Compute every new value in one compiled call, and only then store them all."""
    if all(len(update.gradient) == 1 for update in updates):
        results = _compute(updates, hyper_vectors)
        targets: list[Tensor] = []
        for update in updates:
            # The parameter stays the leaf that it was. Its state is on no tape.
            results[len(targets)] = update.targets[0].successor(results[len(targets)])
            targets += update.targets
        store_atomically(targets, results)
        return
    updates = [_padded(update) if len(update.gradient) > 1 else update for update in updates]
    results = _compute(updates, hyper_vectors)
    calls: list[NativeCall] = []
    for (target, indices), new in zip(_destinations(updates), results, strict=True):
        if indices is None:
            tensor, attribute, value = staged_overwrite(target, new)
            calls.append((setattr, tensor, attribute, value))
        else:
            calls += put_rows.calls(target, indices.array(), new)
    call_atomically(calls)


def _compute(updates: Sequence[ParameterUpdate], hyper_vectors: Sequence[Value]) -> list[Any]:
    # A function of its own, so that `arrays` is gone before rows are written: a table that
    # something else refers to would be copied whole.
    held = map(stored, _operands(updates))
    values = [*hyper_vectors, *[x if type(x) is ndarray else _elements(x) for x in held]]
    attrs = {"keys": _keys(updates), "group_count": len(hyper_vectors)}
    for x in values:
        if type(x) is Lazy and x.is_pending:
            return list(x.application.deferrer.run_step(_whole_step, values, attrs))
    return _whole_step.run(values, attrs)


def _elements(value: Any) -> ndarray | Lazy:
    value = value.inner if type(value) is Taped else value
    return value if type(value) is ndarray or type(value) is Lazy else np.asarray(innermost(value))


class _WholeStep(EngineOp):
    """A step for all parameters. The operands are the hyperparameters, then `_operands`."""

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        if RECORDER.get() is None:
            return self.run(operands, attrs)
        count = attrs["group_count"]
        return _step(attrs["keys"], operands[:count], iter(operands[count:]))

    def run(self, arrays: Sequence[Any], attrs: Attrs, observed: bool = False) -> Any:
        arrays = list(map(np.asarray, arrays))
        return _compile_step(*attrs.values(), tuple(map(_shape_and_dtype, arrays)))(arrays)

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        graph = _compile_step(*attrs.values(), tuple(types)).graph
        return tuple(map(type_of, graph.outputs))


_whole_step = _WholeStep("optimizer_step", doc="", kernel=lambda *_, **__: NotImplemented)


def _padded(update: ParameterUpdate) -> ParameterUpdate:
    """Round a sparse gradient's look-ups up to one of a few counts, as each is compiled anew."""
    indices, rows = (part.array() for part in update.gradient)
    next_power_of_two = 1 << len(indices).bit_length()
    extra = -len(indices) % max(next_power_of_two // 8, 32)
    if not extra:
        return update
    # More look-ups of a row that is already there, which add nothing to its gradient.
    indices = np.concatenate([indices, np.full(extra, indices[0])])
    rows = np.concatenate([rows, np.zeros((extra, *rows.shape[1:]), rows.dtype)])
    return update._replace(gradient=[wrap(indices), wrap(rows)])


def _keys(updates: Sequence[ParameterUpdate]) -> tuple[_UpdateKey, ...]:
    return tuple([(u.recipe, u.group, len(u.gradient) > 1) for u in updates])


def _operands(updates: Sequence[ParameterUpdate]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for update in updates:
        tensors += update.targets
        tensors += update.gradient
    return tensors


def _destinations(updates: Sequence[ParameterUpdate]) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield each result's tensor, with the indices of its rows if the result is only some rows."""
    for update in updates:
        sparse = len(update.gradient) > 1
        for target in update.targets:
            yield target, update.gradient[0] if sparse and stored(target).ndim else None


@lru_cache(maxsize=64)
def _compile_step(
    keys: tuple[_UpdateKey, ...], group_count: int, types: tuple[tuple[Shape, DType], ...]
) -> CompiledGraph:
    def step(*inputs: Value) -> list[Value]:
        return _step(keys, inputs[:group_count], iter(inputs[group_count:]))

    return CompiledGraph(trace(step, [Type(shape, dtype) for shape, dtype in types]))


class _UpdateValues:
    """One parameter's value, state and gradient. With a sparse gradient, only its rows of them."""

    def __init__(self, key: _UpdateKey, values: Iterator[Value]) -> None:
        self.recipe, _, sparse = key
        self.param = next(values)
        self.dtype = arithmetic_dtype(self.param.dtype)
        # The state follows its parameter into another dtype, as when a model is refined in float64.
        self.state = {
            slot: next(values) if slot == STEP else astype(next(values), self.dtype)
            for slot in self.recipe.rule.slots()
        }
        indices = next(values) if sparse else None
        # What each look-up adds to its row's gradient. A dense gradient is its own contribution.
        self.contribution = astype(next(values), self.dtype)
        self.grad = self.contribution
        if indices is not None:
            self.grad = row_totals(indices, self.contribution, height=self.param.shape[0])
            self.param = prim.gather(self.param, indices)
            self.state = {
                slot: prim.gather(x, indices) if x.ndim else x for slot, x in self.state.items()
            }

    def apply_rule(self, hyperparameters: Sequence[Value]) -> list[Value]:
        """Return the new parameter, and then its new state in the order of the rule's slots."""
        apply = _update if self.recipe.rule.is_elementwise() else _apply_rule
        operands = (astype(self.param, self.dtype), self.grad, *self.state.values())
        param, *state = apply(*operands, *hyperparameters, recipe=self.recipe)
        return [astype(param, self.param.dtype), *state]


def _apply_rule(*operands: Value, recipe: Recipe) -> tuple[Value, ...]:
    """Return the new parameter, and then its new state in the order of the rule's slots.

    The operands are the parameter, its gradient, its state and the hyperparameters.
    """
    values = map(prim.stop_gradient, operands)
    param = next(values)
    grad = next(values)
    state = {slot: next(values) for slot in recipe.rule.slots()}
    hyper: Any = SimpleNamespace(**dict(zip(recipe.hyper_names, values, strict=True)))
    if recipe.maximize:
        grad = -grad
    if recipe.decay is not None:
        coeff = recipe.decay.coeff if isinstance(recipe.decay, Decay) else hyper.weight_decay
        grad = grad + coeff * recipe.decay._penalty_gradient(param)
    if STEP in state:
        state[STEP] = state[STEP] + 1.0
    lr = hyper.lr if recipe.lr_scale == 1 else hyper.lr * recipe.lr_scale
    param = recipe.rule.update(param, grad, state, lr, hyper)
    return param, *state.values()


class _OptimizerUpdate(ElementwiseComposite):
    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        param, _, *rest = types
        return param, *rest[: -len(attrs["recipe"].hyper_names)]


# Not registered: a stored model holds no composite.
_update = _OptimizerUpdate(
    "optimizer_update", _apply_rule, kernel=None, fused_vjp=None, multiple=True
)
add_engine_node(_update.name)


def _step(
    keys: Sequence[_UpdateKey], hyper_vectors: Sequence[Value], values: Iterator[Value]
) -> list[Value]:
    """Compute the new value of every target. `values` are in the order of `_operands`."""
    updates = [_UpdateValues(key, values) for key in keys]
    _clip(updates)
    hypers: dict[tuple[int, DType], list[Value]] = {}
    results = []
    for update, (_, group, _) in zip(updates, keys, strict=True):
        dtype = update.dtype
        if (group, dtype) not in hypers:
            hypers[group, dtype] = _entries(astype(hyper_vectors[group], dtype))
        results += update.apply_rule(hypers[group, dtype])
    return results


def _entries(vector: Value) -> list[Value]:
    return [
        reshaped(prim.slice_axis(vector, axis=0, start=k, size=1, step=1), ())
        for k in range(int(vector.shape[0]))
    ]


def _clip(updates: Sequence[_UpdateValues]) -> None:
    """Clip the gradients. A global norm spans all the groups that have an equal `grad_clip`."""
    by_clip = defaultdict(list)
    for update in updates:
        if update.recipe.clip is not None:
            by_clip[update.recipe.clip].append(update)
    for clip, members in by_clip.items():
        gradients = [member.grad for member in members]
        contributions = [member.contribution for member in members]
        for member, grad in zip(members, clip._clip(gradients, contributions), strict=True):
            member.grad = grad
