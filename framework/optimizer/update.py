"""One step of an optimizer as a pure function of values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import prim
from framework.compiler import CompiledGraph
from framework.compiler.elementwise_composite import ElementwiseComposite
from framework.core.cuda_driver import DEVICES
from framework.core.graph import trace
from framework.core.placement import as_array
from framework.core.symbol import Symbol
from framework.deferred.signatures import EngineOp
from framework.optimizer.clipping import ClipGradBase
from framework.optimizer.decay import Decay
from framework.optimizer.rules import STEP, UpdateRule
from framework.row_sparse import arithmetic_dtype, row_totals
from prim.dtypes import DType, is_complex
from prim.layout import astype, reshaped
from prim.operand import RECORDER, Attrs
from prim.primitives.complex_numbers import in_reals
from prim.registry import add_engine_node
from prim.shapes import Shape, Type, type_of
from prim.value import Value

# The optional hyperparameter that multiplies the gradient before weight decay is added.
GRAD_SCALE = "gradient scale"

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


class Update(NamedTuple):
    """One parameter's part in a step. `is_sparse` says that its gradient is indices and rows."""

    recipe: Recipe
    group: int
    is_sparse: bool


class Layout:
    """All that decides the ops of a step, apart from types. Compiled steps are cached by it."""

    def __init__(self, updates: Sequence[Update], group_count: int) -> None:
        self.updates = tuple(updates)
        self.group_count = group_count
        self._hash = hash((self.updates, group_count))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return type(other) is Layout and vars(self) == vars(other)


class _WholeStep(EngineOp):
    """A step for all parameters, which gives the new value of each and of its state.

    The operands are each group's hyperparameters, each parameter followed by its state, and then
    the parts of the gradients.
    """

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        return self.run(operands, attrs) if RECORDER.get() is None else _step(operands, **attrs)

    def run(self, arrays: Sequence[Any], attrs: Attrs, observed: bool = False) -> Any:
        arrays = list(map(as_array if DEVICES else np.asarray, arrays))
        return _compile_step(attrs["layout"], tuple(map(_shape_and_dtype, arrays)))(arrays)

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        return tuple(map(type_of, _compile_step(attrs["layout"], tuple(types)).graph.outputs))


whole_step = _WholeStep("optimizer_step", doc="", kernel=lambda *_, **__: NotImplemented)


def is_recorded_update(value: Value) -> bool:
    """Tell whether a result of a recorded step comes straight from a rule."""
    return type(value) is Symbol and value.node.op is _update


@lru_cache(maxsize=64)
def _compile_step(layout: Layout, types: tuple[tuple[Shape, DType], ...]) -> CompiledGraph:
    graph = trace(lambda *inputs: _step(inputs, layout), [Type(*x) for x in types])
    return CompiledGraph(graph)


class _UpdateValues:
    """One parameter's value, state and gradient. With a sparse gradient, only its rows of them.

    A complex parameter is updated as pairs of reals, and its state has their shape.
    """

    def __init__(self, update: Update, values: Iterator[Value], parts: Iterator[Value]) -> None:
        self.recipe, self.group, is_sparse = update
        given = next(values)
        self._is_complex = is_complex(given)
        self.param = in_reals(given)
        self.dtype = arithmetic_dtype(self.param.dtype)
        # The state follows its parameter into another dtype, as when a model is refined in float64.
        self.state = {
            slot: next(values) if slot == STEP else astype(next(values), self.dtype)
            for slot in self.recipe.rule.slots()
        }
        indices = next(parts) if is_sparse else None
        # What each look-up adds to its row's gradient. A dense gradient is its own contribution.
        self.contribution = astype(in_reals(next(parts)), self.dtype)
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
        param = astype(param, self.param.dtype)
        return [prim.as_complex(param) if self._is_complex else param, *state]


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
    if GRAD_SCALE in recipe.hyper_names:
        grad = grad * getattr(hyper, GRAD_SCALE)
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


def _step(operands: Sequence[Value], layout: Layout) -> list[Value]:
    """Compute what `whole_step` gives."""
    hyper_vectors = operands[: layout.group_count]
    values = iter(operands[layout.group_count :])
    part_count = sum(1 + update.is_sparse for update in layout.updates)
    parts = iter(operands[-part_count:])
    updates = [_UpdateValues(update, values, parts) for update in layout.updates]
    _clip(updates)
    hypers: dict[tuple[int, DType], list[Value]] = {}
    results = []
    for update in updates:
        group = update.group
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
