"""What a compiled call does to the gradients that tensors hold."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from framework.core.atomic import Write
from framework.core.gradient_slot import CLEARED, Gradient, GradientSlot, with_parts
from framework.core.tensor import Tensor, leaf_slot, wrap
from framework.dygraph.accumulation import accumulate_into
from prim.value import Value


class GradientAction(Enum):
    SET = auto()
    ADD = auto()
    CLEAR = auto()


class GradientWrite(NamedTuple):
    """One action on a slot, which is given itself or as the position of the handle that owns it.

    The gradient has the form of `template`, and its tensors are the outputs at `parts`.
    """

    slot: GradientSlot | int
    action: GradientAction
    template: Gradient
    parts: list[int]

    def staged(self, handles: Sequence[Tensor], outputs: Sequence[Value]) -> Write:
        """Work out the slot's new contents for one call, without storing them yet."""
        slot = leaf_slot(handles[self.slot]) if isinstance(self.slot, int) else self.slot
        if self.action is GradientAction.CLEAR:
            return slot, "held", None if slot.held is None else CLEARED
        if self.action is GradientAction.SET:
            return slot, "held", with_parts(self.template, [wrap(outputs[k]) for k in self.parts])
        draft = GradientSlot(keeps=True)
        draft.held = slot.held
        accumulate_into(draft, outputs[self.parts[0]])
        return slot, "held", draft.held
