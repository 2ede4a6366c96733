"""Follows a traced function, instruction by instruction, to learn which Python values it reads."""

from __future__ import annotations

import dis
import gc
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

from framework.jit.accesses import accesses
from framework.jit.instructions import listening, report_instructions
from framework.jit.provenance import is_library
from framework.jit.reads import ReadLog
from prim.errors import NotConcreteError

# Built-in layers keep their settings in attributes, as users' own do.
_LAYERS = "framework.nn"
# An optimizer reads its scheduler afresh on every call, but a rate that the user's code asks for
# is a Python value.
_SCHEDULERS = "framework.optimizer.lr"
_PROBE = compile("lambda: settings['rate']", "<probe>", "eval").co_consts[0]


class Watcher:
    """Runs a function under `sys.settrace`, and enters what it reads in `reads`."""

    def __init__(self) -> None:
        self.reads = ReadLog()
        # A `NotConcreteError` that the function caught. It then went on as no real call would.
        self.caught: NotConcreteError | None = None
        self._unwinding: dict[int, NotConcreteError] = {}
        self._is_in_cleanup = False
        # Library code that is never watched, by id. Nearly every call is to some.
        self._ignored: dict[int, CodeType] = {}

    def call(self, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Call the function, and watch it."""
        self.reads.begin(function, (*args, *kwargs.values()))
        debugger = sys.gettrace()
        with listening(self._on_instruction):
            sys.settrace(self._on_call)
            try:
                return function(*args, **kwargs)
            finally:
                if sys.gettrace() == self._on_call:
                    sys.settrace(debugger)

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if id(frame.f_code) in self._ignored or self._is_in_cleanup:
            return None
        if _is_cleanup(frame.f_code):
            self._is_in_cleanup = True
            return self._on_cleanup
        if not is_library(frame.f_globals):
            self.reads.enter(frame)
        elif not frame.f_globals["__name__"].startswith((_LAYERS, _SCHEDULERS)):
            self._ignored[id(frame.f_code)] = frame.f_code
            return None
        elif not self._is_watched_method(frame):
            return None
        frame.f_trace_lines = False
        report_instructions(frame)
        return self._on_instruction

    def _is_watched_method(self, frame: FrameType) -> bool:
        """Say whether this layer or scheduler reads attributes of `self` that must be guarded."""
        is_scheduler = frame.f_globals["__name__"] == _SCHEDULERS
        if is_scheduler and getattr(frame.f_back, "f_trace", None) != self._on_instruction:
            return False
        return "self" in frame.f_code.co_varnames[:1] + frame.f_code.co_freevars

    def _on_cleanup(self, frame: FrameType, event: str, _: Any) -> Any:
        self._is_in_cleanup = event != "return"
        return self._on_cleanup

    def _on_instruction(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "opcode":
            access = accesses(frame.f_code).get(frame.f_lasti)
            if access is not None:
                in_library = is_library(frame.f_globals)
                if access.name == "self" or not in_library:
                    self.reads.add(access, frame, in_library)
        elif event == "exception" and isinstance(argument[1], NotConcreteError):
            self._unwinding[id(frame)] = argument[1]
        elif event == "return":
            self.reads.meet(argument)
            error = self._unwinding.pop(id(frame), None)
            # The event also comes when an error ends the frame, but not at a RETURN instruction.
            if error and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
                self.caught = error
        return self._on_instruction


def can_watch() -> bool:
    """Say whether reads are seen.

    They are not at a debugger's prompt, nor in a Python whose bytecode we cannot follow.
    """
    watcher = Watcher()
    settings = {"rate": 1}
    watcher.call(FunctionType(_PROBE, {"settings": settings}), [], {})
    guards = watcher.reads.guards()
    settings["rate"] = 2
    return guards.changed() is not None


def _is_cleanup(code: CodeType) -> bool:
    """Say whether the garbage collector runs this code, and not the traced function."""
    return code.co_name == "__del__" or any(
        getattr(callback, "__code__", None) is code for callback in gc.callbacks
    )
