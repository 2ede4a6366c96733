"""Turns what was recorded of one call into a `Trace`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import prim
from framework.calculus.reverse import BackwardSlice
from framework.compiler import CompiledGraph
from framework.compiler.decisions import Decision
from framework.control.blocks import symbol_of
from framework.core import random, tree
from framework.core.gradient_slot import Gradient, GradientSlot, gradient_parts
from framework.core.graph import Graph
from framework.core.levels import innermost
from framework.core.lost_writes import take_lost_write
from framework.core.program import Guard
from framework.core.pruning import prune
from framework.core.symbol import Symbol
from framework.core.taped import Taped
from framework.core.tensor import Tensor, existing_leaf_slot, leaf_slot, stored, wrap
from framework.jit.gradient_writes import GradientAction, GradientWrite
from framework.jit.history import History
from framework.jit.obstacles import TraceObstacle
from framework.jit.provenance import holds_symbols
from framework.jit.recording import TraceRecorder
from framework.jit.signature import CallArguments
from framework.jit.trace import Trace
from framework.jit.traits import gradient_types, traits
from framework.programs.random_update import RandomStateUpdate
from prim.dims import Dim
from prim.shapes import type_of
from prim.value import Value


class TraceBuilder:
    """Sorts out a recording's inputs and effects. Use it while `program` is still the recorder."""

    def __init__(self, program: TraceRecorder, arguments: CallArguments, returned: Any) -> None:
        self._program = program
        self._arguments = arguments.tensors
        # Taken first, since the reads below are not the user's.
        self._lost_writes = {
            program.originals.get(tensor, tensor): line
            for tensor in (*program.proxies, *program.stand_ins)
            if (line := take_lost_write(tensor)) is not None
        }
        leaves, self._structure = tree.flatten(returned)
        _refuse_hidden_symbols(leaves)
        if holds_symbols(self._structure):  # A sparse tensor whose pattern the function made.
            raise TraceObstacle.RETURNS_OBJECT.error(kind="SparseTensor")
        self._leaves = [program.originals.get(x, x) if isinstance(x, Tensor) else x for x in leaves]
        tensors = dict.fromkeys(x for x in self._leaves if isinstance(x, Tensor))
        self._made = [tensor for tensor in tensors if self._is_made_here(tensor)]
        # Asked first, since asking about a `.jac` captures its tensor.
        self._outside_slots = set(filter(program.is_outside, program.written_gradients))
        self._captured = [tensor for tensor in program.stand_ins if tensor in program.reached]
        # An argument that is also captured is read, and written, as the captured tensor.
        handles = [*self._arguments, *self._captured, *self._made]
        self._handles = {tensor: k for k, tensor in enumerate(handles)}
        # The slots that each call looks up by their argument's position.
        self._argument_slots = {
            leaf_slot(tensor): k
            for k, tensor in enumerate(self._arguments)
            if tensor not in program.reached
        }
        # What happens to an argument made from a NumPy array is lost, unless it is returned.
        self._discarded = {tensor for tensor in arguments.converted if tensor not in tensors}
        self._outputs: list[Symbol] = []

    def build(self) -> Trace:
        """Make the trace. What it stores by itself is taken out of the program's writes."""
        program = self._program
        gradient_writes = self._take_gradient_writes()
        values = self._take_value_writes()
        stores = [(self._handles[tensor], self._add_output(x)) for tensor, x in values.items()]
        update = RandomStateUpdate(program)

        readers = self._readers()
        inputs = [*self._tensor_inputs(), *(program.captures[k].symbol for k in readers)]
        graph = prune(program, [*self._outputs, *update.symbols], map(symbol_of, inputs))

        on_entry = {x.source[0] for x in inputs if type(x) is Taped}
        new_leaves = {}
        computed = {}
        for (handle, position), value in zip(stores, values.values(), strict=True):
            if type(value) is not Taped:
                continue
            if value.source[0].op is None and value.source[0] not in on_entry:
                new_leaves[handle, position] = value
            else:
                computed[position] = value
        leaves = list(new_leaves.values())
        history = History(graph, inputs, leaves, computed, program.released) if computed else None

        written = [x for tensor, x in values.items() if tensor in program.stand_ins]
        return Trace(
            compiled=CompiledGraph(graph),
            captured=self._captured,
            captured_set=frozenset(self._captured),
            captured_traits=[traits(stored(tensor)) for tensor in self._captured],
            aliases=[x if x in program.reached else None for x in self._arguments],
            argument_gradients=[
                (self._argument_slots[slot], gradient_types(slot))
                for slot in program.gradient_reads
                if slot in self._argument_slots
            ],
            readers=list(readers.values()),
            made_count=len(self._made),
            stores=stores,
            new_leaves=list(new_leaves),
            gradient_writes=gradient_writes,
            edited={
                k: program.edited[x] for k, x in enumerate(program.proxies) if x in program.edited
            },
            lost_writes={self._handles[x]: line for x, line in self._lost_writes.items()},
            update=update,
            update_start=len(self._outputs),
            history=history,
            result_leaves=[
                self._handles[x] if isinstance(x, Tensor) else (x,) for x in self._leaves
            ],
            result_structure=self._structure,
            transform_obstacle=self._transform_obstacle(graph, written, gradient_writes, leaves),
        )

    def guards(self) -> list[Guard]:
        """List the program's guards, but those that `Trace.mismatch` checks by position."""
        reads = self._program.gradient_reads
        by_position = {reads[slot].guard for slot in reads if slot in self._argument_slots}
        return [guard for k, guard in enumerate(self._program.guards) if k not in by_position]

    def _is_made_here(self, tensor: Tensor) -> bool:
        if tensor in self._program.stand_ins:
            return False
        # Reading `value` captures a tensor from outside that the function only returns.
        return tensor.value is stored(tensor) and tensor not in self._program.stand_ins

    def _add_output(self, value: Value) -> int:
        self._outputs.append(symbol_of(value))
        return len(self._outputs) - 1

    def _take_gradient_writes(self) -> list[GradientWrite]:
        """Plan what `StateUpdate` cannot do: add, clear, or set a gradient found by position."""
        program = self._program
        owners = dict(self._argument_slots)
        for tensor in self._made:
            if (slot := existing_leaf_slot(tensor)) is not None:
                owners[slot] = self._handles[tensor]

        changes: list[tuple[GradientSlot, GradientAction, Gradient]] = []
        changes += [(slot, GradientAction.ADD, wrap(x)) for slot, x in program.added.items()]
        changes += [(slot, GradientAction.CLEAR, None) for slot in program.cleared]
        for slot in owners:
            if slot in program.written_gradients:
                changes.append((slot, GradientAction.SET, program.written_gradients.pop(slot)))

        discarded = set(map(leaf_slot, self._discarded))
        writes = []
        for slot, action, gradient in changes:
            if slot not in discarded:
                parts = [self._add_output(part.value) for part in gradient_parts(gradient)]
                writes.append(GradientWrite(owners.get(slot, slot), action, gradient, parts))
        program.written_gradients = {
            slot: gradient
            for slot, gradient in program.written_gradients.items()
            if slot in self._outside_slots
        }
        return writes

    def _take_value_writes(self) -> dict[Tensor, Value]:
        """Collect the results, and the writes that `StateUpdate` cannot make.

        Those go to an argument, or give a tensor another role in gradients.
        """
        written = self._program.written
        results = {tensor: stored(tensor) for tensor in self._made}
        overwritten = _only_overwritten(self._program, list(results.values()))
        taken = {x: written.pop(x) for x in list(written) if x not in overwritten}
        return {x: value for x, value in taken.items() if x not in self._discarded} | results

    def _tensor_inputs(self) -> list[Value]:
        program = self._program
        inputs = [program.stand_ins[tensor] for tensor in (*self._arguments, *self._captured)]
        for k, tensor in enumerate(self._arguments):
            if tensor in program.reached:  # Its place among the arguments is unused.
                inputs[k] = program.add_input(type_of(inputs[k]))
        return inputs

    def _readers(self) -> dict[int, Callable[[Sequence[Tensor]], Value]]:
        """Find how a call reads each capture that is no tensor's value, by its position."""
        readers: dict[int, Callable[[Sequence[Tensor]], Value]] = {
            k: partial(_read_ignoring_arguments, capture.read)
            for k, capture in enumerate(self._program.captures)
            if capture.tensor is None
        }
        for slot, read in self._program.gradient_reads.items():
            if slot in self._argument_slots:
                for part, k in enumerate(read.captures):
                    readers[k] = partial(_read_gradient_part, self._argument_slots[slot], part)
        return readers

    def _transform_obstacle(
        self,
        graph: Graph,
        written: Sequence[Value],
        gradient_writes: Sequence[GradientWrite],
        new_leaves: Sequence[Value],
    ) -> Decision | None:
        # State must not take on a transform's wrappers, nor a cut of one tape cut every level.
        state: Mapping[Tensor, Value] = self._program.written
        if random.STATE in state:
            return _blame(TraceObstacle.DRAWS_IN_TRANSFORM, [state[random.STATE]])
        gradients = [*self._program.written_gradients.values()]
        gradients += [write.template for write in gradient_writes]
        if state or written or gradients:
            parts = [stored(part) for gradient in gradients for part in gradient_parts(gradient)]
            return _blame(TraceObstacle.WRITES_IN_TRANSFORM, [*state.values(), *written, *parts])
        if new_leaves:
            return _blame(TraceObstacle.NEW_LEAF_IN_TRANSFORM, new_leaves)
        for node in graph.nodes:
            if node.op is prim.stop_gradient:
                return TraceObstacle.DETACHES_IN_TRANSFORM.about(node)
        return None


