"""Composites that go through the passes as one node, since no pass would gain by looking inside.

An optimizer's update is one: some thirty ops, for each of perhaps thousands of tensors.
"""

from collections.abc import Sequence

from prim.families import Composite
from prim.shapes import is_concrete
from prim.value import HasType


class ElementwiseComposite(Composite):
    """Its operands are 0-d or have the shape of the first, so one decomposition serves all shapes.

    It has `multiple` results. Its body lets no gradient through, and every op in it has a lowering.
    """

    differentiable = False

    def stays_whole(self, operands: Sequence[HasType]) -> bool:
        """Tell whether a backend is handed the op itself, to generate code for."""
        shape = operands[0].shape
        return is_concrete(shape) and 0 not in shape
