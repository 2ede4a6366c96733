"""A limit on how often a function is traced."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

from framework.jit import StaticFunction
from framework.jit.switches import ON_WARM_UP, RETRACE_CAUSE
from framework.parallel.mapping import MappedFunction
from prim.operand import RECORDER

_traces: Counter[Hashable] = Counter()


def assert_max_traces(fn: Callable[..., Any] | int | None = None, n: int | None = None) -> Any:
    """Wrap `fn` to raise an `AssertionError`, with the cause, on more than `n` traces.

    It goes inside `to_static` or `pmap`, and also works as `@assert_max_traces(n=1)`. The count
    belongs to the code and to the place that wrapped it, so a function made anew in a loop is
    caught.
    """
    if isinstance(fn, int) and n is None:
        n = fn
        fn = None
    if not isinstance(n, int) or n < 0:
        raise ValueError(f"assert_max_traces: n must be an integer of at least 0, not {n!r}.")
    if fn is None:
        return functools.partial(assert_max_traces, n=n)
    if not callable(fn) or isinstance(getattr(fn, "__func__", fn), StaticFunction | MappedFunction):
        raise ValueError(
            "assert_max_traces wraps the plain function, as in to_static(assert_max_traces(f, "
            "n=1))."
        )
    function = fn
    limit = n
    key = (_code_of(fn), *_call_stack(sys._getframe(1)))

    @functools.wraps(function, updated=())
    def counted(*args: Any, **kwargs: Any) -> Any:
        if RECORDER.get() is not None:
            _traces[key] += 1
            if (refunds := ON_WARM_UP.get()) is not None:
                refunds.append(lambda: _traces.subtract([key]))
            if _traces[key] > limit:
                name = getattr(function, "__qualname__", type(function).__name__)
                if _traces[key] == 1:
                    cause = "it was called while compiling"
                else:
                    unknown = "it was compiled anew, or called again within one trace"
                    cause = RETRACE_CAUSE.get() or unknown
                raise AssertionError(
                    f"{name} was traced {_traces[key]} times, but the limit is {limit}: {cause}."
                )
        return function(*args, **kwargs)

    return counted


def clear_trace_counter() -> None:
    """Forget every count of `assert_max_traces`."""
    _traces.clear()


def _code_of(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _call_stack(frame: FrameType | None) -> list[Hashable]:
    places: list[Hashable] = []
    while frame is not None:
        places.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return places
