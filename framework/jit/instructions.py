"""Has a frame's trace function called before each instruction, with the event "opcode".

In Python 3.11, `f_trace_opcodes` does that. Later versions keep the request with the code object,
and drop it when a profiler starts or another thread runs that code. They get the events from
`sys.monitoring`, where we hold a tool's number only for as long as something is traced.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

# The numbers that Python sets aside for debuggers, coverage and profilers come last.
_TOOLS = (3, 4, 5, 2, 1, 0)

_monitoring: Any = getattr(sys, "monitoring", None)
_lock = threading.RLock()
_blocks: list[object] = []
# By identity, since code objects that compare equal are monitored apart.
_monitored: dict[int, CodeType] = {}
_tool: int | None = None

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class InstructionListener:
    """A trace function that gets the instructions of the frame whose `f_trace` it is."""

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        raise NotImplementedError


@contextmanager
def listening() -> Iterator[None]:
    """Within a block, let `report_instructions` take effect."""
    block = object()
    try:
        with _lock:
            _blocks.append(block)
            if _monitoring and _tool is None:
                _take_tool()
        yield
    finally:
        with _lock:
            _blocks[:] = [other for other in _blocks if other is not block]
            if not _blocks and _tool is not None:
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
    if isinstance(frame.f_trace, InstructionListener):
        frame.f_trace(frame, "opcode", None)
