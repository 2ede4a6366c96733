"""Runs a function once on symbols, and notes everything for which the result holds."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from operator import is_
from typing import Any

import numpy as np

from framework.compiler.decisions import Decision
from framework.control.blocks import on_own_tape
from framework.core import tree
from framework.core.collector import collector_paused
from framework.core.program import Guard
from framework.core.tensor import Tensor
from framework.dygraph import is_grad_enabled
from framework.jit.guards import PythonGuards
from framework.jit.input_specs import OpenShapes
from framework.jit.obstacles import TraceObstacle, bare_message, name_of, obstacle_behind
from framework.jit.recording import TraceRecorder
from framework.jit.signature import CallArguments
from framework.jit.trace import Trace
from framework.jit.trace_builder import TraceBuilder
from framework.jit.watching import Watcher, can_watch
from prim.errors import NotConcreteError


class Attempt:
    """One try at tracing. Its `outcome` is a trace, or what makes such calls run eagerly."""

    def __init__(
        self, outcome: Trace | Decision, python_guards: PythonGuards, guards: Sequence[Guard]
    ) -> None:
        self.outcome = outcome
        self._python_guards = python_guards
        self._guards = guards

    def mismatch(self, tensors: list[Tensor]) -> str | None:
        """Say why this attempt does not hold for a call with these tensors, or return None."""
        if type(self.outcome) is Trace and (cause := self.outcome.mismatch(tensors)):
            return cause
        for what, read, expected in self._guards:
            if read() != expected:
                return f"{what} changed"
        return self._python_guards.changed()


def try_tracing(
    function: Callable[..., Any],
    arguments: CallArguments,
    open_shapes: OpenShapes,
    full_graph: bool,
) -> Attempt:
    """Trace a call. No tensor changes, whether or not that succeeds."""
    if not can_watch():
        refusal = TraceObstacle.CANNOT_WATCH.error()
        if full_graph:
            raise refusal
        guard = Guard("Python's reporting", can_watch, False)
        return Attempt(obstacle_behind(refusal, function), PythonGuards([], []), [guard])

    watcher = Watcher()
    numpy_state = np.random.get_state(legacy=False)
    with closing(TraceRecorder(arguments.tensors, open_shapes)) as program:
        try:
            with collector_paused(), on_own_tape(program, is_grad_enabled()):
                returned = _call_watched(
                    watcher, function, *arguments.with_tensors(program.proxies)
                )
                builder = TraceBuilder(program, arguments, returned)
                trace = builder.build()
                guards = builder.guards()
        except Exception as error:
            # NumPy has errors of its own for an open size. A real fault recurs at the exact sizes.
            if not (open_shapes or isinstance(error, NotConcreteError)):
                raise
            np.random.set_state(numpy_state)
            if full_graph:
                raise
            return Attempt(obstacle_behind(error, function), watcher.reads.guards(), [])

    if generators := watcher.reads.used_generators():
        is_global = generators[0] is np.random
        source = "NumPy's global random generator" if is_global else "a random generator"
        warnings.warn(
            f"to_static: {name_of(function)} drew from {source} while it was traced, so every "
            "call reuses those numbers. Draw with fw.rand or fw.randn, or pass the draws as an "
            "argument.",
            stacklevel=4,
        )
    return Attempt(trace, watcher.reads.guards(), guards)


def _call_watched(
    watcher: Watcher, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """Call the function, and raise if it did something in Python that a trace cannot repeat."""
    old_leaves, old_structure = tree.flatten((args, kwargs))
    try:
        returned = watcher.call(function, args, kwargs)
    finally:
        kept = watcher.reads.undo_symbolic_stores()
    if watcher.caught is not None:
        raise TraceObstacle.CAUGHT_ERROR.error(
            watcher.caught.line, message=bare_message(watcher.caught)
        )
    if kept is not None:
        raise TraceObstacle.KEEPS_TENSOR.error(kept.line, name=kept.location.name)
    leaves, structure = tree.flatten((args, kwargs))
    if structure != old_structure or not all(map(is_, leaves, old_leaves)):
        raise TraceObstacle.CHANGES_ARGUMENT.error()
    return returned
