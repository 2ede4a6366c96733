"""Traces a Python function into a graph for an op to hold. What it closes over becomes operands of that op."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import prim
from framework.calculus.batching import Batched
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.reverse import BackwardSlice
from framework.core.gradient_slot import Gradient, GradientSlot
from framework.core.graph import Graph, trace
from framework.core.levels import BASE_TAPE, innermost, layers
from framework.core.program import BaseProgram, current_program
from framework.core.pruning import prune
from framework.core.random import STATE
from framework.core.replay import evaluate
from framework.core.symbol import Symbol
from framework.core.taped import CURRENT_TAPE, PAUSED_UP_TO, Taped, new_leaf, tape_of
from framework.core.tensor import Tensor, wrap
from prim.errors import NotConcreteError, ShapeError
from prim.operand import RECORDER, recording
from prim.shapes import Type, type_of
from prim.value import Value


def is_opaque(value: Value) -> bool:
    """Whether Python cannot look at the value, because it is symbolic or stands for many examples."""
    return RECORDER.get() is not None or any(type(layer) is Batched for layer in layers(value))


@contextmanager
def on_own_tape(recorder: BaseProgram | None, enabled: bool = True) -> Iterator[None]:
    """Send ops to `recorder`, or run them, as if no transform and no `no_grad` were around."""
    paused, tape = PAUSED_UP_TO.set(0 if enabled else BASE_TAPE), CURRENT_TAPE.set(BASE_TAPE)
    try:
        with recording(recorder):
            yield
    finally:
        CURRENT_TAPE.reset(tape)
        PAUSED_UP_TO.reset(paused)


class Block(BaseProgram):
    """A branch, a loop's body or the like, recorded inside whatever is the recorder now."""

    def __init__(self, what: str) -> None:
        super().__init__(current_program())
        self.what, self._outer = what, RECORDER.get()
        self.parameters: list[Symbol] = []
        self.results: list[Value] = []

    def tracing(self) -> AbstractContextManager[None]:
        """Record into this block. The tape is on inside it; the op that holds it obeys the mode outside."""
        return on_own_tape(self)

    def parameter(self, known: Type, needs_gradient: bool = True) -> Tensor:
        """A tensor for the next value that the op passes in."""
        self.parameters.append(symbol := self.add_input(known))
        return wrap(
            new_leaf(prim.identity(symbol), BASE_TAPE)
            if needs_gradient and known.dtype.kind == "f"
            else symbol
        )

    def finish(self, results: Sequence[Value]) -> None:
        """Note the results. Call this while still tracing."""
        self.results = list(results)
        for node in BackwardSlice([x.source for x in self.results if type(x) is Taped]).ancestors:
            if node.op is not None and any(slot.hooks for slot in (node.slots or {}).values()):
                raise NotConcreteError(f"A gradient hook cannot be registered inside {self.what}")
        for tensor, value in self.written.items():
            if type_of(value) != type_of(self._stand_ins[tensor]):
                raise ShapeError(
                    f"{self.what} changes the shape or the dtype of a tensor from outside it."
                )

    def refuse_gradients_across_steps(self, initial: Sequence[Value], carried: int) -> None:
        """Eager code follows a gradient with respect to an outside tensor back through earlier steps; one step cannot.

        `initial` has what the loop is given for each parameter, and the first `carried` results are passed on.
        """
        passed_on = [innermost(x).source for x in self.results[:carried]]
        for request in (
            GradientRequest.of(node.inputs, node.attrs)
            for node in self.nodes
            if node.op is gradient
        ):
            outside = [x.source for x in request.targets if x.node.op is None]
            feeds_back = bool(BackwardSlice(passed_on, outside).targets)
            linked = [
                parameter
                for k, (parameter, x) in enumerate(zip(self.parameters, initial, strict=True))
                if tape_of(x) is not None or (feeds_back and k < carried)
            ]
            if outside and request._replace(targets=linked).path().targets:
                raise NotConcreteError(
                    f"A gradient inside {self.what} with respect to an outside tensor may pass through earlier steps; "
                    "detach what the step is handed, or differentiate with respect to a clone() made inside it"
                )

    def read_gradient(self, slot: GradientSlot) -> Gradient:
        with recording(self._outer):
            return slot.gradient

    def write_gradient(self, slot: GradientSlot, gradient: Gradient) -> None:
        raise NotConcreteError(
            f"`.grad` cannot be changed inside {self.what}; use fw.grad and return the gradient"
        )

    def _outside(self, tensor: Tensor) -> Value:
        return tensor._held if self._outer is None else self._outer.read(tensor, tensor._held)


class Closure:
    """What blocks share with the code around them: the `state` that any of them writes, and what they only read."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self.state = list(dict.fromkeys(tensor for block in blocks for tensor in block.written))
        readers: dict[Any, Any] = {}
        for block in blocks:
            part = prune(block, [innermost(x) for x in (*block.results, *block.written.values())])
            used = {symbol for node in part.nodes for symbol in node.inputs}.union(part.outputs)
            readers |= {
                _origin(capture): capture.read
                for capture in block.captures
                if capture.symbol in used
            }
        for tensor in self.state:
            readers.pop(tensor, None)
        self._constants = list(readers)
        self.initial_state: list[Value] = [tensor.value for tensor in self.state]
        self.constants: list[Value] = [read() for read in readers.values()]

    def graph(self, block: Block) -> Graph:
        """From the state, the block's parameters and the constants to the new state and the block's results."""
        captured = {_origin(capture): capture.symbol for capture in block.captures}
        outer = [*self.state, *self._constants]
        part = prune(block, [innermost(x) for x in (*block.written.values(), *block.results)])
        part.inputs = [
            *block.parameters,
            *(captured[origin] for origin in outer if origin in captured),
        ]
        end = len(self.state) + len(block.parameters)

        def replayed(*values: Value) -> list[Value]:
            given = dict(zip(outer, [*values[: len(self.state)], *values[end:]], strict=True))
            results = evaluate(
                part, [*values[len(self.state) : end], *(given[x] for x in outer if x in captured)]
            )
            given.update(zip(block.written, results, strict=False))
            return [*(given[tensor] for tensor in self.state), *results[len(block.written) :]]

        return trace(
            replayed, map(type_of, [*self.initial_state, *block.parameters, *self.constants])
        )

    def commit(self, results: Sequence[Value]) -> Sequence[Value]:
        """Store the new state, which leads an op's results, and return the other results."""
        for tensor, value in zip(self.state, results, strict=False):
            if tensor is STATE:
                tensor.rebind(_furthest(value))
            elif _have_no_history(
                block.written[tensor] for block in self._blocks if tensor in block.written
            ):
                tensor.overwrite(value)
            else:
                tensor.rebind(value)
        return results[len(self.state) :]


def _origin(capture: Any) -> Any:
    return capture.symbol if capture.tensor is None else capture.tensor


def _have_no_history(values: Iterable[Value]) -> bool:
    return all(innermost(value).node.op is prim.stop_gradient for value in values)


def _furthest(position: Value) -> Value:
    """Under `vmap` the examples may make unequal numbers of draws. The one stream goes on after them all."""
    while type(position) is Batched:
        position = prim.reduce_max(position.inner, axis=(0,), keepdims=False)
    return position
