"""`to_static`, and the function that it returns."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from itertools import takewhile
from types import MethodType
from typing import Any

import prim
from framework.compiler.decisions import Decision, Explanation
from framework.core.conversion import dtype_or_default
from framework.core.tensor import Tensor
from framework.dygraph import is_grad_enabled
from framework.jit.auto import AutoCompile, call_step
from framework.jit.input_specs import OpenShapes, conform
from framework.jit.journal import Journal
from framework.jit.obstacles import CallMode, TraceObstacle, definition_line, name_of
from framework.jit.signature import CallArguments, StaticArgument, describe_change, specs_of
from framework.jit.switches import CALL_OBSERVERS, ON_WARM_UP, RETRACE_CAUSE, RUN_EAGERLY
from framework.jit.trace import Trace, is_transformed
from framework.jit.trace_cache import TraceCache
from framework.jit.tracing import Attempt, try_tracing
from framework.static.inputs import positional_names
from prim.errors import user_line
from prim.operand import RECORDER

_functions: weakref.WeakSet[StaticFunction] = weakref.WeakSet()


class StaticFunction:
    """A function that is traced and compiled for each kind of call. `to_static` makes one."""

    def __init__(
        self,
        function: Callable[..., Any],
        input_spec: Sequence[Any] | None = None,
        static_argnums: int | Sequence[int] = (),
        full_graph: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.dygraph_function = function
        self.input_spec = input_spec
        self._full_graph = full_graph
        self._static_argnums = (
            (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)
        )
        if not all(isinstance(position, int) for position in self._static_argnums):
            raise TypeError(
                f"to_static: static_argnums takes positions of arguments, not {static_argnums!r}."
            )
        self._names = positional_names(function)
        self._observers = CALL_OBSERVERS.get()
        self._cache = TraceCache()
        # It need not warn: a function that runs deferred has done so already.
        self._deferred = AutoCompile(warns=False)
        self._latest_signature: tuple[Any, ...] | None = None
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        _functions.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for observer in self._observers:
            observer(self, *args, **kwargs)
        if RECORDER.get() is not None:
            return self.dygraph_function(*args, **kwargs)
        arguments, open_shapes = self._bind(args, kwargs)
        if RUN_EAGERLY.get():
            return self._call_python(arguments, args, kwargs)
        attempt, journal = self._attempt(arguments, open_shapes)
        if open_shapes and type(attempt.outcome) is not Trace:
            # The function needs the sizes, so it is traced for each.
            attempt, journal = self._attempt(arguments, {})
        attempt.uses.calls += 1
        if not isinstance(attempt.outcome, Trace):
            return call_step(self._deferred, self._call_python, arguments, args, kwargs)
        if attempt.skipped and journal is None:
            self._warn_once(
                "skipped",
                f"adds to {attempt.skipped} only while it is traced, and this call skips that. "
                "Return what you want to keep.",
                stacklevel=3,
            )
        result = attempt.outcome.run(arguments.tensors)
        if result is NotImplemented:
            if journal is not None:
                journal.undo()
            return self._call_python(arguments, args, kwargs)
        for location, value in attempt.assignments:
            location.write(value)
        return result

    def _call_python(self, arguments: CallArguments, args: Any, kwargs: Any) -> Any:
        if arguments.converted or self.input_spec:
            args, kwargs = arguments.with_tensors(arguments.tensors)
        return self.dygraph_function(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Say how a call with these arguments runs, and why. No tensor changes.

        The result is a string, whose `decisions` hold the reason, the op and the line behind each
        of its sentences.
        """
        if RECORDER.get() is not None:
            return Explanation([self._mode(CallMode.INLINED)])
        arguments, open_shapes = self._bind(args, kwargs)
        if RUN_EAGERLY.get():
            obstacle = TraceObstacle.SWITCHED_OFF.at(user_line())
            return Explanation(self._untraced(CallMode.EAGER, obstacle))
        decisions = []
        outcome = self._attempt(arguments, open_shapes)[0].outcome
        if open_shapes and isinstance(outcome, Decision):
            decisions = [self._mode(CallMode.TRACED_PER_SIZE), outcome]
            outcome = self._attempt(arguments, {})[0].outcome
        if isinstance(outcome, Decision):
            return Explanation(self._untraced(CallMode.DEFERRED, outcome))
        return Explanation(decisions + self._explain_trace(outcome, arguments.tensors))

    def _explain_trace(self, trace: Trace, tensors: list[Tensor]) -> list[Decision]:
        inputs = trace.inputs(tensors)
        place = trace.place_of_call(tensors)
        if not is_transformed(inputs):
            return list(trace.compiled.explain(inputs, place).decisions)
        if (obstacle := trace.obstacle_under_transform(inputs)) is not None:
            return self._untraced(CallMode.EAGER, obstacle)
        inside = trace.compiled.explain(inputs, place).decisions
        return [self._mode(CallMode.TRANSFORMED)._replace(inside=inside)]

    def _untraced(self, mode: CallMode, obstacle: Decision) -> list[Decision]:
        line = obstacle.line or definition_line(self.dygraph_function)
        return [self._mode(mode), obstacle._replace(line=line)]

    def _mode(self, mode: CallMode) -> Decision:
        return mode.about(function=name_of(self.dygraph_function))

    def _bind(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[CallArguments, OpenShapes]:
        """Apply `input_spec` and `static_argnums` to a call's arguments."""
        if self.input_spec is None and not self._static_argnums:
            return CallArguments(args, kwargs), {}
        args = list(args)
        kwargs = dict(kwargs)
        while len(args) < len(self._names) and self._names[len(args)] in kwargs:
            args.append(kwargs.pop(self._names[len(args)]))
        open_shapes: OpenShapes = {}
        first = int(self._names[:1] == ["self"])
        for k, spec in enumerate((self.input_spec or ())[: len(args) - first], first):
            parameter = self._names[k] if k < len(self._names) else k
            name = f"Argument {parameter} of {name_of(self.dygraph_function)}"
            args[k] = conform(spec, args[k], name, open_shapes)
        for k in {k + len(args) if k < 0 else k for k in self._static_argnums}:
            if 0 <= k < len(args):
                args[k] = StaticArgument(args[k])
        return CallArguments(args, kwargs), open_shapes

    def _attempt(
        self, arguments: CallArguments, open_shapes: OpenShapes
    ) -> tuple[Attempt, Journal | None]:
        """Find an attempt that holds for this call, or make one. A new trace has its journal."""
        key = arguments.open_key(open_shapes) if open_shapes else arguments.key
        signature = (key, is_grad_enabled(), prim.is_static_enabled(), dtype_or_default())
        cache = self._cache
        if attempt := cache.find(signature, arguments.tensors):
            return attempt, None
        with self._lock:
            # Another thread may have traced it meanwhile.
            if attempt := cache.find(signature, arguments.tensors):
                return attempt, None
            if earlier := cache.attempts(signature):
                cause = earlier[0].mismatch(arguments.tensors)
            else:
                cause = self._difference_from_latest(signature)
            journal = None
            if (attempt := cache.begin_storm(signature, cause)) is None:
                attempt, journal = self._trace(arguments, open_shapes, cause)
                self._latest_signature = signature
                cache.add(signature, attempt)
            if not open_shapes and isinstance(obstacle := attempt.outcome, Decision):
                assert isinstance(obstacle.reason, TraceObstacle)
                if not obstacle.reason.may_pass:
                    self._warn_once("deferred", f"runs deferred. {obstacle}.", stacklevel=4)
            return attempt, journal

    def _trace(
        self, arguments: CallArguments, open_shapes: OpenShapes, cause: str | None
    ) -> tuple[Attempt, Journal | None]:
        refunds: list[Callable[[], None]] = []
        cause_token = RETRACE_CAUSE.set(cause)
        refunds_token = ON_WARM_UP.set(refunds)
        try:
            full_graph = self._full_graph and not open_shapes
            attempt, journal = try_tracing(
                self.dygraph_function, arguments, open_shapes, full_graph
            )
        finally:
            ON_WARM_UP.reset(refunds_token)
            RETRACE_CAUSE.reset(cause_token)
        if getattr(attempt.outcome, "reason", None) is TraceObstacle.FILLS_CACHE:
            for refund in refunds:
                refund()
        return attempt, journal

    def _difference_from_latest(self, signature: tuple[Any, ...]) -> str | None:
        latest = self._latest_signature
        if latest is None:
            return None
        if latest[0] == signature[0]:
            return "the gradient mode, the prim switch or the default dtype changed"
        return describe_change(latest[0], signature[0], self._names)

    def _warn_once(self, topic: str, message: str, stacklevel: int) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(
                f"to_static: {name_of(self.dygraph_function)} {message}", stacklevel=stacklevel
            )

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """Pickle a decorated function by name, like any other. Traces never travel."""
        function = self.dygraph_function
        if getattr(inspect.getmodule(function), name_of(function), None) is self:
            return name_of(function)
        return StaticFunction, (function, self.input_spec, self._static_argnums, self._full_graph)

    def __deepcopy__(self, memo: dict[int, Any]) -> StaticFunction:
        function = copy.deepcopy(self.dygraph_function, memo)
        return StaticFunction(function, self.input_spec, self._static_argnums, self._full_graph)


class _Method:
    """A compiled method, bound to its object."""

    def __init__(self, function: StaticFunction, instance: Any) -> None:
        self.__func__ = function
        self.__self__ = instance
        self.input_spec = function.input_spec

    @property
    def dygraph_function(self) -> Callable[..., Any]:
        return MethodType(self.__func__.dygraph_function, self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        return self.__func__.explain(self.__self__, *args, **kwargs)


def latest_input_spec(function: Any, open_batch: bool) -> list[Any] | None:
    """Describe the arguments that a compiled function or layer was last traced for, if it was."""
    forward = getattr(function, "forward", function)
    is_method = isinstance(forward, _Method)
    compiled = forward.__func__ if is_method else forward
    if not isinstance(compiled, StaticFunction) or compiled._latest_signature is None:
        return None
    args, kwargs = specs_of(compiled._latest_signature[0], open_batch)
    args += [
        kwargs.pop(name) for name in takewhile(kwargs.__contains__, compiled._names[len(args) :])
    ]
    return None if kwargs else args[is_method:]


def to_static(
    function: Any = None,
    input_spec: Sequence[Any] | None = None,
    build_strategy: Any = None,
    backend: str | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    full_graph: bool = False,
) -> Any:
    """Compile a function, a method or a Layer's `forward`. It also serves as a decorator.

    The function may be a whole training step. Tensors and NumPy arrays among its arguments are
    inputs, and other values are part of the trace. It is traced again when a shape, or any Python
    value that it read, has changed.

    Args:
        function: What to compile. A Layer is changed in place, and returned.
        input_spec: An `InputSpec` for each argument. One trace serves every size that is None.
        build_strategy, backend: Accepted for Paddle's sake. They have no effect.
        static_argnums: The positions of arguments that are part of the trace as a whole.
        full_graph: Whether it is an error if Python needs a tensor's value. Otherwise such a
            function runs under `auto_compile`, with a warning.

    Returns:
        The compiled function. Its `explain(*args)` says what the compiler makes of a call. For a
        Layer, that is `layer.forward.explain`.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> sgd = fw.optimizer.SGD(0.25, parameters=[w])
        >>> @fw.jit.to_static
        ... def step(target):
        ...     loss = (w - target) ** 2
        ...     loss.backward()
        ...     sgd.step()
        ...     sgd.clear_grad()
        ...     return loss
        >>> [step(fw.to_tensor(5.0)).item() for _ in range(3)]
        [16.0, 4.0, 1.0]
    """
    if function is None:
        return functools.partial(
            to_static, input_spec=input_spec, static_argnums=static_argnums, full_graph=full_graph
        )
    if not callable(function):
        raise TypeError(
            f"to_static: expected a function or a Layer, not a {type(function).__name__}."
        )
    if input_spec is not None and not isinstance(input_spec, list | tuple):
        raise TypeError(
            "to_static: input_spec must be a list, with an entry for each argument, "
            f"not {input_spec!r}."
        )
    if hasattr(function, "forward") and hasattr(function, "parameters"):
        function.forward = to_static(
            function.forward, input_spec, static_argnums=static_argnums, full_graph=full_graph
        )
        return function
    if isinstance(function, StaticFunction | _Method):
        input_spec = input_spec or function.input_spec
        function = function.dygraph_function
    return StaticFunction(function, input_spec, static_argnums, full_graph)


def not_to_static(func: Callable[..., Any] | None = None) -> Any:
    """Return `func` unchanged. Paddle uses it to protect source, and tracing rewrites none."""
    return not_to_static if func is None else func


def ignore_module(modules: Sequence[Any]) -> None:
    """Do nothing. Paddle uses it to protect the modules' source, and tracing rewrites none."""


def enable_to_static(enable_to_static_bool: bool) -> None:
    """Turn compiling on or off for this thread. While it is off, compiled functions run eagerly."""
    RUN_EAGERLY.set(not enable_to_static_bool)


def _renew_locks() -> None:
    # A thread that was tracing when the process forked is not there to release its lock.
    for function in _functions:
        function._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
