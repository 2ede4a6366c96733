"""Switches the tape off and on, for one thread."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from framework.core.taped import CURRENT_TAPE, PAUSED_UP_TO


def is_grad_enabled() -> bool:
    """Tell whether ops on tensors that need a gradient are recorded."""
    return PAUSED_UP_TO.get() < CURRENT_TAPE.get()


class _GradMode:
    """A context manager and a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._outer: list[int] = []

    def __enter__(self) -> None:
        self._outer.append(PAUSED_UP_TO.get())
        PAUSED_UP_TO.set(0 if self._enabled else CURRENT_TAPE.get())

    def __exit__(self, *_: object) -> None:
        PAUSED_UP_TO.set(self._outer.pop())

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            with _GradMode(self._enabled):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def resumed_in_mode(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The body runs when it is resumed. In between, the consumer keeps its own mode.
            generator = function(*args, **kwargs)
            resume = generator.send
            sent: Any = None
            while True:
                try:
                    with _GradMode(self._enabled):
                        item = resume(sent)
                except StopIteration as finished:
                    return finished.value
                try:
                    sent = yield item
                    resume = generator.send
                except BaseException as error:
                    sent = error
                    resume = generator.throw

        return resumed_in_mode if inspect.isgeneratorfunction(function) else in_mode


def no_grad(func: Callable[..., Any] | None = None) -> Any:
    """Record nothing inside a block or a decorated function: every result is a constant."""
    return _GradMode(False) if func is None else _GradMode(False)(func)


def enable_grad() -> _GradMode:
    """Record again inside a block or a decorated function, even under `no_grad`."""
    return _GradMode(True)


class set_grad_enabled(_GradMode):
    """Switch recording at once. As a context manager, switch it back at the end of the block."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        if not self._outer:
            super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.__exit__()
        return super().__call__(function)
