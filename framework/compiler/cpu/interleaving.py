"""Which loops take several vectors at a time.

A function such as tanh is one long chain of dependent instructions. The processor sees too few
iterations ahead to fill its waits, so the code itself must hold several chains side by side.
"""

from collections.abc import Iterable

from framework.compiler.llvm.lowering import LOWERINGS
from framework.compiler.llvm.target import current_target
from prim.op import Op

# The costs of the functions that are inline code. Dearer ops are calls, one for each lane.
_FUNCTION_COSTS = range(12, 25)
# In instructions, by the count of vector registers. A longer loop spills more than it gains.
_LONGEST_INTERLEAVED = {16: 64, 32: 80}


def gains_from_interleaving(ops: Iterable[Op]) -> bool:
    """Tell whether a loop of these elementwise ops is short, and waits on a function."""
    costs = [max(LOWERINGS[op.name].cost, 1) for op in ops]
    is_short = sum(costs) <= _LONGEST_INTERLEAVED[current_target().vector_registers]
    return is_short and any(cost in _FUNCTION_COSTS for cost in costs)
