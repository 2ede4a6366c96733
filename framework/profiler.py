"""Where the time goes: by op in eager code, and by kernel in compiled code."""

import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from time import perf_counter_ns
from types import TracebackType
from typing import NamedTuple, Self, TypeVar

from framework.compiler import timeline
from prim.observers import OBSERVERS, Activity, Observer

__all__ = ["Event", "Profiler", "RecordEvent", "Total"]

T = TypeVar("T")

_SORT_KEYS = ("self_ms", "total_ms", "calls")
_NAME_WIDTH = 72
_HEADER = "   self ms  share   total ms   calls    us/call  kind    name"
_SWITCH = threading.Lock()


class Event(NamedTuple):
    """One timed call. `category` is "op", "kernel", "compile" or "user"."""

    category: str
    name: str
    start_ns: int
    end_ns: int
    thread: int


class Total(NamedTuple):
    """All the calls of one name. `self_ms` leaves out the events that ran inside them."""

    category: str
    name: str
    calls: int
    self_ms: float
    total_ms: float


class _Timer(Observer):
    """Times the kernels of every thread, and hands each event to `record`."""

    def __init__(self, record: Callable[[Event], None]) -> None:
        self._record = record

    def around(self, activity: Activity, compute: Callable[[], T]) -> T:
        if activity.kind != "kernel":
            return compute()
        start = perf_counter_ns()
        try:
            return compute()
        finally:
            self.on_span("op", activity.name, start, perf_counter_ns())

    def on_span(self, category: str, name: str, start_ns: int, end_ns: int) -> None:
        self._record(Event(category, name, start_ns, end_ns, threading.get_native_id()))


class Profiler:
    """Records what every thread runs between `start` and `stop`, or within a `with` block."""

    _timer: _Timer | None = None

    def __init__(self) -> None:
        self.events: list[Event] = []

    def start(self) -> None:
        """Begin recording. Events from an earlier `start` are kept."""
        with _SWITCH:
            if self._timer is not None:
                raise RuntimeError("Profiler.start: this profiler is already running.")
            self._timer = _Timer(lambda event: self.events.append(event))
            OBSERVERS.append(self._timer)

    def stop(self) -> None:
        """Stop recording."""
        with _SWITCH:
            if self._timer is None:
                raise RuntimeError("Profiler.stop: this profiler is not running.")
            OBSERVERS.remove(self._timer)
            self._timer = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop()

    def totals(self, sorted_by: str = "self_ms") -> list[Total]:
        """Add up the events of each name, largest first by "self_ms", "total_ms" or "calls"."""
        if sorted_by not in _SORT_KEYS:
            raise ValueError(
                f"sorted_by must be one of {', '.join(_SORT_KEYS)}, but it is {sorted_by!r}."
            )
        calls: Counter[tuple[str, str]] = Counter()
        self_ns: Counter[tuple[str, str]] = Counter()
        total_ns: Counter[tuple[str, str]] = Counter()
        for event, parent in _with_parents(self.events):
            key = event.category, event.name
            duration = event.end_ns - event.start_ns
            calls[key] += 1
            self_ns[key] += duration
            total_ns[key] += duration
            if parent is not None:
                self_ns[parent.category, parent.name] -= duration
        totals = [Total(*key, calls[key], self_ns[key] / 1e6, total_ns[key] / 1e6) for key in calls]
        return sorted(totals, key=attrgetter(sorted_by), reverse=True)

    def table(self, sorted_by: str = "self_ms", limit: int | None = 30) -> str:
        """Format the first `limit` totals as text."""
        totals = self.totals(sorted_by)
        whole_ms = sum(total.self_ms for total in totals) or 1.0
        shown = totals[:limit]
        lines = [_HEADER, *(_row(total, whole_ms) for total in shown)]
        if len(totals) > len(shown):
            lines.append(f"and {len(totals) - len(shown)} more")
        return "\n".join(lines)

    def summary(self, sorted_by: str = "self_ms", limit: int | None = 30) -> None:
        """Print the table."""
        print(self.table(sorted_by, limit))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which chrome://tracing and Perfetto open."""
        origin = min((event.start_ns for event in self.events), default=0)
        process = os.getpid()
        events = [
            {"cat": category, "name": name, "ph": "X", "pid": process, "tid": thread}
            | {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            for category, name, start, end, thread in self.events
        ]
        trace = {"traceEvents": events, "displayTimeUnit": "ms"}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")


class RecordEvent(timeline.Span):
    """Times a `with` block of your own code, or from `begin` to `end`, under a name."""

    def __init__(self, name: str) -> None:
        super().__init__("user", name)


def _with_parents(events: list[Event]) -> Iterator[tuple[Event, Event | None]]:
    """Pair each event with the innermost one of its thread that encloses it."""
    enclosing: list[Event] = []
    for event in sorted(events, key=lambda event: (event.thread, event.start_ns, -event.end_ns)):
        while enclosing and (
            enclosing[-1].thread != event.thread or enclosing[-1].end_ns < event.end_ns
        ):
            enclosing.pop()
        yield event, enclosing[-1] if enclosing else None
        enclosing.append(event)


def _row(total: Total, whole_ms: float) -> str:
    category, name, calls, self_ms, total_ms = total
    if len(name) > _NAME_WIDTH:
        name = name[: _NAME_WIDTH - 3] + "..."
    times = f"{self_ms:10.3f} {self_ms / whole_ms:6.1%} {total_ms:10.3f}"
    return f"{times} {calls:7} {1e3 * total_ms / calls:10.1f}  {category:<7} {name}"
