"""The part of a Program that one list of fetches needs, ready to run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from framework.calculus.gradient_op import expand_gradients
from framework.compiler import CompiledGraph, interpret
from framework.compiler.decisions import Explanation, Reason
from framework.core.cuda_driver import DEVICES
from framework.core.graph import Graph
from framework.core.levels import innermost
from framework.core.placement import Array, PlaceError, as_array, on_host, on_place
from framework.core.places import CPU, Place, default_place
from framework.core.program import Capture, StrictGuard
from framework.core.pruning import prune, size_variables
from framework.core.random import STATE
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, held_array, place_of_tensors, stored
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
        self._run: Callable[[Sequence[Array], Place], list[Array]] = (
            self._compiled if compile else partial(interpret, expand_gradients(self.graph))
        )

    def run(
        self, feed: Mapping[str, Any] | None, place: Place = CPU, to_host: bool = True
    ) -> list[Array]:
        """Compute the fetches in `place`, and only then update state.

        Those that come back on the host are arrays that nothing else shares.
        """
        while (fetched := self._try_once(feed, place, to_host or place == CPU)) is None:
            pass
        return fetched

    def explain(self, feed: Mapping[str, Any] | None) -> Explanation:
        """Say how this plan runs for such a feed, where its tensors are or else by default."""
        tensors = [*(feed or {}).values(), *(capture.tensor for capture in self.captures)]
        with recording(None):
            place = place_of_tensors("explain", tensors) or default_place()
        fed, state = self._arguments(feed, place)
        if self._program.initialises:
            return Explanation([Interpreted.STARTUP.about()])
        return self._compiled.explain([*fed, *state], place)

    def _try_once(
        self, feed: Mapping[str, Any] | None, place: Place, to_host: bool
    ) -> list[Array] | None:
        """Run, or change nothing and return None if another thread drew random numbers first."""
        rng_state = stored(STATE)
        fed, state = self._arguments(feed, place)
        with recording(None):
            results = self._run([*fed, *state], place)
            if OBSERVERS:
                show_results(results[: self._fetch_count])
            fetched = results[: self._fetch_count]
            if to_host:
                fetched = [np.array(on_host(result), order="C") for result in fetched]
            updates = [_unshared(result, fed) for result in results[self._fetch_count :]]
            del state, results  # A table can be updated in place only if nothing else refers to it.
            return fetched if self._update.try_commit(rng_state, updates) else None

    def _arguments(
        self, feed: Mapping[str, Any] | None, place: Place
    ) -> tuple[list[Array], list[Array]]:
        """Check the feed and the guards, and return the fed arrays and the captured ones."""
        if not isinstance(feed, Mapping | None):
            raise TypeError(
                "Executor.run: the feed must be a dict of names to arrays, "
                f"not a {type(feed).__name__}."
            )
        feed = feed or {}
        if shared := self._program.shared_names:
            feed = {**feed, **{key: feed[name] for key, name in shared.items() if name in feed}}
        given = {name: _as_fed(x) for name, x in feed.items()}
        with recording(None):
            for guard in self._program.guards:
                if isinstance(guard, StrictGuard) and guard.read() != guard.expected:
                    raise RuntimeError(
                        f"Executor.run: {guard.what} changed after the Program was built. "
                        "Build it again."
                    )
            fed = fed_arrays("Executor.run", self.feeds, given)
            state = [read_capture(capture) for capture in self.captures]
            if not DEVICES:
                return fed, state
            tensors = [feed[name] for name in self.feeds]
            found = place_of_tensors("Executor.run", tensors + [x.tensor for x in self.captures])
            if found not in (None, place):
                raise PlaceError(
                    f"Executor.run: the Executor is for {place}, but the Program's tensors are on "
                    f"{found}. Move them, or make an Executor for their place."
                )
            return [on_place(x, place) for x in fed], [on_place(x, place) for x in state]


def _as_fed(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.array() if x.place == CPU else held_array(x)


def read_capture(capture: Capture) -> Array:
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
    return as_array(value)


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


def _unshared(result: Array, fed: Sequence[Array]) -> Array:
    # The caller may refill a fed array, which must not change the state that was set from it.
    for array in fed:
        if type(result) is np.ndarray and np.may_share_memory(result, array):
            return result.copy()
    return result
