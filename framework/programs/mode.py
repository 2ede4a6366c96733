"""Static mode: which Programs this thread's ops go to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from framework.core.program import current_program
from framework.programs.program import Program
from prim.operand import RECORDER, recording
from prim.value import Value

# The main Program and the startup one.
_PROCESS_DEFAULTS = Program(), Program()
_defaults: ContextVar[tuple[Program, Program]] = ContextVar(
    "default_programs", default=_PROCESS_DEFAULTS
)


def default_main_program() -> Program:
    """Return the Program that ops are added to in static mode."""
    return _defaults.get()[0]


def default_startup_program() -> Program:
    """Return the Program that initialises the parameters made in static mode."""
    return _defaults.get()[1]


def enable_static() -> None:
    """Add this thread's ops to the default main Program from now on, instead of running them."""
    RECORDER.set(default_main_program())


def disable_static(place: object = None) -> None:
    """Go back to running this thread's ops at once."""
    RECORDER.set(None)


def in_dynamic_mode() -> bool:
    """Say whether ops run at once: not in static mode, nor while `to_static` traces."""
    return RECORDER.get() is None


@contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default Programs for a block, which runs in static mode."""
    if startup_program is None:
        startup_program = default_startup_program()
    for program in (main_program, startup_program):
        if not isinstance(program, Program):
            raise TypeError(
                f"program_guard: expected a fw.static.Program, got a {type(program).__name__}."
            )
    token = _defaults.set((main_program, startup_program))
    try:
        with recording(main_program):
            yield
    finally:
        _defaults.reset(token)


def static_program() -> Program | None:
    """Return the static Program being built, also from inside a branch or a loop of it."""
    program = current_program()
    while program is not None and not isinstance(program, Program):
        program = program.parent
    return program


def training_flag() -> Value | Literal[True]:
    """Return True, or in a static Program a value that `clone(for_test=True)` turns to False."""
    program = static_program()
    return True if program is None else program.training_flag().value
