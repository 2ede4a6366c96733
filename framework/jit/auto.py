"""`auto_compile`: eager code at compiled speed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from framework.compiler.decisions import Explanation
from framework.core.lazy import DEFERRER
from framework.core.lru_cache import LRUCache
from framework.deferred.budget import Budget
from framework.deferred.deferrer import Deferrer
from framework.deferred.runner import Runner
from prim.errors import user_line

# By the line that makes the block, which may do so anew for every step.
_BUDGETS: LRUCache[str, Budget] = LRUCache(64)
# What `DEFERRER` goes back to at the end of each block that this thread is in.
_OUTER: ContextVar[tuple[Deferrer | None, ...]] = ContextVar("outer_deferrers", default=())


class AutoCompile:
    """What `auto_compile` returns. It may be entered many times, and by several threads."""

    def __init__(self, budget: Budget | None = None, *, warns: bool = True) -> None:
        self._runner = Runner(budget or Budget(), warns)

    def __enter__(self) -> AutoCompile:
        _OUTER.set((*_OUTER.get(), DEFERRER.get()))
        DEFERRER.set(Deferrer(self._runner))
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        deferrer = DEFERRER.get()
        *outer, enclosing = _OUTER.get()
        DEFERRER.set(enclosing)
        _OUTER.set(tuple(outer))
        if deferrer is not None:
            deferrer.close(finish=error is None)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def deferred(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        vars(deferred)["report"] = self.report
        return deferred

    def report(self) -> Explanation:
        """Say which graphs were compiled and how, and how often and where a run came early."""
        return self._runner.report()

    def __str__(self) -> str:
        return str(self.report())


def call_step(block: AutoCompile, function: Callable[..., Any], *args: Any) -> Any:
    """Call, in `block`, a function whose calls are alike. In a rest, its ops meet no deferrer."""
    budget = block._runner.budget
    if budget.rests_through_step():
        return function(*args)
    rest = budget.rest
    with block:
        result = function(*args)
    budget.step_began_at(rest)
    return result


def auto_compile(function: Callable[..., Any] | None = None) -> Any:
    """Compile eager code as it repeats, inside a block or a decorated function, in this thread.

    Python runs as always, so any program gives its eager results, to rounding. Only the arithmetic
    waits, until elements are read or an optimizer steps.

    Args:
        function: The function to decorate. Without one, the result is a context manager.

    Returns:
        The block or the decorated function. Its `report()` says what was compiled.

    Example:
        >>> w = fw.to_tensor(1.0, stop_gradient=False)
        >>> sgd = fw.optimizer.SGD(0.25, parameters=[w])
        >>> with fw.jit.auto_compile():
        ...     while (loss := (w - 5) ** 2) > 1e-4:  # Python may branch on values.
        ...         loss.backward()
        ...         sgd.step()
        ...         sgd.clear_grad()
        >>> w.item()
        4.9921875
    """
    if function is not None and not callable(function):
        raise TypeError(
            f"auto_compile: expected a function or no argument, not a {type(function).__name__}."
        )
    line = user_line()
    block = AutoCompile(_BUDGETS.get(line) or _BUDGETS.put(line, Budget()))
    return block if function is None else block(function)
