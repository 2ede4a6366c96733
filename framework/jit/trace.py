"""A traced function: its graph, where a call finds the inputs, and what it does with the outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from framework.calculus.reverse import BackwardSlice
from framework.calculus.series import Series
from framework.core import random, tree
from framework.core.gradient_slot import CLEARED, Gradient, GradientSlot, gradient_parts, with_parts
from framework.core.graph import Graph
from framework.core.levels import BASE_TAPE, Wrapper, innermost, layers
from framework.core.program import Guard
from framework.core.pruning import prune
from framework.core.symbol import Symbol
from framework.core.taped import Taped
from framework.core.tensor import Tensor, wrap
from framework.dygraph.accumulation import accumulate_into
from framework.jit.call import Callee
from framework.jit.history import History
from framework.jit.recording import Recording, own_slot
from framework.jit.signature import Arguments, traits
from framework.jit.watching import holds_symbols
from framework.static.draws import DrawingUpdate
from prim.dims import Dim
from prim.errors import NotConcreteError
from prim.primitives import stop_gradient
from prim.shapes import Type, type_of
from prim.value import Value


class Change(Enum):
    """What a call does to a gradient slot."""

    SET, ADD, CLEAR = "set", "add", "clear"


class _GradientWrite(NamedTuple):
    """`slot` is a slot, or the position of the handle that owns it. The parts are among the outputs."""

    slot: GradientSlot | int
    change: Change
    form: Gradient
    parts: list[int]


class Trace:
    """A call's `handles` are its tensor arguments, then the captured tensors, then the results it makes.

    The graph's inputs are the values of the first two kinds, then what `readers` give.
    """

    def __init__(self, program: Recording, arguments: Arguments, returned: Any) -> None:
        """Call this while `program` is still the recorder."""
        given = arguments.tensors
        leaves, self._structure = tree.flatten(returned)
        _refuse_hidden_symbols(leaves)
        leaves = [program.originals.get(x, x) if isinstance(x, Tensor) else x for x in leaves]
        made = [
            x
            for x in leaves
            if isinstance(x, Tensor) and x not in program.entered and _is_symbolic(x, program)
        ]
        made = list(dict.fromkeys(made))

        self.captured = [tensor for tensor in program.entered if tensor in program.reached]
        self.captured_traits = [traits(tensor._held) for tensor in self.captured]
        # An argument that is also captured is read, and written, as the captured tensor.
        where = {tensor: k for k, tensor in enumerate([*given, *self.captured, *made])}
        self.aliases = [tensor if tensor in program.reached else None for tensor in given]
        self._leaves = [where[x] if isinstance(x, Tensor) else (x,) for x in leaves]
        self._made = len(made)
        self._outputs: list[Symbol] = []

        owners = {
            own_slot(tensor): k for k, tensor in enumerate(given) if tensor not in program.reached
        }
        unseen = set(arguments.converted)
        unseen = {tensor for tensor in unseen if not any(x is tensor for x in leaves)}
        returned_slots = {
            tensor._slot: where[tensor] for tensor in made if tensor._slot is not None
        }
        self._plan_gradients(
            program, owners | returned_slots, {own_slot(tensor) for tensor in unseen}
        )
        # What `StateUpdate` cannot do: write to an argument, or give a tensor another role in gradients.
        stepped = _overwritten(program, [tensor._held for tensor in made])
        changed = {
            tensor: program.written.pop(tensor)
            for tensor in list(program.written)
            if tensor not in stepped
        }
        changed = {t: value for t, value in changed.items() if t not in unseen}
        changed.update({tensor: tensor._held for tensor in made})
        self._values = [(where[tensor], self._output(value)) for tensor, value in changed.items()]
        self._update = DrawingUpdate(program)
        self._own_outputs = len(self._outputs)
        self._writes = bool(
            program.written
            or program.written_gradients
            or self._gradients
            or len(changed) > len(made)
        )

        entered = [program.entered[tensor] for tensor in [*given, *self.captured]]
        for k, alias in enumerate(self.aliases):
            if alias is not None:
                entered[k] = program.add_input(type_of(entered[k]))
        entered += self._plan_readers(program, owners)
        self.graph: Graph = prune(
            program, [*self._outputs, *self._update.symbols], [innermost(x) for x in entered]
        )
        graph = self.graph
        self.callee = Callee(lambda: graph)
        self._plan_history(program, changed, entered, where)
        self._cuts_gradients = any(node.op is stop_gradient for node in self.graph.nodes)

    def _output(self, value: Value) -> int:
        self._outputs.append(innermost(value))
        return len(self._outputs) - 1

    def _plan_gradients(
        self, program: Recording, owners: dict[GradientSlot, int], unseen: set[GradientSlot]
    ) -> None:
        changes: list[tuple[GradientSlot, Change, Gradient]] = [
            *((slot, Change.ADD, wrap(value)) for slot, value in program.added.items()),
            *((slot, Change.CLEAR, None) for slot in program.cleared),
            *(
                (s, Change.SET, program.written_gradients.pop(s))
                for s in owners
                if s in program.written_gradients
            ),
        ]
        self._gradients = [
            _GradientWrite(
                owners.get(slot, slot),
                change,
                form,
                [self._output(x.value) for x in gradient_parts(form)],
            )
            for slot, change, form in changes
            if slot not in unseen
        ]
        program.written_gradients = {
            s: g for s, g in program.written_gradients.items() if program.is_outside(s)
        }

    def _plan_readers(self, program: Recording, owners: dict[GradientSlot, int]) -> list[Symbol]:
        """Sort out the inputs that are no tensor's value, and the guards. Returns those inputs."""
        readers: dict[int, Callable[[Sequence[Tensor]], Value]] = {
            k: partial(_ignoring_arguments, capture.read)
            for k, capture in enumerate(program.captures)
            if capture.tensor is None
        }
        guards = dict(enumerate(program.guards))
        self.gradient_types: list[tuple[int, list[Type]]] = []
        for slot, (captures, guard) in program.gradient_reads.items():
            if slot in owners:
                del guards[guard]
                self.gradient_types.append((owners[slot], gradient_types(slot)))
                readers.update(
                    {
                        k: partial(_gradient_part, owners[slot], part)
                        for part, k in enumerate(captures)
                    }
                )
        self._readers = list(readers.values())
        self.guards: list[Guard] = list(guards.values())
        return [program.captures[k].symbol for k in readers]

    def _plan_history(
        self,
        program: Recording,
        changed: dict[Tensor, Value],
        entered: list[Value],
        where: dict[Tensor, int],
    ) -> None:
        outputs = {where[tensor]: value for tensor, value in changed.items()}
        on_entry = {x.source[0] for x in entered if type(x) is Taped}
        results, leaves = {}, []
        self._new_leaves: list[tuple[int, int]] = []
        for handle, position in self._values:
            value = outputs[handle]
            if (
                type(value) is Taped
                and value.source[0].op is None
                and value.source[0] not in on_entry
            ):
                self._new_leaves.append((handle, position))
                leaves.append(value)
            elif type(value) is Taped:
                results[position] = value
        self._history = (
            History(self.graph, entered, leaves, results, program.released) if results else None
        )

    def inputs(self, tensors: list[Tensor]) -> list[Value]:
        """The graph's inputs for a call with these tensor arguments."""
        values = [tensor._held for tensor in tensors + self.captured]
        return values + [read(tensors) for read in self._readers] if self._readers else values

    def run(self, tensors: list[Tensor]) -> Any:
        """The function's result, or `NotImplemented` if only eager code can follow the enclosing transform."""
        while (handles := self._try_once(tensors)) is None:
            pass
        if handles is NotImplemented:
            return NotImplemented
        return tree.unflatten(
            self._structure, [handles[x] if isinstance(x, int) else x[0] for x in self._leaves]
        )

    def _try_once(self, tensors: list[Tensor]) -> Any:
        """The call's handles, or None if it has changed nothing and must be repeated."""
        stream, values = random.STATE._held, self.inputs(tensors)
        arrays = [x.inner if type(x) is Taped and x.level == BASE_TAPE else x for x in values]
        if set(map(type, arrays)) != _ARRAYS:
            if any(isinstance(x, Wrapper) for x in arrays):
                return self._run_transformed(tensors, values)
            arrays = [np.asarray(x) if type(x) is not Symbol else _refuse(x) for x in arrays]
        outputs = list(self.callee.executable(arrays))
        handles = tensors + self.captured + [wrap(None) for _ in range(self._made)]
        for handle, position in self._new_leaves:
            outputs[position] = _as_leaf(handles[handle], outputs[position])
        if self._history is not None:
            self._history.attach(
                values + [outputs[position] for _, position in self._new_leaves], outputs
            )
        del values, arrays  # A table can be updated in place only if nothing else refers to it.
        writes = [
            (handles[handle], "_held", outputs[position]) for handle, position in self._values
        ]
        writes += [_gradient_write(write, handles, outputs) for write in self._gradients]
        return (
            handles
            if self._update.try_commit(stream, outputs[self._own_outputs :], writes)
            else None
        )

    def _run_transformed(self, tensors: list[Tensor], values: list[Value]) -> Any:
        # State must not take on the transform's wrappers, and a cut of one tape must not cut every level.
        if self._writes or self._new_leaves or self._cuts_gradients:
            return NotImplemented
        # Through one op, Taylor mode would nest a graph for each order; through its parts the cost is polynomial.
        if any(type(layer) is Series for value in values for layer in layers(value)):
            return NotImplemented
        return tensors + self.captured + [wrap(output) for output in self.callee(values)]


