"""`to_static`, and the function that it returns."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

import numpy as np

import prim
from framework.core.conversion import dtype_or_default
from framework.core.levels import innermost
from framework.core.lru_cache import LRUCache
from framework.dygraph import is_grad_enabled
from framework.jit.signature import Arguments, Static, conform, describe_change
from framework.jit.switches import CALL_OBSERVERS, RETRACE_CAUSE, RUN_EAGERLY
from framework.jit.tracing import Attempt, OpenShapes, attempt, name_of
from framework.static.inputs import positional_names
from prim.operand import RECORDER

# Kinds of call that a function remembers, and traces of each kind that differ in what they read.
SIGNATURES_KEPT, VARIANTS_KEPT = 64, 8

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
        self.dygraph_function, self.input_spec, self._full_graph = function, input_spec, full_graph
        self._static = (
            (static_argnums,) if isinstance(static_argnums, int) else tuple(static_argnums)
        )
        if not all(isinstance(position, int) for position in self._static):
            raise TypeError(
                f"to_static: static_argnums takes positions of arguments, not {static_argnums!r}."
            )
        self._names = positional_names(function)
        self._observers = CALL_OBSERVERS.get()
        self._attempts: LRUCache[Hashable, tuple[Attempt, ...]] = LRUCache(SIGNATURES_KEPT)
        self._latest: tuple[Any, ...] | None = None
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        _functions.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for observer in self._observers:
            observer(self, *args, **kwargs)
        if RECORDER.get() is not None:
            return self.dygraph_function(*args, **kwargs)
        arguments, shapes = self._arguments(args, kwargs)
        if not RUN_EAGERLY.get():
            trace = self._attempt_for(arguments, shapes).trace
            if trace is not None and (result := trace.run(arguments.tensors)) is not NotImplemented:
                return result
        is_converted = arguments.converted or self.input_spec
        positional, named = arguments.rebuilt(arguments.tensors) if is_converted else (args, kwargs)
        return self.dygraph_function(*positional, **named)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """How a call with these arguments runs, and why. It changes no tensor."""
        arguments, shapes = self._arguments(args, kwargs)
        found = self._attempt_for(arguments, shapes)
        if found.trace is None:
            return f"{name_of(self.dygraph_function)} runs eagerly: {found.obstacle}"
        arrays = [np.asarray(innermost(value)) for value in found.trace.inputs(arguments.tensors)]
        return found.trace.callee.executable.explain(arrays)

    def _arguments(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Arguments, OpenShapes]:
        if self.input_spec is None and not self._static:
            return Arguments(args, kwargs), {}
        args, kwargs = list(args), dict(kwargs)
        while len(args) < len(self._names) and self._names[len(args)] in kwargs:
            args.append(kwargs.pop(self._names[len(args)]))
        first, shapes = int(self._names[:1] == ["self"]), {}  # type: ignore[var-annotated]
        for k, spec in enumerate((self.input_spec or ())[: len(args) - first], first):
            name = f"Argument {self._names[k] if k < len(self._names) else k} of {name_of(self.dygraph_function)}"
            args[k] = conform(spec, args[k], name, shapes)
        for k in {k + len(args) if k < 0 else k for k in self._static}.intersection(
            range(len(args))
        ):
            args[k] = Static(args[k])
        return Arguments(args, kwargs), shapes

    def _attempt_for(self, arguments: Arguments, shapes: OpenShapes) -> Attempt:
        if shapes:
            exact = arguments.key
            arguments.leave_open(shapes)
            found = self._find(arguments, shapes, provisional=True)
            if found.trace is not None:
                return found
            arguments.key = exact  # The function needs the sizes, so it is traced for each.
        return self._find(arguments, {}, provisional=False)

    def _find(self, arguments: Arguments, shapes: OpenShapes, provisional: bool) -> Attempt:
        key = (arguments.key, is_grad_enabled(), prim.is_static_enabled(), dtype_or_default())
        for known in self._attempts.get(key) or ():
            if known.mismatch(arguments.tensors) is None:
                return known
        with self._lock:
            earlier = self._attempts.get(key) or ()
            causes = [known.mismatch(arguments.tensors) for known in earlier]
            if None in causes:
                return earlier[causes.index(None)]
            cause = causes[0] if causes else self._difference_from_latest(key)
            token = RETRACE_CAUSE.set(cause)
            try:
                found = attempt(
                    self.dygraph_function, arguments, shapes, self._full_graph and not provisional
                )
            finally:
                RETRACE_CAUSE.reset(token)
            self._latest = key
            self._attempts.put(key, (found, *earlier[: VARIANTS_KEPT - 1]))
            if found.trace is None and not provisional:
                self._warn_once(found.obstacle, f"runs eagerly. {found.obstacle}.")
            elif len(earlier) == VARIANTS_KEPT:
                self._warn_once(
                    "retraces", f"is traced again and again: {cause}. Hold what varies in a tensor."
                )
            return found

    def _difference_from_latest(self, key: tuple[Any, ...]) -> str | None:
        if self._latest is None:
            return None
        if self._latest[0] == key[0]:
            return "the gradient mode, the prim switch or the default dtype changed"
        return describe_change(self._latest[0], key[0], self._names)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"to_static: {name_of(self.dygraph_function)} {message}", stacklevel=5)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is pickled by name, like any other. Traces never travel."""
        if (
            getattr(inspect.getmodule(self.dygraph_function), name_of(self.dygraph_function), None)
            is self
        ):
            return name_of(self.dygraph_function)
        return StaticFunction, (
            self.dygraph_function,
            self.input_spec,
            self._static,
            self._full_graph,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> StaticFunction:
        function = copy.deepcopy(self.dygraph_function, memo)
        return StaticFunction(function, self.input_spec, self._static, self._full_graph)


class _Method:
    """A compiled method, bound to its object."""

    def __init__(self, function: StaticFunction, instance: Any) -> None:
        self.__func__, self.__self__, self.input_spec = function, instance, function.input_spec

    @property
    def dygraph_function(self) -> Callable[..., Any]:
        return MethodType(self.__func__.dygraph_function, self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        return self.__func__.explain(self.__self__, *args, **kwargs)


def to_static(
    function: Any = None,
    input_spec: Sequence[Any] | None = None,
    build_strategy: Any = None,
    backend: str | None = None,
    *,
    static_argnums: int | Sequence[int] = (),
    full_graph: bool = False,
) -> Any:
    """Compile a function, a method or a Layer's `forward`. It can be used as a decorator, with or without options.

    The function may be a whole training step. Tensors and NumPy arrays among the arguments are
    inputs; other values, and whole arguments at `static_argnums`, are part of the trace. One trace
    serves every size that `input_spec` leaves None. If Python needs a tensor's value, the function
    runs eagerly with a warning, or raises under `full_graph`. `build_strategy` and `backend` are
    accepted for Paddle's sake and have no effect.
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
            f"to_static: input_spec must be a list, with an entry for each argument, not {input_spec!r}."
        )
    if hasattr(function, "forward") and hasattr(function, "parameters"):
        function.forward = to_static(
            function.forward, input_spec, static_argnums=static_argnums, full_graph=full_graph
        )
        return function
    if isinstance(function, StaticFunction | _Method):
        function, input_spec = function.dygraph_function, input_spec or function.input_spec
    return StaticFunction(function, input_spec, static_argnums, full_graph)


def not_to_static(func: Callable[..., Any] | None = None) -> Any:
    """Paddle's mark for a function whose source must not be rewritten. Tracing rewrites none, so it changes nothing."""
    return not_to_static if func is None else func


def enable_to_static(enable_to_static_bool: bool) -> None:
    """With False, compiled functions run eagerly in this thread until it is called with True."""
    RUN_EAGERLY.set(not enable_to_static_bool)


def _renew_locks() -> None:
    """A thread that was tracing when the process forked is not there to release its lock."""
    for function in _functions:
        function._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
