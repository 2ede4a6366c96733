"""Has a frame's trace function called before each instruction, with the event "opcode".

In Python 3.11, `f_trace_opcodes` does that. Later versions keep the request with the code object,
and drop it when a profiler starts or another thread runs that code. They get the events from
`sys.monitoring`, where we hold a tool's number only for as long as something is traced.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, TypeAlias

TraceFunction: TypeAlias = Callable[[FrameType, str, Any], Any]

# The numbers that Python sets aside for debuggers, coverage and profilers come last.
_TOOLS = (3, 4, 5, 2, 1, 0)

_monitoring: Any = getattr(sys, "monitoring", None)
_lock = threading.RLock()
_listeners: list[TraceFunction] = []
# By identity, since code objects that compare equal are monitored apart.
_monitored: dict[int, CodeType] = {}
_tool: int | None = None

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@contextmanager
def listening(listener: TraceFunction) -> Iterator[None]:
    """Within a block, let `listener` get the instructions of the frames whose `f_trace` it is."""
    try:
        with _lock:
            _listeners.append(listener)
            if _monitoring and _tool is None:
                _take_tool()
        yield
    finally:
        with _lock:
            _listeners[:] = [other for other in _listeners if other != listener]
            if not _listeners and _tool is not None:
                _free_tool()


def report_instructions(frame: FrameType) -> None:
    """Ask for a frame's instructions. None come if other tools have taken every number."""
    if _monitoring is None:
        frame.f_trace_opcodes = True
    elif _tool is not None:
        _monitored[id(frame.f_code)] = frame.f_code
        _monitoring.set_local_events(_tool, frame.f_code, _monitoring.events.INSTRUCTION)


def _take_tool() -> None:
    global _tool
    free = next((tool for tool in _TOOLS if _monitoring.get_tool(tool) is None), None)
    if free is not None:
        _monitoring.use_tool_id(free, "primgrad")
        _monitoring.register_callback(free, _monitoring.events.INSTRUCTION, _on_instruction)
        _tool = free


def _free_tool() -> None:
    global _tool
    while _monitored:
        _monitoring.set_local_events(_tool, _monitored.popitem()[1], 0)
    held = _tool
    _tool = None
    _monitoring.register_callback(held, _monitoring.events.INSTRUCTION, None)
    _monitoring.free_tool_id(held)


def _on_instruction(code: CodeType, offset: int) -> None:
    frame = sys._getframe(1)
    # The events come from every thread that runs the code.
    if frame.f_trace is not None and frame.f_trace in _listeners:
        frame.f_trace(frame, "opcode", None)
