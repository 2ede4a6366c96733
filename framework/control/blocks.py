"""Traces a Python function into a body for an op. What it closes over becomes the op's operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import prim
from framework.calculus.batching import Batched
from framework.calculus.gradient_op import GradientRequest, gradient
from framework.calculus.reverse import BackwardSlice
from framework.compiler.elementwise_composite import ElementwiseComposite
from framework.core.gradient_slot import Gradient, GradientSlot
from framework.core.graph import Graph, trace
from framework.core.levels import BASE_TAPE, innermost, layers
from framework.core.node import node_has_hooks
from framework.core.program import BaseProgram, Capture, current_program
from framework.core.pruning import prune
from framework.core.random import STATE
from framework.core.replay import evaluate
from framework.core.symbol import Symbol
from framework.core.taped import CURRENT_TAPE, PAUSED_UP_TO, Taped, new_leaf, tape_of
from framework.core.tensor import Tensor, stored, wrap
from prim.dtypes import is_inexact
from prim.errors import NotConcreteError, ShapeError
from prim.operand import RECORDER, recording
from prim.shapes import Type, type_of
from prim.value import Value


def is_opaque(value: Value) -> bool:
    """Say whether Python cannot read the value, since it is symbolic or holds many examples."""
    return RECORDER.get() is not None or any(type(layer) is Batched for layer in layers(value))


def symbol_of(value: Value) -> Symbol:
    """Unwrap a value that was computed while a graph was recorded."""
    symbol = innermost(value)
    assert isinstance(symbol, Symbol)
    return symbol


@contextmanager
def on_own_tape(recorder: BaseProgram | None, enabled: bool = True) -> Iterator[None]:
    """Send ops to `recorder`, or run them, as if no transform and no `no_grad` were around."""
    paused = PAUSED_UP_TO.set(0 if enabled else BASE_TAPE)
    tape = CURRENT_TAPE.set(BASE_TAPE)
    try:
        with recording(recorder):
            yield
    finally:
        CURRENT_TAPE.reset(tape)
        PAUSED_UP_TO.reset(paused)


class Block(BaseProgram):
    """A branch, a loop's body or the like, recorded inside whatever is the recorder now."""

    def __init__(self, description: str) -> None:
        super().__init__(current_program())
        self.description = description
        self.parameters: list[Symbol] = []
        self.results: list[Value] = []
        self._outer = RECORDER.get()

    def tracing(self) -> AbstractContextManager[None]:
        """Record into this block. Its tape is on; the op that holds it obeys the mode outside."""
        return on_own_tape(self)

    def parameter(self, value_type: Type, needs_gradient: bool = True) -> Tensor:
        """Add an input for the next value that the op passes in, and return it as a tensor."""
        symbol = self.add_input(value_type)
        self.parameters.append(symbol)
        if needs_gradient and is_inexact(value_type.dtype):
            return wrap(new_leaf(prim.identity(symbol), BASE_TAPE))
        return wrap(symbol)

    def finish(self, results: Sequence[Value]) -> None:
        """Note the results, and check what the block did. Call this while still tracing."""
        self.results = list(results)
        for node in BackwardSlice([x.source for x in self.results if type(x) is Taped]).ancestors:
            if node.op is not None and node_has_hooks(node):
                raise NotConcreteError(
                    f"A gradient hook cannot be registered inside {self.description}"
                )
        for tensor, value in self.written.items():
            if type_of(value) != type_of(self.stand_ins[tensor]):
                raise ShapeError(
                    f"{self.description} changes the shape or the dtype of a tensor "
                    "from outside it."
                )

    def live_graph(self) -> Graph:
        """Return what computes the new values of the `written` tensors, and then the results."""
        return prune(self, [symbol_of(x) for x in (*self.written.values(), *self.results)])

    def refuse_gradients_across_steps(self, initial: Sequence[Value], carried: int) -> None:
        """Raise if a gradient in this loop body would, in eager code, pass through earlier steps.

        That can happen to one with respect to an outside tensor. `initial` has what the loop is
        given for each parameter, and the first `carried` results go on to the next step.
        """
        passed_on = [symbol_of(x).source for x in self.results[:carried]]
        for node in self.nodes:
            if node.op is not gradient:
                continue
            request = GradientRequest.of(node.inputs, node.attrs)
            outside = [x.source for x in request.targets if x.node.op is None]
            if not outside:
                continue
            feeds_back = bool(BackwardSlice(passed_on, outside).targets)
            with_history = [
                parameter
                for k, (parameter, x) in enumerate(zip(self.parameters, initial, strict=True))
                if tape_of(x) is not None or (feeds_back and k < carried)
            ]
            if request._replace(targets=with_history).path().targets:
                raise NotConcreteError(
                    f"A gradient inside {self.description} with respect to an outside tensor may "
                    "pass through earlier steps; detach what the step is handed, or differentiate "
                    "with respect to a clone() made inside it"
                )

    def read_gradient(self, slot: GradientSlot) -> Gradient:
        with recording(self._outer):
            return slot.gradient

    def write_gradient(self, slot: GradientSlot, gradient: Gradient) -> None:
        raise NotConcreteError(
            f"`.grad` cannot be changed inside {self.description}; "
            "use fw.grad and return the gradient"
        )

    def _outside(self, tensor: Tensor) -> Value:
        value = stored(tensor)
        return value if self._outer is None else self._outer.read(tensor, value)