def _blame(obstacle: TraceObstacle, values: Sequence[Value]) -> Decision:
    """Record an obstacle at the line that computed the first of these values."""
    symbols = (x for x in map(innermost, values) if isinstance(x, Symbol))
    return obstacle.at(next((symbol.node.line for symbol in symbols), None))


def _refuse_hidden_symbols(leaves: Sequence[Any]) -> None:
    for leaf in leaves:
        if isinstance(leaf, Dim):
            raise TraceObstacle.RETURNS_OPEN_SIZE.error()
        if not isinstance(leaf, Tensor) and holds_symbols(getattr(leaf, "__dict__", None)):
            raise TraceObstacle.RETURNS_OBJECT.error(kind=type(leaf).__name__)


def _only_overwritten(program: TraceRecorder, results: list[Value]) -> set[Tensor]:
    """Find the captured tensors that only get other elements, as from an optimizer.

    No result's history may pass through their new values.
    """
    outputs = [*results, *program.written.values()]
    roots = [x.source for x in outputs if type(x) is Taped and x.source[0].op]
    used = set(BackwardSlice(roots).ancestors)
    used.update(x.source[0] for x in program.stand_ins.values() if type(x) is Taped)

    def keeps_role(before: Value, after: Value) -> bool:
        if type(before) is Taped and type(after) is Taped:
            return after.source[0].op is None and after.source[0] not in used
        return type(before) is not Taped and type(after) is not Taped

    return {
        tensor
        for tensor, value in program.written.items()
        if tensor in program.reached and keeps_role(program.stand_ins[tensor], value)
    }


def _read_ignoring_arguments(read: Callable[[], Value], _: Sequence[Tensor]) -> Value:
    return read()


def _read_gradient_part(position: int, part: int, tensors: Sequence[Tensor]) -> Value:
    return stored(gradient_parts(leaf_slot(tensors[position]).held)[part])