_ARRAYS = {np.ndarray}


def gradient_types(slot: GradientSlot | None) -> list[Type]:
    """The types of the tensors that make up the gradient in a slot."""
    return [] if slot is None else [type_of(part._held) for part in gradient_parts(slot.held)]


def _is_symbolic(tensor: Tensor, program: Recording) -> bool:
    """Whether the trace made this tensor. If not, it is captured now."""
    return tensor.value is tensor._held and tensor not in program.entered


def _refuse_hidden_symbols(leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, Dim):
            raise NotConcreteError("The function returns a size that input_spec leaves open")
        if not isinstance(leaf, Tensor) and holds_symbols(getattr(leaf, "__dict__", None)):
            raise NotConcreteError(
                f"The function returns tensors in a {type(leaf).__name__}, not a list, tuple or dict"
            )


def _overwritten(program: Recording, results: list[Value]) -> set[Tensor]:
    """The captured tensors that only get other elements, as from an optimizer, on which no result depends."""
    roots = [
        x.source
        for x in [*results, *program.written.values()]
        if type(x) is Taped and x.source[0].op
    ]
    used = {
        *BackwardSlice(roots).ancestors,
        *(x.source[0] for x in program.entered.values() if type(x) is Taped),
    }

    def is_plain(before: Value, after: Value) -> bool:
        if type(before) is Taped and type(after) is Taped:
            return after.source[0].op is None and after.source[0] not in used
        return type(before) is not Taped and type(after) is not Taped

    return {
        t
        for t, value in program.written.items()
        if t in program.reached and is_plain(program.entered[t], value)
    }


def _as_leaf(tensor: Tensor, array: Value) -> Value:
    held = tensor._held
    if type(held) is Taped and held.source[0].op is None:
        return Taped(array, held.source, held.level)
    return tensor._as_leaf(array, BASE_TAPE)


def _refuse(symbol: Symbol) -> NoReturn:
    raise symbol.foreign()


def _ignoring_arguments(read: Callable[[], Value], _: Sequence[Tensor]) -> Value:
    return read()


def _gradient_part(position: int, part: int, tensors: Sequence[Tensor]) -> Value:
    return gradient_parts(own_slot(tensors[position]).held)[part]._held


def _gradient_write(
    write: _GradientWrite, handles: list[Tensor], outputs: list[Value]
) -> tuple[Any, str, Any]:
    slot = own_slot(handles[write.slot]) if isinstance(write.slot, int) else write.slot
    if write.change is Change.CLEAR:
        return slot, "held", None if slot.held is None else CLEARED
    if write.change is Change.SET:
        return slot, "held", with_parts(write.form, [wrap(outputs[k]) for k in write.parts])
    draft = GradientSlot(keeps=True)
    draft.held = slot.held
    accumulate_into(draft, outputs[write.parts[0]])
    return slot, "held", draft.held
