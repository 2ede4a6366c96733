"""Runs a function of residuals once on symbols, to get a graph and the arrays for its inputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import prim
from framework import tree
from framework.compiler import interpret
from framework.control.blocks import on_own_tape, symbol_of
from framework.core.graph import Graph
from framework.core.levels import innermost
from framework.core.placement import as_array, on_host
from framework.core.program import BaseProgram
from framework.core.pruning import prune
from framework.core.state_update import StateUpdate
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, stored
from prim.errors import user_line
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import is_concrete
from prim.value import Value


class Recording(NamedTuple):
    """A graph from the parameters, and then the `data`, to the residuals.

    Attributes:
        pinned_at: The user's line at which Python read a value that depends on the parameters, if
            it did. The graph then holds at this point alone.
        written: The tensors that the function changes, as it found them.
        commit: Makes those changes.
    """

    graph: Graph
    data: list[np.ndarray]
    pinned_at: str | None
    written: dict[Tensor, np.ndarray]
    commit: Callable[[], None]


def record(
    function: Callable[[], Any], params: Sequence[Tensor], frozen: Mapping[Tensor, np.ndarray]
) -> Recording:
    """Record `function`, which finds the `frozen` values in those tensors. No tensor changes."""
    recorder = _Recorder(params, frozen)
    with on_own_tape(recorder):
        outputs = _residuals_among(function())
        update = StateUpdate(recorder)
    graph = prune(recorder, outputs)
    used = {*outputs, *(x for node in graph.nodes for x in node.inputs)}
    inputs = [x for x in recorder.inputs[len(params) :] if x in used]
    graph.inputs = [*recorder.inputs[: len(params)], *inputs]
    return Recording(
        graph,
        [recorder.arrays[x] for x in inputs],
        recorder.pinned_at,
        {x: recorder.arrays[symbol_of(recorder.stand_ins[x])] for x in recorder.written},
        lambda: update.commit(recorder.compute(update.symbols)),
    )


def with_constants_as_inputs(graph: Graph, positions: Collection[int]) -> Graph:
    """Append to the inputs those constants whose positions in `constants_of` are given."""
    constants = constants_of(graph)
    lifted = [constants[k] for k in sorted(positions)]
    result = prune(graph, inputs=[*graph.inputs, *lifted])
    dropped = {symbol.node for symbol in lifted}
    result.nodes = [node for node in result.nodes if node not in dropped]
    return result


def constants_of(graph: Graph) -> list[Symbol]:
    """List a graph's constants, in order."""
    return [node.outputs[0] for node in graph.nodes if node.op is prim.constant]


class _Recorder(BaseProgram):
    """A Program that computes any value that Python asks for. The parameters are its first inputs.

    That cannot go stale, since the function is recorded again for every step.
    """

    def __init__(self, params: Sequence[Tensor], frozen: Mapping[Tensor, np.ndarray]) -> None:
        super().__init__()
        self.replays_call = True
        self.pinned_at: str | None = None
        self._frozen = frozen
        self._arrays: dict[Symbol, np.ndarray] = {}
        for param in params:
            self.read(param, stored(param))
        self._parameters = set(self.inputs)

    @property
    def arrays(self) -> dict[Symbol, np.ndarray]:
        """The elements of each input."""
        with recording(None):
            for symbol, read, tensor in self.captures[len(self._arrays) :]:
                value = read() if tensor is None else self._frozen.get(tensor, read())
                self._arrays[symbol] = on_host(as_array(innermost(value)))
        return self._arrays

    def record(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        result = super().record(op, operands, attrs)
        if op is prim.nonzero and not is_concrete(result.shape):
            # The Jacobian has a fixed number of rows, so a mask is turned into positions now.
            return self.own(self._read_in_python(result))
        return result

    def elements(self, handle: Any) -> Value:
        symbol = innermost(handle.value)
        is_own = isinstance(symbol, Symbol) and symbol.graph is self
        return self._read_in_python(symbol) if is_own else handle.value

    def compute(self, symbols: Sequence[Symbol]) -> list[Any]:
        """Compute values of this graph, one op at a time."""
        graph = prune(self, symbols, keep_effects=False)
        return interpret(graph, [self.arrays[x] for x in self.inputs])

    def _read_in_python(self, symbol: Any) -> np.ndarray:
        nodes = prune(self, [symbol], keep_effects=False).nodes
        if not self._parameters.isdisjoint([symbol, *(x for n in nodes for x in n.inputs)]):
            self.pinned_at = self.pinned_at or user_line()
        return self.compute([symbol])[0]


def _residuals_among(returned: Any) -> list[Symbol]:
    leaves, _ = tree.flatten(returned)
    for leaf in leaves or [returned]:
        if not isinstance(leaf, Tensor) or leaf.dtype.kind != "f":
            found = f"a tensor of {leaf.dtype}" if isinstance(leaf, Tensor) else repr(type(leaf))
            raise TypeError(
                "LevenbergMarquardt.step: the function must return the residuals as real floating "
                f"tensors, alone or in lists, tuples and dicts, but it gave {found}."
            )
    return [symbol_of(leaf.value) for leaf in leaves]
