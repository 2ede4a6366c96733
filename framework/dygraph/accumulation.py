"""`backward`, and the `.grad` that it fills."""

import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import prim
from framework.calculus.reverse import BackwardSlice
from framework.core.gradient_slot import CLEARED, Gradient, GradientSlot, RowGradient
from framework.core.levels import BASE_TAPE
from framework.core.node import Source
from framework.core.placement import beside, zeros_beside
from framework.core.program import current_program
from framework.core.taped import CURRENT_TAPE
from framework.core.tensor import Tensor, place_of_tensors, store, wrap
from framework.core.views import DETACH, Link, link_of, set_link
from framework.dygraph.backward_pass import BackwardPass
from framework.dygraph.deferred_pass import defer_pass, release_deferred
from framework.dygraph.grad import Tensors, seeded_outputs, tensor_list
from framework.dygraph.row_gradients import LookupSlot, ending_at, lookups_on
from framework.ops.arguments import as_value
from prim.errors import NotConcreteError, ShapeError
from prim.observed_arrays import with_observed_arrays
from prim.operand import RECORDER, recording
from prim.shapes import Shape, type_of
from prim.value import Value


def backward(
    tensors: Tensors,
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool = False,
) -> None:
    """Add the gradient of `tensors` to `.grad` of every leaf under them.

    Args:
        grad_tensors: A seed for each tensor, of its shape. None stands for ones.
        retain_graph: Whether to keep the saved values, so that another pass can follow.
    """
    level = CURRENT_TAPE.get()
    if level != BASE_TAPE:
        raise RuntimeError(
            "backward() cannot fill .grad from inside a function transform; use fw.func.grad."
        )
    outputs = tensor_list("backward: tensors", tensors)
    roots, seeds = seeded_outputs("backward", outputs, grad_tensors, level)
    found = defer_pass(roots, seeds)
    if found is not None:
        _store_gradients(found, found)
        if not retain_graph:
            release_deferred(roots)
        return
    sources = [y.source for y in roots]
    path = BackwardSlice(sources)
    refuse_boundaries(path)
    if lookups := lookups_on(path):
        path = ending_at(lookups, path, sources)
    backward_pass = BackwardPass(roots, path, level, create_graph=False)
    found = backward_pass.run(seeds)
    withheld = backward_pass.withheld(found)
    _store_gradients([x for x in path.targets if x not in withheld], found)
    if not retain_graph:
        backward_pass.release()


def _store_gradients(targets: Iterable[Source], found: Mapping[Source, Value]) -> None:
    """Add to each target's slot what was found for it, or else zeros."""
    callbacks: dict[Callable[[], None], None] = {}
    for node, index in targets:
        assert node.slots is not None
        slot = node.slots[index]
        value = found.get((node, index))
        if value is None:
            value = zeros_beside(node.outputs[index])
        if type(slot) is LookupSlot:
            _accumulate_rows(slot.table, slot.as_gradient(value), slot.table_shape)
            slot = slot.table
        else:
            accumulate_into(slot, value)
        if slot.after_backward is not None:
            callbacks[slot.after_backward] = None
    for callback in callbacks:
        callback()


def refuse_boundaries(path: BackwardSlice) -> None:
    """Raise if the path reaches a trace's input that has a history, which the trace cannot see."""
    program = current_program()
    if program is not None and not program.boundaries.isdisjoint(path.ancestors):
        raise NotConcreteError("backward() would pass through ops that ran before the trace began")


def accumulate_into(slot: GradientSlot, value: Value) -> None:
    """Add a dense gradient to what a slot holds."""
    program = current_program()
    if program is None and (slot.held is None or slot.held is CLEARED):
        slot.held = wrap(value)
        return
    if program is not None and program.defer_addition(slot, value):
        return
    held = slot.gradient
    if held is not None and held is not CLEARED:
        value = with_observed_arrays(operator.add, dense(held, value.shape), value)
    slot.gradient = wrap(value)


def _accumulate_rows(slot: GradientSlot, gradient: RowGradient, shape: Shape) -> None:
    held = slot.gradient
    if held is None or held is CLEARED:
        slot.gradient = gradient
    elif isinstance(held, RowGradient):
        joined = (
            prim.concat(old.value, new.value, axis=0)
            for old, new in zip(held, gradient, strict=True)
        )
        slot.gradient = RowGradient(*map(wrap, joined))
    else:
        accumulate_into(slot, dense(gradient, shape))


