"""Applies an optimizer's update to its tensors: records it, or runs it and stores the results."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, TypeAlias

from numpy import ndarray

import prim
from framework.core.atomic import NativeCall, call_atomically
from framework.core.cuda_driver import DEVICES
from framework.core.gradient_slot import RowGradient, gradient_parts
from framework.core.lazy import Lazy
from framework.core.levels import innermost
from framework.core.placement import Array, as_array, moved
from framework.core.places import CPU
from framework.core.taped import Taped
from framework.core.tensor import (
    Tensor,
    follows_others,
    held_array,
    place_of_tensors,
    staged_overwrite,
    store,
    store_atomically,
    stored,
    wrap,
)
from framework.optimizer.update import Layout, is_recorded_update, whole_step
from framework.row_sparse import put_rows
from prim.layout import broadcast, full
from prim.value import Value

Gradient: TypeAlias = Tensor | RowGradient


class Step:
    """Updates some parameters. It serves for as long as the same ones have gradients.

    `members` has, for each update of the layout, the parameter and then its state in the order of
    the rule's slots. Methods take a gradient for each, and a vector of hyperparameters a group.
    """

    def __init__(self, layout: Layout, members: Sequence[Sequence[Tensor]]) -> None:
        self._layout = layout
        self._members = members
        self._targets = list(chain(*members))
        self._parameter_positions = list(accumulate(map(len, members[:-1]), initial=0))
        self._is_dense = not any(update.is_sparse for update in layout.updates)

    def record(self, gradients: Sequence[Gradient], hyper_vectors: Sequence[Value]) -> None:
        """Add the step to the Program that is being recorded."""
        values = [tensor.value for tensor in (*self._targets, *_parts(gradients))]
        results = whole_step(*hyper_vectors, *values, layout=self._layout)
        for (target, indices), new in zip(self._destinations(gradients), results, strict=True):
            if indices is not None:
                target.overwrite(put_rows(target.value, indices.value, new))
            elif is_recorded_update(new):
                target.rebind(target.successor(new))  # It needs no `stop_gradient` node.
            else:
                target.overwrite(new)

    def run(self, gradients: Sequence[Any], hyper_vectors: Sequence[Value]) -> None:
        """Compute every new value in one compiled call, and only then store them all."""
        if self._is_dense:
            results = list(self._compute(gradients, hyper_vectors))
            # A parameter stays the leaf that it was. Its state is on no tape.
            for k in self._parameter_positions:
                results[k] = self._targets[k].successor(results[k])
            store_atomically(self._targets, results)
            return
        gradients = [_padded(x) if type(x) is RowGradient else x for x in gradients]
        found = self._compute(_parts(gradients), hyper_vectors)
        calls: list[NativeCall] = []
        for (target, indices), new in zip(self._destinations(gradients), found, strict=True):
            if indices is None:
                calls.append((setattr, *staged_overwrite(target, new)))
            else:
                calls += put_rows.calls(target, held_array(indices), new)
        call_atomically(calls)

    def _compute(self, parts: Sequence[Tensor], hyper_vectors: Sequence[Value]) -> Sequence[Any]:
        # A function of its own, so that `values` is gone before rows are written: a table that
        # something else refers to would be copied whole.
        if DEVICES:
            self._gather_state(parts)
        held = map(stored, (*self._targets, *parts))
        values = [*hyper_vectors, *[x if type(x) is ndarray else _elements(x) for x in held]]
        attrs = {"layout": self._layout}
        for x in values[-len(parts) :]:
            if type(x) is Lazy and x.is_pending:
                return x.application.deferrer.run_step(whole_step, values, attrs)
        return whole_step.run(values, attrs)

    def _gather_state(self, parts: Sequence[Tensor]) -> None:
        """Bring the state to its parameters, which may have moved since the last step."""
        place = place_of_tensors("Optimizer.step", [*self._targets, *parts])
        for tensor in filter(follows_others, self._targets):
            store(tensor, moved(stored(tensor), place or CPU))

    def _destinations(self, gradients: Sequence[Gradient]) -> Iterator[tuple[Tensor, Any]]:
        """Yield each result's tensor, with the indices of its rows if it is only some rows."""
        for targets, gradient in zip(self._members, gradients, strict=True):
            indices = gradient.indices if isinstance(gradient, RowGradient) else None
            for target in targets:
                yield target, indices if stored(target).ndim else None


def _parts(gradients: Sequence[Gradient]) -> list[Tensor]:
    return list(chain(*map(gradient_parts, gradients)))


def _elements(value: Any) -> Array | Lazy:
    value = value.inner if type(value) is Taped else value
    return value if type(value) is ndarray or type(value) is Lazy else as_array(innermost(value))


def _padded(gradient: RowGradient) -> RowGradient:
    """Round a sparse gradient's look-ups up to one of a few counts, as each is compiled anew."""
    indices, rows = map(held_array, gradient)
    next_power_of_two = 1 << len(indices).bit_length()
    extra = -len(indices) % max(next_power_of_two // 8, 32)
    if not extra:
        return gradient
    # More look-ups of a row that is already there, which add nothing to its gradient.
    first = prim.slice_axis(indices, axis=0, start=0, size=1, step=1)
    indices = prim.concat(indices, broadcast(first, (extra,)), axis=0)
    rows = prim.concat(rows, full((extra, *rows.shape[1:]), 0, rows.dtype), axis=0)
    return RowGradient(wrap(indices), wrap(rows))
