"""Fills the kernel tables: every op for arrays on a GPU, and threaded code for large NumPy arrays.

NumPy's elementwise loops use one core, and its BLAS has threads of its own, which spin after each
product on the cores that an optimizer's step or an activation's derivative is about to need.
"""

import numpy as np

from framework.core.cuda_driver import DEVICES
from framework.core.device_array import DeviceArray
from framework.core.places import CUDAPlace
from prim.families.elementwise import Elementwise
from prim.families.linear import BilinearOp
from prim.families.reduction import Reduction
from prim.kernel_tables import KERNEL_TABLES, KernelTable, PlaceKernel
from prim.op import Op


def install() -> None:
    """Give each kind of array its table. A backend is loaded when an array first needs it."""
    KERNEL_TABLES[np.ndarray] = KernelTable(_find_kernel)
    KERNEL_TABLES[DeviceArray] = KernelTable(_find_device_kernel)


def _find_device_kernel(op: Op) -> PlaceKernel | None:
    from framework.compiler.backend import device_backend

    # The kernel runs on whichever GPU holds its operands.
    return device_backend(CUDAPlace(next(iter(DEVICES)))).eager_kernel(op)


def _find_kernel(op: Op) -> PlaceKernel | None:
    # Moving data, or drawing it, is no reason to load the compiler.
    if not isinstance(op, Elementwise | Reduction | BilinearOp):
        return None
    from framework.compiler.backend import host_backend

    return host_backend().eager_kernel(op)
