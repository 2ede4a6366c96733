"""`backward`, and the `.grad` that it fills."""

from collections.abc import Callable, Sequence
from typing import Any

import prim
from framework.calculus.reverse import BackwardSlice
from framework.core.gradient_slot import CLEARED, Gradient, GradientSlot, RowGradient
from framework.core.levels import BASE_TAPE
from framework.core.program import current_program
from framework.core.taped import CURRENT_TAPE
from framework.core.tensor import Tensor, store, wrap
from framework.dygraph.backward_pass import BackwardPass
from framework.dygraph.grad import Tensors, seeded_outputs, tensor_list
from framework.dygraph.row_gradients import LookupSlot, ending_at, lookups_on
from framework.ops.arguments import as_value
from prim.errors import NotConcreteError, ShapeError
from prim.layout import zeros_like
from prim.shapes import Shape, type_of
from prim.value import Value


def backward(
    tensors: Tensors,
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool = False,
) -> None:
    """Add the gradient of `tensors` to `.grad` of every leaf under them. Missing seeds are ones."""
    level = CURRENT_TAPE.get()
    if level != BASE_TAPE:
        raise RuntimeError(
            "backward() cannot fill .grad from inside a function transform; use fw.func.grad."
        )
    roots, seeds = seeded_outputs(
        "backward", tensor_list("backward: tensors", tensors), grad_tensors, level
    )
    path = BackwardSlice([y.source for y in roots])
    refuse_boundaries(path)
    if lookups := lookups_on(path):
        path = ending_at(lookups, path, [y.source for y in roots])
    sweep = BackwardPass(roots, path, level, create_graph=False)
    found = sweep.run(seeds)
    finishers: dict[Callable[[], None], None] = {}
    for node, index in path.targets:
        assert node.slots is not None
        arrived = found.get((node, index))
        slot, value = (
            node.slots[index],
            zeros_like(node.outputs[index]) if arrived is None else arrived,
        )
        if type(slot) is LookupSlot:
            _accumulate_rows(slot.table, slot.as_gradient(value), slot.table_shape)
            slot = slot.table
        else:
            accumulate_into(slot, value)
        if slot.after_backward is not None:
            finishers[slot.after_backward] = None
    for finish in finishers:
        finish()
    if not retain_graph:
        sweep.release()


def refuse_boundaries(path: BackwardSlice) -> None:
    """A trace sees no further back than its inputs, so it cannot reach the leaves under one with a history."""
    program = current_program()
    if program is not None and not program.boundaries.isdisjoint(path.ancestors):
        raise NotConcreteError("backward() would pass through ops that ran before the trace began")


def accumulate_into(slot: GradientSlot, value: Value) -> None:
    """Add a dense gradient to what a slot holds."""
    program = current_program()
    if program is not None and program.defer_addition(slot, value):
        return
    held = slot.gradient
    slot.gradient = wrap(
        value if held is None or held is CLEARED else dense(held, value.shape) + value
    )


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
    """A gradient with every element written out."""
    if isinstance(gradient, RowGradient):
        return prim.scatter_add(gradient.rows.value, gradient.indices.value, shape=shape)
    return gradient.value


class _WrittenOut(Tensor):
    """A gradient that is not held element by element. An in-place change to it must still reach the slot."""

    def __init__(self, value: Value, slot: GradientSlot) -> None:
        store(self, value)
        self._home = slot
        self._stands_for = slot.gradient

    def rebind(self, value: Value) -> None:
        super().rebind(value)
        if self._home.gradient is self._stands_for:
            self._home.gradient = self._stands_for = wrap(prim.stop_gradient(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap(self.value).__reduce__()


def get_grad(tensor: Tensor) -> Tensor | None:
    """The gradient accumulated so far. It is None at first, and zeros after `clear_grad()`."""
    slot = tensor.gradient_slot()
    held: Gradient = slot.gradient
    if held is CLEARED:
        return _WrittenOut(zeros_like(tensor.value), slot)
    return (
        _WrittenOut(dense(held, tensor.value.shape), slot)
        if isinstance(held, RowGradient)
        else held
    )


def set_grad(tensor: Tensor, gradient: Any) -> None:
    value = None if gradient is None else prim.stop_gradient(as_value(gradient))
    if value is not None and type_of(value) != type_of(tensor.value):
        raise ShapeError(
            f"The gradient of a {type_of(tensor.value)} tensor cannot be {type_of(value)}."
        )
    tensor.gradient_slot().gradient = None if value is None else wrap(value)


def clear_gradient(tensor: Tensor, set_to_zero: bool = True) -> None:
    """Forget the gradient. `.grad` then reads as zeros if there was one, or as None without `set_to_zero`."""
    slot, program = tensor.gradient_slot(), current_program()
    if set_to_zero and program is not None and program.defer_clearing(slot):
        return
    slot.gradient = CLEARED if set_to_zero and slot.gradient is not None else None


def retain_grads(tensor: Tensor) -> None:
    """Have `backward()` fill `.grad` of this tensor although it is not a leaf."""
    _require_gradient("retain_grads", tensor)
    tensor.gradient_slot().keeps = True


class HookHandle:
    """What `register_hook` returns."""

    def __init__(self, slot: GradientSlot, hook: Callable[[Tensor], Tensor | None]) -> None:
        self._slot, self._hook, self._removed = slot, hook, False

    def remove(self) -> bool:
        """Take the hook off. False if it was off already."""
        if self._removed:
            return False
        self._slot.hooks.remove(self._hook)
        self._removed = True
        return True


def register_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> HookHandle:
    """Call `hook` with this tensor's gradient whenever it is complete. A result replaces the gradient."""
    _require_gradient("register_hook", tensor)
    slot = tensor.gradient_slot()
    slot.hooks.append(hook)
    return HookHandle(slot, hook)


def _require_gradient(caller: str, tensor: Tensor) -> None:
    if tensor.stop_gradient:
        raise RuntimeError(
            f"{caller}: this tensor has stop_gradient=True, so it will never get a gradient."
        )
