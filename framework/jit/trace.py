"""A traced function: where a call finds its graph's inputs, and what it does with the outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from framework.calculus.taylor import Series
from framework.compiler import CompiledGraph
from framework.compiler.decisions import Decision
from framework.core import random, tree
from framework.core.cuda_driver import DEVICES
from framework.core.device_array import DeviceArray
from framework.core.lazy import computed
from framework.core.levels import BASE_TAPE, Wrapper, layers
from framework.core.lost_writes import note_lost_write
from framework.core.placement import Array, as_array, on_host
from framework.core.places import CPU, Place, default_place
from framework.core.symbol import Symbol
from framework.core.taped import Taped
from framework.core.tensor import (
    Tensor,
    as_leaf,
    existing_leaf_slot,
    follows_others,
    place_of_tensors,
    staged_store,
    stored,
    wrap,
)
from framework.jit.call import apply_compiled
from framework.jit.gradient_writes import GradientWrite
from framework.jit.history import History
from framework.jit.obstacles import TraceObstacle
from framework.jit.traits import Traits, describe_traits, gradient_types, has_only_moved, traits
from framework.ops.write_back import acts_as_alias, sources_of
from framework.programs.random_update import RandomStateUpdate
from prim.errors import user_line
from prim.shapes import Type
from prim.value import Value

_ONLY_ARRAYS = {np.ndarray, DeviceArray}
# What a tensor that the call makes holds, until its value is committed.
_PENDING: Any = None


@dataclass(slots=True, kw_only=True, eq=False)
class Trace:
    """A compiled graph, and how a call is wired to it.

    A call's *handles* are its tensor arguments, then the captured tensors, then the tensors that it
    makes. The graph's inputs are the values of the first two kinds, then what `readers` give.
    """

    compiled: CompiledGraph

    captured: list[Tensor]
    captured_set: frozenset[Tensor]
    captured_traits: list[Traits]
    # For each argument, the tensor itself if the function also captures it.
    aliases: list[Tensor | None]
    # By position, the arguments whose gradients are read on entry, with those gradients' types.
    argument_gradients: list[tuple[int, list[Type]]]
    # Each takes the tensor arguments.
    readers: list[Callable[[Sequence[Tensor]], Value]]

    made_count: int
    # Pairs of a handle and the output that it comes to hold, and those that become leaves.
    stores: list[tuple[int, int]]
    new_leaves: list[tuple[int, int]]
    gradient_writes: list[GradientWrite]
    # The user's line for each argument that is changed in place, and for each handle that misses
    # a change to its view.
    edited: dict[int, str]
    lost_writes: dict[int, str]
    # It takes the outputs from `update_start` on.
    update: RandomStateUpdate
    update_start: int
    history: History | None

    # Each leaf is a handle, or a plain value in a 1-tuple.
    result_leaves: list[int | tuple[Any]]
    result_structure: tree.Structure
    # Why a function transform cannot pass through the graph, if it cannot.
    transform_obstacle: Decision | None

    def mismatch(self, tensors: list[Tensor]) -> str | None:
        """Name a tensor that is not as it was while tracing, or return None."""
        for tensor, alias in zip(tensors, self.aliases, strict=True):
            if tensor is not alias and (alias is not None or tensor in self.captured_set):
                return "an argument is, or was, a tensor that the function also captures"
        now = list(map(traits, map(stored, self.captured)))
        if now != self.captured_traits:
            for tensor, old, new in zip(self.captured, self.captured_traits, now, strict=True):
                # An optimizer's state and the generator's go wherever the call runs.
                if old != new and not (follows_others(tensor) and has_only_moved(old, new)):
                    return f"{tensor.name or 'a captured tensor'} {describe_traits(old, new)}"
            self.captured_traits = now
        for position, types in self.argument_gradients:
            if gradient_types(existing_leaf_slot(tensors[position])) != types:
                return "the gradient that an argument held before the call changed"
        return None

    def inputs(self, tensors: list[Tensor]) -> list[Value]:
        """Gather the graph's inputs for a call with these tensor arguments."""
        values = list(map(stored, tensors + self.captured))
        return values + [read(tensors) for read in self.readers] if self.readers else values

    def place_of_call(self, tensors: list[Tensor]) -> Place:
        """Return where a call runs: where its tensors are, or else in the default place."""
        return place_of_tensors("A compiled function", tensors + self.captured) or default_place()

    def run(self, tensors: list[Tensor]) -> Any:
        """Return the function's result, or `NotImplemented` if the call needs eager code."""
        missing = []
        for position, line in self.edited.items():
            # The graph knows nothing of an argument's sources, which it may also read or write.
            if acts_as_alias(tensors[position]):
                return NotImplemented
            missing += [(source, line) for source in sources_of(tensors[position])]
        while (handles := self._try_once(tensors)) is None:
            pass
        if handles is NotImplemented:
            return NotImplemented
        if missing or self.lost_writes:
            missing += [(handles[handle], line) for handle, line in self.lost_writes.items()]
            for source, line in missing:
                note_lost_write(source, line)
        leaves = [handles[x] if isinstance(x, int) else x[0] for x in self.result_leaves]
        return tree.unflatten(self.result_structure, leaves)

    def obstacle_under_transform(self, inputs: Sequence[Value]) -> Decision | None:
        """Say why only eager code can follow the transform that wraps these inputs, if so."""
        if self.transform_obstacle is not None:
            return self.transform_obstacle
        # Through one op, Taylor mode would nest a graph for each order, at exponential cost.
        if any(type(layer) is Series for value in inputs for layer in layers(value)):
            return TraceObstacle.UNDER_JET.at(user_line())
        return None

    def _try_once(self, tensors: list[Tensor]) -> Any:
        """Return the call's handles, or None if it has changed nothing and must be repeated."""
        rng_state = stored(random.STATE)
        inputs = self.inputs(tensors)
        arrays: list[Any] = [
            x.inner if type(x) is Taped and x.level == BASE_TAPE else x for x in inputs
        ]
        place = self.place_of_call(tensors) if DEVICES else CPU
        if not _ONLY_ARRAYS.issuperset(map(type, arrays)):
            if is_transformed(inputs):
                return self._run_transformed(tensors, inputs)
            arrays = list(map(_as_array, computed(arrays)))
        if DEVICES and place == CPU:
            arrays = list(map(on_host, arrays))  # The random state may have been on a GPU.
        outputs: list[Value] = list(self.compiled(arrays, place))
        handles = [*tensors, *self.captured, *map(wrap, [_PENDING] * self.made_count)]
        for handle, position in self.new_leaves:
            outputs[position] = _leaf_value(handles[handle], outputs[position])
        if self.history is not None:
            new_leaves = [outputs[position] for _, position in self.new_leaves]
            self.history.attach(inputs + new_leaves, outputs)
        del inputs, arrays  # A table can be updated in place only if nothing else refers to it.
        writes = []
        for handle, position in self.stores:
            writes.append(staged_store(handles[handle], outputs[position]))
        for write in self.gradient_writes:
            writes.append(write.staged(handles, outputs))
        is_committed = self.update.try_commit(rng_state, outputs[self.update_start :], writes)
        return handles if is_committed else None

    def _run_transformed(self, tensors: list[Tensor], inputs: list[Value]) -> Any:
        if self.obstacle_under_transform(inputs) is not None:
            return NotImplemented
        return tensors + self.captured + list(map(wrap, apply_compiled(self.compiled, inputs)))


def is_transformed(inputs: Sequence[Value]) -> bool:
    """Say whether any of the values has a wrapper besides that of the eager tape."""
    untaped = (x.inner if type(x) is Taped and x.level == BASE_TAPE else x for x in inputs)
    return any(isinstance(x, Wrapper) for x in untaped)


def _as_array(value: Value) -> Array:
    if type(value) is Symbol:
        raise value.foreign()
    return as_array(value)


def _leaf_value(tensor: Tensor, array: Value) -> Value:
    """Make `array` a leaf for `tensor`: the same leaf as now, if it is one."""
    old = stored(tensor)
    if type(old) is Taped and old.source[0].op is None:
        return Taped(array, old.source, old.level)
    return as_leaf(tensor, array, BASE_TAPE)
