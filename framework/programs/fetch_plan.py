"""The part of a Program that one list of fetches needs, ready to run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.compiler import CompiledGraph, interpret
from framework.compiler.decisions import Explanation, Reason
from framework.core.graph import Graph
from framework.core.levels import innermost
from framework.core.program import Capture, StrictGuard
from framework.core.pruning import prune, size_variables
from framework.core.random import STATE
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, stored
from framework.core.unset import is_unset
from framework.programs.feeds import fed_arrays
from framework.programs.random_update import RandomStateUpdate
from framework.programs.recorder import StaticRecorder
from prim.observers import OBSERVERS, show_results
from prim.operand import recording
from prim.shapes import type_of


class Interpreted(Reason):
    """Why the Executor does not compile a Program."""

    STARTUP = "not compiled: a startup Program runs once, one NumPy kernel at a time"


class FetchPlan:
    """Holds a graph from the feeds and then the captures, to the fetches and then the new state."""

    def __init__(self, program: StaticRecorder, fetches: Sequence[Symbol], compile: bool) -> None:
        self._program = program
        self._fetch_count = len(fetches)
        self._update = RandomStateUpdate(program)
        self.graph = prune(program, [*fetches, *self._update.symbols])
        needed = needed_inputs(self.graph)
        self.feeds = {name: symbol for name, symbol in program.feeds.items() if symbol in needed}
        self.captures = [capture for capture in program.captures if capture.symbol in needed]
        self.graph.inputs = [*self.feeds.values(), *(capture.symbol for capture in self.captures)]
        self._compiled = CompiledGraph(self.graph)
        self._run = self._compiled if compile else partial(interpret, expand_gradients(self.graph))

    def run(self, feed: Mapping[str, Any] | None) -> list[np.ndarray]:
        """Compute the fetches, as arrays that nothing else shares, and only then update state."""
        while (fetched := self._try_once(feed)) is None:
            pass
        return fetched

    def explain(self, feed: Mapping[str, Any] | None) -> Explanation:
        """Say how this plan runs for such a feed."""
        fed, state = self._arguments(feed)
        if self._program.initialises:
            return Explanation([Interpreted.STARTUP.about()])
        return self._compiled.explain([*fed, *state])

    def _try_once(self, feed: Mapping[str, Any] | None) -> list[np.ndarray] | None:
        """Run, or change nothing and return None if another thread drew random numbers first."""
        rng_state = stored(STATE)
        fed, state = self._arguments(feed)
        with recording(None):
            results = self._run([*fed, *state])
            if OBSERVERS:
                show_results(results[: self._fetch_count])
            fetched = [np.array(result, order="C") for result in results[: self._fetch_count]]
            updates = [_unshared(result, fed) for result in results[self._fetch_count :]]
            del state, results  # A table can be updated in place only if nothing else refers to it.
            return fetched if self._update.try_commit(rng_state, updates) else None

    def _arguments(
        self, feed: Mapping[str, Any] | None
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Check the feed and the guards, and return the fed arrays and the captured ones."""
        if not isinstance(feed, Mapping | None):
            raise TypeError(
                "Executor.run: the feed must be a dict of names to arrays, "
                f"not a {type(feed).__name__}."
            )
        given = {
            name: x.array() if isinstance(x, Tensor) else x for name, x in (feed or {}).items()
        }
        with recording(None):
            for guard in self._program.guards:
                if isinstance(guard, StrictGuard) and guard.read() != guard.expected:
                    raise RuntimeError(
                        f"Executor.run: {guard.what} changed after the Program was built. "
                        "Build it again."
                    )
            fed = fed_arrays("Executor.run", self.feeds, given)
            return fed, [read_capture(capture) for capture in self.captures]


def read_capture(capture: Capture) -> np.ndarray:
    """Read the present value of outside state, which must have the type that it was built with."""
    value = innermost(capture.read())
    if is_unset(value):
        raise RuntimeError(
            f"The parameter {_name_of(capture)} has no value yet. "
            "Run the startup Program before the main one."
        )
    if value.shape != capture.symbol.shape or value.dtype != capture.symbol.dtype:
        raise RuntimeError(
            f"The Program was built when {_name_of(capture)} was {type_of(capture.symbol)}, "
            f"not {type_of(value)}."
        )
    return np.asarray(value)


def needed_inputs(graph: Graph) -> set[Symbol]:
    """Find the inputs whose elements the graph reads, and others from which it learns a size."""
    used = {symbol for node in graph.nodes for symbol in node.inputs}.union(graph.outputs)
    needed = used.intersection(graph.inputs)
    unknown = set(size_variables(graph.nodes))
    unknown.difference_update(size_variables(symbol.shape for symbol in needed))
    for symbol in graph.inputs:
        if provided := unknown.intersection(size_variables(symbol.shape)):
            needed.add(symbol)
            unknown -= provided
    return needed


def _name_of(capture: Capture) -> str:
    name = None if capture.tensor is None else capture.tensor.name
    return repr(name) if name else "a captured tensor"


def _unshared(result: np.ndarray, fed: Sequence[np.ndarray]) -> np.ndarray:
    # The caller may refill a fed array, which must not change the state that was set from it.
    for array in fed:
        if np.may_share_memory(result, array):
            return result.copy()
    return result
