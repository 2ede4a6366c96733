"""The part of a Program that one list of fetches needs, ready to run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.compiler import CompiledGraph, interpret
from framework.core.graph import Graph
from framework.core.levels import innermost
from framework.core.program import Capture, StrictGuard
from framework.core.pruning import prune, size_variables
from framework.core.random import STATE
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor
from framework.core.unset import is_unset
from framework.static.draws import DrawingUpdate
from framework.static.inputs import fed_arrays
from prim.operand import recording
from prim.shapes import type_of

if TYPE_CHECKING:
    from framework.static.program import Program


class Plan:
    """Its graph takes the feeds and then the captures, and gives the fetches and then the new state."""

    def __init__(self, program: Program, fetches: Sequence[Symbol], compile: bool) -> None:
        self._program, self._fetch_count = program, len(fetches)
        self._update = DrawingUpdate(program)
        self.graph = prune(program, [*fetches, *self._update.symbols])
        needed = needed_inputs(self.graph)
        self.feeds = {name: symbol for name, symbol in program.feeds.items() if symbol in needed}
        self.captures = [capture for capture in program.captures if capture.symbol in needed]
        self.graph.inputs = [*self.feeds.values(), *(capture.symbol for capture in self.captures)]
        self._executable = CompiledGraph(self.graph)
        self._run = (
            self._executable if compile else partial(interpret, expand_gradients(self.graph))
        )

    def run(self, feed: Mapping[str, Any] | None) -> list[np.ndarray]:
        """The fetches, as arrays that nothing else shares. State changes last, once nothing can fail."""
        while (fetched := self._try_once(feed)) is None:
            pass
        return fetched

    def _try_once(self, feed: Mapping[str, Any] | None) -> list[np.ndarray] | None:
        stream = STATE._held
        fed, state = self._arguments(feed)
        with recording(None):
            results = self._run([*fed, *state])
            fetched = [np.array(result, order="C") for result in results[: self._fetch_count]]
            updates = [_apart_from(fed, result) for result in results[self._fetch_count :]]
            del state, results  # A table can be updated in place only if nothing else refers to it.
            return fetched if self._update.try_commit(stream, updates) else None

    def explain(self, feed: Mapping[str, Any] | None) -> str:
        """How the compiler runs this plan for such a feed."""
        fed, state = self._arguments(feed)
        with recording(None):
            return self._executable.explain([*fed, *state])

    def _arguments(
        self, feed: Mapping[str, Any] | None
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        if not isinstance(feed, Mapping | None):
            raise TypeError(
                f"Executor.run: the feed must be a dict of names to arrays, not a {type(feed).__name__}."
            )
        given = {
            name: x.array() if isinstance(x, Tensor) else x for name, x in (feed or {}).items()
        }
        with recording(None):
            for guard in self._program.guards:
                if isinstance(guard, StrictGuard) and guard.read() != guard.expected:
                    raise RuntimeError(
                        f"Executor.run: {guard.what} changed after the Program was built. Build it again."
                    )
            return fed_arrays("Executor.run", self.feeds, given), [
                read_capture(c) for c in self.captures
            ]


def read_capture(capture: Capture) -> np.ndarray:
    """The present value of outside state."""
    value = innermost(capture.read())
    if (
        is_unset(value)
        or value.shape != capture.symbol.shape
        or value.dtype != capture.symbol.dtype
    ):
        name = (
            repr(capture.tensor.name)
            if capture.tensor is not None and capture.tensor.name
            else "a captured tensor"
        )
        if is_unset(value):
            raise RuntimeError(
                f"The parameter {name} has no value yet. Run the startup Program before the main one."
            )
        raise RuntimeError(
            f"The Program was built when {name} was {type_of(capture.symbol)}, not {type_of(value)}."
        )
    return np.asarray(value)


def needed_inputs(graph: Graph) -> set[Symbol]:
    """The inputs whose elements the graph reads, and others from which it learns a size."""
    used = {symbol for node in graph.nodes for symbol in node.inputs}.union(graph.outputs)
    needed = used.intersection(graph.inputs)
    unknown = set(size_variables(graph.nodes)) - set(
        size_variables(symbol.shape for symbol in needed)
    )
    for symbol in graph.inputs:
        if provided := unknown.intersection(size_variables(symbol.shape)):
            needed.add(symbol)
            unknown -= provided
    return needed


def _apart_from(fed: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
    # The caller may refill a fed array, which must not change the state that was set from it.
    for array in fed:
        if np.may_share_memory(result, array):
            return result.copy()
    return result
