"""Runs a function once on symbols, and notes everything for which the result holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from operator import is_
from typing import Any

from framework.compiler.decisions import Decision
from framework.control.blocks import on_own_tape
from framework.core import tree
from framework.core.collector import collector_paused
from framework.core.program import Guard
from framework.core.tensor import Tensor
from framework.dygraph import is_grad_enabled
from framework.jit.accounting import Accountant
from framework.jit.frames import IS_READABLE
from framework.jit.guards import PythonGuards
from framework.jit.input_specs import OpenShapes
from framework.jit.journal import Effects, Journal
from framework.jit.obstacles import (
    Doubt,
    TraceObstacle,
    bare_message,
    definition_line,
    obstacle_behind,
)
from framework.jit.purity import CONSTANTS
from framework.jit.recording import TraceRecorder
from framework.jit.signature import CallArguments, static_arguments
from framework.jit.trace import Trace
from framework.jit.trace_builder import TraceBuilder
from framework.jit.watched_code import is_layer_guard
from framework.jit.watching import Watcher, can_watch
from prim.errors import NotConcreteError

_NO_EFFECTS = Effects([], None)


@dataclass(slots=True)
class UseCount:
    """The calls that an attempt has served. It is remembered for longer than the attempt."""

    calls: int = 0


class Attempt:
    """One try at tracing. Its `outcome` is a trace, or what makes such calls run deferred."""

    def __init__(
        self,
        outcome: Trace | Decision,
        python_guards: PythonGuards,
        guards: Sequence[Guard] = (),
        effects: Effects = _NO_EFFECTS,
    ) -> None:
        self.outcome = outcome
        self.assignments, self.skipped = effects
        self.uses = UseCount()
        # Weak references to the objects among its arguments, whose end is its end.
        self.watchers: list[Any] = []
        self._python_guards = python_guards
        self._guards = guards

    def holds(self, tensors: list[Tensor]) -> bool:
        """Say whether this attempt stands for a call with these tensors."""
        return self._python_guards.hold() and self._own_mismatch(tensors) is None

    def mismatch(self, tensors: list[Tensor]) -> str | None:
        """Say why this attempt does not hold for a call with these tensors, or return None."""
        return self._own_mismatch(tensors) or self._python_guards.changed()

    def _own_mismatch(self, tensors: list[Tensor]) -> str | None:
        if type(self.outcome) is Trace and (cause := self.outcome.mismatch(tensors)):
            return cause
        for what, read, expected in self._guards:
            if read() != expected:
                return f"{what} changed"
        return None


def try_tracing(
    function: Callable[..., Any],
    arguments: CallArguments,
    open_shapes: OpenShapes,
    full_graph: bool,
) -> tuple[Attempt, Journal | None]:
    """Trace a call. No tensor changes, whether or not that succeeds.

    Nor does Python state, but for the counts and appends of a trace that is kept. Such a trace
    comes with the journal that can undo those too.
    """
    if not can_watch():
        refusal = TraceObstacle.CANNOT_WATCH.error()
        # In a Python that can never be watched, no change to the function would help.
        if full_graph and IS_READABLE:
            raise refusal
        guard = Guard("Python's reporting", can_watch, False)
        return Attempt(obstacle_behind(refusal, function), PythonGuards(), [guard]), None

    weak = [x.value for x in static_arguments(arguments.key) if x.is_weak]
    with closing(TraceRecorder(arguments.tensors, open_shapes)) as program:
        watcher = Watcher(program.originals)
        watcher.accountant.may_skip_print = full_graph
        journal = watcher.accountant.journal
        try:
            with collector_paused(), on_own_tape(program, is_grad_enabled()):
                returned, effects = _call_watched(watcher, function, arguments, program.proxies)
                builder = TraceBuilder(program, arguments, returned)
                _refuse_new_objects(watcher.accountant, returned, definition_line(function))
                trace = builder.build()
                guards = [guard for guard in builder.guards() if not is_layer_guard(guard)]
        except BaseException as error:
            journal.undo()
            obstacle = _obstacle(error, watcher, program, function, bool(open_shapes), full_graph)
            if obstacle is None:
                raise
            return Attempt(obstacle, journal.guards(weak, is_trace=False)), None
    attempt = Attempt(trace, journal.guards(weak), guards, effects)
    journal.redo()
    return attempt, journal


def _obstacle(
    error: BaseException,
    watcher: Watcher,
    program: TraceRecorder,
    function: Callable[..., Any],
    has_open_sizes: bool,
    full_graph: bool,
) -> Decision | None:
    """Say why the call must run in another way, or return None if the error is the caller's."""
    if not isinstance(error, Doubt | Exception):
        return None
    # Whatever error follows a doubt comes from a call that has gone off its course.
    if watcher.doubt is not None:
        return watcher.doubt.obstacle
    if isinstance(error, Doubt):
        return error.obstacle
    # NumPy has errors of its own for an open size. A real fault recurs at the exact sizes.
    if has_open_sizes or isinstance(error, NotConcreteError):
        return None if full_graph else obstacle_behind(error, function)
    # As in eager code, what Python wrote before its error stays. Tensors need a real call for that.
    journal = watcher.accountant.journal
    if (leak := journal.leak(program.proxies)) is None:
        journal.redo(assignments=True)
    return leak


