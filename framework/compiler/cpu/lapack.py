"""How compiled code hands matrices to LAPACK.

The threads of BLAS spin for a tenth of a second after a call, and so halve the speed of the kernels
that follow. So it gets them only for large matrices.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from framework.compiler.resizing import as_count
from prim.dtypes import float32, float64
from prim.shapes import is_concrete
from prim.value import HasType

# Multiply-adds up to which one thread takes less time than the spinning would cost.
_WORK_ALONE = 1_500_000_000
_LONG_SIDE = 256

_lock = threading.Lock()
# An entry for each call that is under way. The first holds the settings to restore.
_limits: list[Any] = []


def is_slow_to_transpose(x: HasType) -> bool:
    """Tell whether NumPy would miss the cache at each element as it copies matrices for LAPACK."""
    if not is_concrete(x.shape) or 0 in x.shape or x.dtype not in (float32, float64):
        return False
    return all(as_count(size) >= _LONG_SIDE for size in x.shape[-2:])


def blas_threads_for(matrices: np.ndarray) -> AbstractContextManager[None]:
    """Choose the threads of BLAS for a factorisation of each matrix."""
    rows, columns = matrices.shape[-2:]
    return blas_threads(rows * columns * min(rows, columns))


@contextmanager
def blas_threads(multiply_adds: int) -> Iterator[None]:
    """Have BLAS work on the calling thread inside the block, unless it has much to do."""
    if multiply_adds > _WORK_ALONE:
        yield
        return
    with _lock:
        # Asking is several times quicker than setting.
        is_alone = _limits or all(x.num_threads == 1 for x in _libraries().lib_controllers)
        _limits.append(None if is_alone else _libraries().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            if (limit := _limits.pop()) is not None:
                limit.restore_original_limits()


@functools.cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  It loads a BLAS of its own.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
