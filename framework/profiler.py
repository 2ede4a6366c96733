"""Where the time goes: by op in eager code, and by kernel in compiled code."""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

from framework.compiler import timeline
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value

__all__ = ["Event", "Profiler", "RecordEvent", "Total"]

_SORT_KEYS = ("self_ms", "total_ms", "calls")
_NAME_WIDTH = 72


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


_untimed_run = Op.run
_switch = threading.Lock()


def _timed_run(self: Op, arrays: Sequence[Value], attrs: Attrs) -> Value:
    with timeline.Span("op", self.name):
        return _untimed_run(self, arrays, attrs)


class Profiler:
    """Records what every thread runs between `start` and `stop`, or within a `with` block."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def start(self) -> None:
        """Begin recording. Events from an earlier `start` are kept."""
        with _switch:
            if self._record in timeline.LISTENERS:
                raise RuntimeError("Profiler.start: this profiler is already running.")
            timeline.LISTENERS.append(self._record)
            # Swapping the method, not testing a flag in it, is what makes the profiler free when off.
            Op.run = _timed_run  # type: ignore[method-assign]

    def stop(self) -> None:
        """Stop recording."""
        with _switch:
            if self._record not in timeline.LISTENERS:
                raise RuntimeError("Profiler.stop: this profiler is not running.")
            timeline.LISTENERS.remove(self._record)
            if not timeline.LISTENERS:
                Op.run = _untimed_run  # type: ignore[method-assign]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.stop()

    def totals(self, sorted_by: str = "self_ms") -> list[Total]:
        """A total for each name, largest first by "self_ms", "total_ms" or "calls"."""
        if sorted_by not in _SORT_KEYS:
            raise ValueError(
                f"sorted_by must be one of {', '.join(_SORT_KEYS)}, but it is {sorted_by!r}."
            )
        sums: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        enclosing: list[Event] = []
        for event in sorted(
            self.events, key=lambda event: (event.thread, event.start_ns, -event.end_ns)
        ):
            while enclosing and (
                enclosing[-1].thread != event.thread or enclosing[-1].end_ns < event.end_ns
            ):
                enclosing.pop()
            duration, (calls, own, total) = event.end_ns - event.start_ns, sums[event[:2]]
            sums[event[:2]] = [calls + 1, own + duration, total + duration]
            if enclosing:
                sums[enclosing[-1][:2]][1] -= duration
            enclosing.append(event)
        totals = [
            Total(*key, calls, own / 1e6, total / 1e6) for key, (calls, own, total) in sums.items()
        ]
        return sorted(totals, key=lambda total: getattr(total, sorted_by), reverse=True)

    def table(self, sorted_by: str = "self_ms", limit: int | None = 30) -> str:
        """The first `limit` totals, as text."""
        totals = self.totals(sorted_by)
        whole, shown = sum(total.self_ms for total in totals) or 1.0, totals[:limit]
        lines = [
            f"{'self ms':>10} {'share':>6} {'total ms':>10} {'calls':>7} {'us/call':>10}  {'kind':<7} name"
        ]
        for category, name, calls, own, total in shown:
            brief = name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
            figures = f"{own:10.3f} {own / whole:6.1%} {total:10.3f} {calls:7} {1e3 * total / calls:10.1f}"
            lines.append(f"{figures}  {category:<7} {brief}")
        if len(totals) > len(shown):
            lines.append(f"and {len(totals) - len(shown)} more")
        return "\n".join(lines)

    def summary(self, sorted_by: str = "self_ms", limit: int | None = 30) -> None:
        """Print the table."""
        print(self.table(sorted_by, limit))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which chrome://tracing and Perfetto open."""
        origin, process = min((event.start_ns for event in self.events), default=0), os.getpid()
        events = [
            {"cat": category, "name": name, "ph": "X", "pid": process, "tid": thread}
            | {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            for category, name, start, end, thread in self.events
        ]
        Path(path).write_text(
            json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8"
        )

    def _record(self, category: str, name: str, start: int, end: int) -> None:
        self.events.append(Event(category, name, start, end, threading.get_native_id()))


class RecordEvent(timeline.Span):
    """Times a `with` block of your own code, or from `begin` to `end`, under a name."""

    def __init__(self, name: str) -> None:
        super().__init__("user", name)
