"""Calls a function of sizes, unless a plan made for other sizes is proved to give its result."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from framework.compiler.resizing.template import Template
from framework.compiler.resizing.traced import Recording, Tape

Result = TypeVar("Result")
# Runs the function on some inputs, those that vary traced on the tape, and makes a template.
Tracer: TypeAlias = Callable[[Tape, list[Any]], Template]

# There is a plan for each range of sizes, and for each size that equals some width.
_PLANS_KEPT = 64


class _Plan(NamedTuple):
    """What the function did with the inputs that it traced, and the others, by position."""

    recording: Recording
    fixed: dict[int, Any]
    template: Template

    def replay(self, inputs: Sequence[Any]) -> list[Any] | None:
        """Fill the tape's slots. Return None unless the function would take the same path."""
        if all(inputs[k] is value or _is_same(inputs[k], value) for k, value in self.fixed.items()):
            # Where the tape fails so does the function, which says why.
            with suppress(ArithmeticError, IndexError, ValueError):
                return self.recording.replay(inputs)
        return None


class Plans:
    """The plans for one function, the latest first. Threads may share them."""

    def __init__(self) -> None:
        self._plans: tuple[_Plan, ...] = ()
        self._is_traceable = True

    def result(
        self,
        inputs: Sequence[Any],
        varying: Container[int],
        trace: Tracer,
        call: Callable[[], Result],
    ) -> Result:
        """Give what `call()` would, from a plan that fits or from a new one."""
        for plan in self._plans:
            if (slots := plan.replay(inputs)) is not None:
                return cast(Result, self._use(plan, slots))
        if self._is_traceable:
            # Either the inputs are wrong, or some rule cannot take traced ones. Plain ones tell.
            with suppress(Exception):
                return cast(Result, self._use(*_make_plan(inputs, varying, trace)))
        result = call()
        self._is_traceable = False
        return result

    def _use(self, plan: _Plan, slots: Sequence[Any]) -> Any:
        others = [other for other in self._plans if other is not plan]
        self._plans = (plan, *others)[:_PLANS_KEPT]
        return plan.template(slots)


def _is_same(a: Any, b: Any) -> bool:
    """Compare two integers, or two arrays of one dtype bit for bit."""
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    return bool(a == b)


def _make_plan(
    inputs: Sequence[Any], varying: Container[int], trace: Tracer
) -> tuple[_Plan, Sequence[Any]]:
    """Return a plan, and its slots for these inputs."""
    tape = Tape(inputs)
    fixed = {k: value for k, value in enumerate(inputs) if k not in varying}
    stand_ins = [fixed[k] if k in fixed else tape.traced(k) for k in range(len(inputs))]
    try:
        template = trace(tape, stand_ins)
    finally:
        recording = tape.close()
    return _Plan(recording, fixed, template), tape.values
