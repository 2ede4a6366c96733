"""Runs a function once on symbols, and notes everything for which the result holds."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from operator import is_
from typing import Any

import numpy as np

from framework.control.blocks import on_own_tape
from framework.core import tree
from framework.core.program import Guard
from framework.core.tensor import Tensor
from framework.dygraph import is_grad_enabled
from framework.jit.guards import PythonGuards
from framework.jit.recording import Recording
from framework.jit.signature import Arguments, describe_traits, traits
from framework.jit.trace import Trace, gradient_types
from framework.jit.watching import Watcher, can_watch, random_position
from prim.errors import NotConcreteError

OpenShapes = Mapping[Tensor, tuple[int | None, ...]]


class Attempt:
    """One try at tracing: a `trace`, or else the `obstacle` that makes such calls run eagerly."""

    def __init__(
        self, trace: Trace | None, obstacle: str, python: PythonGuards, guards: Sequence[Guard]
    ) -> None:
        self.trace, self.obstacle, self._python, self._guards = trace, obstacle, python, guards
        self._captured = frozenset(() if trace is None else trace.captured)

    def mismatch(self, tensors: list[Tensor]) -> str | None:
        """Why this attempt says nothing of a call with these tensor arguments, or None if it holds."""
        trace = self.trace
        if trace is not None:
            for tensor, alias in zip(tensors, trace.aliases, strict=True):
                if tensor is not alias and (alias is not None or tensor in self._captured):
                    return "an argument is, or was, a tensor that the function also captures"
            now = [traits(tensor._held) for tensor in trace.captured]
            if now != trace.captured_traits:
                k = next(k for k, old in enumerate(trace.captured_traits) if old != now[k])
                name = trace.captured[k].name or "a captured tensor"
                return f"{name} {describe_traits(trace.captured_traits[k], now[k])}"
            for position, types in trace.gradient_types:
                if gradient_types(tensors[position]._slot) != types:
                    return "the gradient that an argument held before the call changed"
        for what, read, expected in self._guards:
            if read() != expected:
                return f"{what} changed"
        return self._python.changed()


def attempt(
    function: Callable[..., Any], arguments: Arguments, open_shapes: OpenShapes, full_graph: bool
) -> Attempt:
    """Trace a call. No tensor changes, whether or not that succeeds."""
    if not can_watch():
        obstacle = (
            "Python does not report what the function reads, so a trace could go stale unseen"
        )
        if full_graph:
            raise NotConcreteError(obstacle)
        return Attempt(
            None, obstacle, PythonGuards([], []), [Guard("Python's reporting", can_watch, False)]
        )
    watcher, numpy_state = Watcher(), np.random.get_state(legacy=False)
    with closing(Recording(arguments.tensors, open_shapes)) as program:
        try:
            with on_own_tape(program, is_grad_enabled()):
                args, kwargs = arguments.rebuilt(program.proxies)
                handed = tree.flatten((args, kwargs))
                try:
                    returned = watcher.call(function, args, kwargs)
                finally:
                    kept = watcher.take_back_symbols()
                if watcher.swallowed is not None:
                    raise NotConcreteError(
                        f"{watcher.swallowed}, and the function caught that error"
                    )
                if kept is not None:
                    raise NotConcreteError(
                        f"`{kept}` carries a tensor between calls; change it with set_value instead"
                    )
                if not _is_unchanged(handed, tree.flatten((args, kwargs))):
                    raise NotConcreteError(
                        "The function changes a list or a dict that it is given; return a new one"
                    )
                trace = Trace(program, arguments, returned)
        except Exception as error:
            # NumPy has errors of its own for a size that is left open. A real fault shows again at the exact sizes.
            if not (open_shapes or isinstance(error, NotConcreteError)):
                raise
            np.random.set_state(numpy_state)
            if full_graph:
                raise
            return Attempt(None, str(error), watcher.guards(), [])
    drawn = [
        source for source, start in watcher.generators.items() if random_position(source) != start
    ]
    if drawn:
        source = (
            "NumPy's global random generator" if drawn[0] is np.random else "a random generator"
        )
        warnings.warn(
            f"to_static: {name_of(function)} drew from {source} while it was traced, so every "
            "call reuses those numbers. Draw with fw.rand or fw.randn, or pass the draws as an argument.",
            stacklevel=4,
        )
    return Attempt(trace, "", watcher.guards(), trace.guards)


def _is_unchanged(
    before: tuple[list[Any], tree.Structure], after: tuple[list[Any], tree.Structure]
) -> bool:
    return before[1] == after[1] and all(map(is_, before[0], after[0]))


def name_of(function: Callable[..., Any]) -> str:
    """What messages call a function."""
    return getattr(function, "__qualname__", None) or type(function).__name__