def dense(gradient: Tensor | RowGradient, shape: Shape) -> Value:
    """Return a gradient with every element written out."""
    if isinstance(gradient, RowGradient):
        return prim.scatter_add(gradient.rows.value, gradient.indices.value, shape=shape)
    return gradient.value


class _DenseGradient(Tensor):
    """`.grad` for a cleared or row-sparse gradient. An in-place change to it reaches the slot."""

    def __init__(self, value: Value, slot: GradientSlot) -> None:
        store(self, value)
        self._source_slot = slot
        self._stands_for = slot.gradient

    def rebind(self, value: Value) -> None:
        super().rebind(value)
        if self._source_slot.gradient is self._stands_for:
            self._source_slot.gradient = self._stands_for = wrap(prim.stop_gradient(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap(self.value).__reduce__()


def get_grad(tensor: Tensor) -> Tensor | None:
    """The gradient accumulated so far: None at first, and zeros after `clear_grad()`."""
    gradient = _gradient_of(tensor)
    if gradient is not None and link_of(gradient) is None and RECORDER.get() is None:
        # In Paddle, a gradient that the user keeps shares its elements with the later ones.
        source = partial(_current_gradient, weakref.ref(tensor), tensor.gradient_slot().resets)
        set_link(gradient, Link(source, gradient.value.shape, DETACH, None, None))
    return gradient


def _current_gradient(owner: weakref.ref[Tensor], resets: int) -> Tensor | None:
    tensor = owner()
    with recording(None):
        if tensor is None or tensor.gradient_slot().resets != resets:
            return None
        return _gradient_of(tensor)


def _gradient_of(tensor: Tensor) -> Tensor | None:
    slot = tensor.gradient_slot()
    held: Gradient = slot.gradient
    if held is CLEARED:
        return _DenseGradient(zeros_beside(tensor.value), slot)
    if isinstance(held, RowGradient):
        return _DenseGradient(dense(held, tensor.value.shape), slot)
    return held


def set_grad(tensor: Tensor, gradient: Any) -> None:
    value = None if gradient is None else prim.stop_gradient(as_value(gradient))
    if value is not None and type_of(value) != type_of(tensor.value):
        raise ShapeError(
            f"The gradient of a {type_of(tensor.value)} tensor cannot be {type_of(value)}."
        )
    place_of_tensors("Setting .grad", (tensor, gradient))
    slot = tensor.gradient_slot()
    slot.resets += 1
    slot.gradient = None if value is None else wrap(beside(value, tensor.value))


def clear_gradient(tensor: Tensor, set_to_zero: bool = True) -> None:
    """Forget the gradient.

    `.grad` then reads as zeros if there was one and `set_to_zero` is true, and otherwise as None.
    """
    slot = tensor.gradient_slot()
    program = current_program()
    if set_to_zero and program is None:
        slot.held = None if slot.held is None else CLEARED
        return
    if set_to_zero and program is not None and program.defer_clearing(slot):
        return
    slot.resets += not set_to_zero
    slot.gradient = CLEARED if set_to_zero and slot.gradient is not None else None


def retain_grads(tensor: Tensor) -> None:
    """Have `backward()` fill `.grad` of this tensor although it is not a leaf."""
    _require_gradient("retain_grads", tensor)
    tensor.gradient_slot().keeps = True


class GradientHookHandle:
    """What `register_hook` returns."""

    def __init__(self, slot: GradientSlot, hook: Callable[[Tensor], Tensor | None]) -> None:
        self._slot = slot
        self._hook = hook
        self._removed = False

    def remove(self) -> bool:
        """Take the hook off. Return False if it was off already."""
        if self._removed:
            return False
        self._slot.hooks.remove(self._hook)
        self._removed = True
        return True


def register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> GradientHookHandle:
    """Call `hook` with this tensor's gradient whenever that is complete.

    If the hook returns a tensor, that replaces the gradient.
    """
    _require_gradient("register_hook", tensor)
    slot = tensor.gradient_slot()
    slot.hooks.append(hook)
    return GradientHookHandle(slot, hook)


def _require_gradient(caller: str, tensor: Tensor) -> None:
    if tensor.stop_gradient:
        raise RuntimeError(
            f"{caller}: this tensor has stop_gradient=True, so it will never get a gradient."
        )
