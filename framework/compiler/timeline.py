"""Timed blocks, which are reported to the observers."""

from time import perf_counter_ns
from typing import Self

from prim.observers import current_observers


class Span:
    """Reports how long a block took."""

    def __init__(self, category: str, name: str) -> None:
        self._category = category
        self._name = name
        self._start: int | None = None

    def begin(self) -> None:
        """Start the clock."""
        self._start = perf_counter_ns()

    def end(self) -> None:
        """Stop the clock, and report the time."""
        end = perf_counter_ns()
        start = self._start
        if start is None:
            raise RuntimeError(f"The event {self._name!r} was ended before it began.")
        self._start = None
        report(self._category, self._name, start, end)

    def __enter__(self) -> Self:
        self.begin()
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()


def report(category: str, name: str, start_ns: int, end_ns: int) -> None:
    """Tell the observers of a block that was timed."""
    for observer in current_observers():
        observer.on_span(category, name, start_ns, end_ns)
