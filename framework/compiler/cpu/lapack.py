"""Keeps the threads of BLAS off our cores while compiled code factorises a matrix.

They spin for a tenth of a second after a call, and so halve the speed of the kernels that follow.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

# Multiply-adds up to which one thread takes less time than the spinning would cost.
_WORK_ALONE = 1_500_000_000

_lock = threading.Lock()
# An entry for each call that is under way. The first holds the settings to restore.
_limits: list[Any] = []


@contextmanager
def blas_threads_for(matrices: np.ndarray) -> Iterator[None]:
    """Have BLAS work on the calling thread inside the block, unless each matrix is large."""
    rows, columns = matrices.shape[-2:]
    if rows * columns * min(rows, columns) > _WORK_ALONE:
        yield
        return
    with _lock:
        _limits.append(None if _limits else _libraries().limit(limits=1))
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