class Closure:
    """What blocks share with the code around them.

    That is the `state` that any of them writes, and the `constants` that they only read.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self.state = list(dict.fromkeys(tensor for block in blocks for tensor in block.written))
        readers: dict[Tensor | Symbol, Callable[[], Value]] = {}
        differentiated: set[Tensor | Symbol] = set()
        for block in blocks:
            live = block.live_graph()
            used = {symbol for node in live.nodes for symbol in node.inputs}.union(live.outputs)
            readers.update({_origin(c): c.read for c in block.captures if c.symbol in used})
            sources = [capture.symbol.source for capture in block.captures]
            reached = BackwardSlice([y.source for y in live.outputs], sources).targets
            differentiated.update(_origin(c) for c in block.captures if c.symbol.source in reached)
        for tensor in self.state:
            readers.pop(tensor, None)
        self._origins: list[Tensor | Symbol] = [*self.state, *readers]
        self.initial_state: list[Value] = [tensor.value for tensor in self.state]
        self.constants: list[Value] = [read() for read in readers.values()]
        # The tape takes an op to depend on every operand, and eager code gives these no gradient.
        for k, origin in enumerate(readers):
            if origin not in differentiated and tape_of(self.constants[k]) is not None:
                self.constants[k] = prim.stop_gradient(self.constants[k])

    def graph(self, block: Block) -> Graph:
        """Make a block's body for the op.

        It takes the state, the block's parameters and the constants, and gives the new state and
        the block's results.
        """
        captured = {_origin(capture): capture.symbol for capture in block.captures}
        origins = [origin for origin in self._origins if origin in captured]
        live = block.live_graph()
        live.inputs = [*block.parameters, *(captured[origin] for origin in origins)]
        start = len(self.state)
        stop = start + len(block.parameters)

        def body(*values: Value) -> list[Value]:
            shared = dict(zip(self._origins, values[:start] + values[stop:], strict=True))
            results = evaluate(live, [*values[start:stop], *(shared[x] for x in origins)])
            shared.update(zip(block.written, results, strict=False))
            return [*(shared[tensor] for tensor in self.state), *results[len(block.written) :]]

        return trace(body, map(type_of, [*self.initial_state, *block.parameters, *self.constants]))

    def commit(self, results: Sequence[Value]) -> Sequence[Value]:
        """Store the new state, which leads an op's results, and return the other results."""
        for tensor, value in zip(self.state, results, strict=False):
            writes = (block.written[tensor] for block in self._blocks if tensor in block.written)
            if tensor is STATE:
                tensor.rebind(_latest_rng_state(value))
            elif _have_no_history(writes):
                Tensor.overwrite(tensor, value)  # The blocks have written back for any view.
            else:
                tensor.rebind(value)
        return results[len(self.state) :]


def _origin(capture: Capture) -> Tensor | Symbol:
    """Return a key that is the same for captures of one tensor by different blocks."""
    return capture.symbol if capture.tensor is None else capture.tensor


def _have_no_history(values: Iterable[Value]) -> bool:
    ops = (symbol_of(value).node.op for value in values)
    return all(op is prim.stop_gradient or isinstance(op, ElementwiseComposite) for op in ops)


def _latest_rng_state(state: Value) -> Value:
    # Under `vmap` the examples may draw unequally often. The one stream goes on after them all.
    while type(state) is Batched:
        state = prim.reduce_max(state.inner, axis=(0,), keepdims=False)
    return state
