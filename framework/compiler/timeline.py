"""Where timings are reported, for profilers to collect."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import Self

# Each is called with a category, a name, and the start and end in nanoseconds.
LISTENERS: list[Callable[[str, str, int, int], None]] = []


class Span:
    """Reports how long a block took."""

    def __init__(self, category: str, name: str) -> None:
        self._category, self._name = category, name
        self._start: int | None = None

    def begin(self) -> None:
        self._start = perf_counter_ns()

    def end(self) -> None:
        end, start, self._start = perf_counter_ns(), self._start, None
        if start is None:
            raise RuntimeError(f"The event {self._name!r} was ended before it began.")
        for listener in tuple(LISTENERS):
            listener(self._category, self._name, start, end)

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()
