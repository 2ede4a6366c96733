"""Per-thread settings and facts that test doubles build on."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# While true, every compiled function is simply called.
RUN_EAGERLY: ContextVar[bool] = ContextVar("run_eagerly", default=False)

# While a function is traced again: what differs from the call before, as a phrase.
RETRACE_CAUSE: ContextVar[str | None] = ContextVar("retrace_cause", default=None)

# A function compiled while these are set passes itself and its arguments to each, on every call.
CALL_OBSERVERS: ContextVar[tuple[Callable[..., Any], ...]] = ContextVar(
    "call_observers", default=()
)

# While a function is traced: what to call if this trace turns out only to have filled a cache.
ON_WARM_UP: ContextVar[list[Callable[[], None]] | None] = ContextVar("on_warm_up", default=None)
