"""Where a tensor's gradient accumulates, and the hooks that see it first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from prim.operand import RECORDER

if TYPE_CHECKING:
    from framework.core.tensor import Tensor


class Cleared(Enum):
    """A gradient that reads as zeros but costs nothing, and that optimizers skip."""

    CLEARED = "cleared"


CLEARED = Cleared.CLEARED


class RowGradient(NamedTuple):
    """The gradient of a table in which only some rows are non-zero. Repeated indices add up."""

    indices: Tensor
    rows: Tensor


Gradient: TypeAlias = "Tensor | RowGradient | Cleared | None"


class GradientSlot:
    """Shared by a tensor and its node, so that the tape never refers to the tensor itself."""

    __slots__ = ("after_backward", "held", "hooks", "jacobian", "keeps", "resets")

    def __init__(self, keeps: bool) -> None:
        # Whether `backward()` stores a gradient here. If not, the slot only holds hooks.
        self.keeps = keeps
        self.held: Gradient = None
        # How often the user has dropped or replaced the gradient, which unlinks those handed out.
        self.resets = 0
        self.hooks: list[Callable[[Any], Any]] = []
        # Where `.jac` accumulates, once it is asked for.
        self.jacobian: GradientSlot | None = None
        # Called once at the end of a `backward()` that reached any of the slots that share it.
        self.after_backward: Callable[[], None] | None = None

    @property
    def gradient(self) -> Gradient:
        """What is held, or, while a Program is recorded, what will be held at this point of it."""
        program: Any = RECORDER.get()
        return self.held if program is None else program.read_gradient(self)

    @gradient.setter
    def gradient(self, gradient: Gradient) -> None:
        program: Any = RECORDER.get()
        if program is None:
            self.held = gradient
        else:
            program.write_gradient(self, gradient)


def gradient_parts(gradient: Gradient) -> tuple[Tensor, ...]:
    """Return the tensors that make up a gradient."""
    if gradient is None or gradient is CLEARED:
        return ()
    return gradient if isinstance(gradient, RowGradient) else (gradient,)


def with_parts(gradient: Gradient, parts: Sequence[Tensor]) -> Gradient:
    """Make a gradient of the same kind out of other tensors."""
    if isinstance(gradient, RowGradient):
        return RowGradient(*parts)
    return parts[0] if parts else gradient
