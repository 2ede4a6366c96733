"""Fills the CPU's kernel table, so that ops on large arrays run as threaded, generated code.

NumPy's elementwise loops use one core, and its BLAS has threads of its own, which spin after each
product on the cores that an optimizer's step or an activation's derivative is about to need.
"""

import numpy as np

from prim.families.elementwise import Elementwise
from prim.families.linear import BilinearOp
from prim.families.reduction import Reduction
from prim.kernel_tables import KERNEL_TABLES, KernelTable, PlaceKernel
from prim.op import Op


def install() -> None:
    """Give NumPy arrays their table. The backend is loaded when a large array first needs it."""
    KERNEL_TABLES[np.ndarray] = KernelTable(_find_kernel)


def _find_kernel(op: Op) -> PlaceKernel | None:
    # Moving data, or drawing it, is no reason to load the compiler.
    if not isinstance(op, Elementwise | Reduction | BilinearOp):
        return None
    from framework.compiler.backend import backend_for

    return backend_for("cpu").eager_kernel(op)
