"""Tells primgrad's ops from its users', whose kernels and rules may read Python state."""

import prim
from prim.op import Op
from prim.registry import OPS

# The registered ops that `prim` itself declares, and each op that is `DeferredWhole`.
BUILT_IN = {op for op in vars(prim).values() if isinstance(op, Op)}


def is_added(op: Op) -> bool:
    """Tell whether `op` was registered from outside `prim`."""
    return op not in BUILT_IN and OPS.get(op.name) is op
