"""One application of an op, on a tape or in a graph. Reverse mode walks both kinds alike."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, TypeAlias

from prim.op import Op
from prim.operand import Attrs

if TYPE_CHECKING:
    from framework.core.gradient_slot import GradientSlot

# A node and the position of one of its results: the identity of a value, without its data.
Source: TypeAlias = tuple["Node", int]
Sources: TypeAlias = tuple[Source | None, ...]

# Gives the serial numbers. Taking one marks a moment: every later node has a higher one.
SERIALS = itertools.count()


class Node:
    """`sources[k]` is where operand `k` came from, or None if no gradient goes there.

    A leaf has no op. Serial numbers rise with time, so sorting by them is a topological order.
    `slots` holds, by result, the hooks and gradients that tensors asked for.
    """

    __slots__ = ("attrs", "inputs", "op", "outputs", "serial", "slots", "sources")

    def __init__(
        self,
        op: Op | None,
        inputs: Any,
        attrs: Attrs,
        outputs: Any,
        sources: Sources,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.outputs = outputs
        self.sources = sources
        self.serial: float = next(SERIALS)
        self.slots: dict[int, GradientSlot] | None = None


def node_has_hooks(node: Node) -> bool:
    """Say whether a gradient hook is registered on a result of this tape node."""
    return any(slot.hooks for slot in (node.slots or {}).values())