def _call_watched(
    watcher: Watcher, function: Callable[..., Any], arguments: CallArguments, proxies: list[Tensor]
) -> tuple[Any, Effects]:
    """Call the function and undo its writes. Raise if a trace cannot stand for what it did."""
    accountant = watcher.accountant
    args, kwargs = arguments.with_tensors(proxies)
    old_leaves, old_structure = tree.flatten((args, kwargs))
    _account_for_arguments(accountant, arguments, [args, kwargs])
    grad_mode = is_grad_enabled()
    returned = watcher.call(function, args, kwargs)
    if watcher.doubt is not None:
        raise watcher.doubt
    if is_grad_enabled() != grad_mode:
        raise Doubt(TraceObstacle.UNKNOWN_WRITE, definition_line(function), name="set_grad_enabled")
    accountant.journal.undo()
    if watcher.caught is not None:
        raise TraceObstacle.CAUGHT_ERROR.error(
            watcher.caught.line, message=bare_message(watcher.caught)
        )
    leaves, structure = tree.flatten((args, kwargs))
    if structure != old_structure or not all(map(is_, leaves, old_leaves)):
        raise TraceObstacle.CHANGES_ARGUMENT.error()
    effects = accountant.journal.effects(proxies)
    if isinstance(effects, Effects):
        return returned, effects
    assert isinstance(effects.reason, TraceObstacle)
    if effects.reason is TraceObstacle.KEEPS_TENSOR:
        raise effects.reason.error(effects.line, **effects.facts)
    raise Doubt(effects.reason, effects.line, **effects.facts)


def _account_for_arguments(accountant: Accountant, arguments: CallArguments, copies: Any) -> None:
    """Tell the accountant which containers were made for this call, and what was given."""
    statics = static_arguments(arguments.key)
    accountant.copied = {id(x): x for x in _containers(arguments.given)}
    for static in statics:
        accountant.journal.found(static.value, type(static.value).__name__)
        if not static.is_weak:
            # It is compared by value, so a write could not be repeated on the next call's.
            for owner in (*_containers(static.value), getattr(static.value, "__dict__", None)):
                accountant.copied[id(owner)] = owner
    for container in _containers(copies):
        if id(container) not in accountant.copied:
            accountant.made.add_alone(container)


def _containers(nest: Any) -> list[Any]:
    """List the lists, tuples and dicts of a nest, at every depth."""
    found = []

    def note(node: Any) -> bool:
        if isinstance(node, list | tuple | dict):
            found.append(node)
        return False

    tree.flatten(nest, note)
    return found


def _refuse_new_objects(accountant: Accountant, returned: Any, line: str | None) -> None:
    """Raise if a result that is no tensor could be changed by one caller and seen by the next."""
    for leaf in tree.flatten(returned)[0]:
        if leaf in accountant.made and not isinstance(leaf, (*CONSTANTS, slice, frozenset)):
            raise Doubt(TraceObstacle.RETURNS_NEW_OBJECT, line, kind=type(leaf).__name__)
