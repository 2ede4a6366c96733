"""cuBLAS's C functions, by their documented meaning. Each takes `ctypes` values."""

from ctypes import c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import partial, partialmethod

import numpy as np

from tests.emulated_gpu.cupy import host_view

_INVALID_VALUE = 7
_TF32 = 3


def _read(arguments, *kinds):
    assert [type(x) for x in arguments] == list(kinds)
    return [x.value or 0 for x in arguments]


def _by_columns(address, dtype, count, shape, leading, stride, is_transposed):
    rows, columns = shape[::-1] if is_transposed else shape
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    matrices = host_view(address, (count, rows, columns), strides, dtype)
    return matrices.mT if is_transposed else matrices


def _as_tf32(x):
    return ((x.copy().view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


class CuBLAS:
    def __init__(self, machine):
        self._machine = machine
        self._handles = {}

    def cublasCreate_v2(self, handle):
        self._machine.refuse_in_capture("cublasCreate")
        handle._obj.value = len(self._handles) + 1
        self._handles[handle._obj.value] = {"device": self._machine.device, "mode": 0}
        return 0

    def _state(self, handle):
        state = self._handles[handle.value]
        assert state["device"] == self._machine.device, "a handle of another device"
        return state

    def cublasSetStream_v2(self, handle, *arguments):
        (stream,) = _read(arguments, c_void_p)
        self._state(handle).update(stream=self._machine.streams[stream], workspace=None)
        return 0

    def cublasSetWorkspace_v2(self, handle, *arguments):
        address, _ = _read(arguments, c_void_p, c_size_t)
        self._state(handle)["workspace"] = address
        return _INVALID_VALUE if address % 256 else 0

    def cublasSetMathMode(self, handle, *arguments):
        (self._state(handle)["mode"],) = _read(arguments, c_int)
        return 0

    def _gemm(self, scalar, handle, *arguments):
        *start, a, lda, b, ldb, beta, c, ldc = arguments
        zero = c_int64(0)
        operands = a, lda, zero, b, ldb, zero, beta, c, ldc, zero, c_int64(1)
        return self._batched(scalar, handle, *start, *operands)

    def _batched(self, scalar, handle, *arguments):
        state = self._state(handle)
        turns = _read(arguments[:2], c_int, c_int)
        m, n, k = _read(arguments[2:5], *[c_int64] * 3)
        alpha, beta = _read([arguments[5]._obj, arguments[12]._obj], scalar, scalar)
        layouts = [_read(arguments[at : at + 3], c_void_p, c_int64, c_int64) for at in (6, 9, 13)]
        (count,) = _read(arguments[16:], c_int64)
        dtype = np.dtype(scalar)
        views = []
        for (address, leading, stride), shape, turn in zip(
            layouts, [(m, k), (k, n), (m, n)], [*turns, 0], strict=True
        ):
            if leading < shape[turn]:
                return _INVALID_VALUE
            views.append(_by_columns(address, dtype, count, shape, leading, stride, turn))
        assert (alpha, beta) == (1, 0)
        assert state["workspace"], "cuBLAS would allocate inside a capture"
        rounds = state["mode"] == _TF32 and scalar is c_float
        self._machine.submit(state["stream"], "product", partial(_multiply, *views, rounds))
        return 0

    cublasSgemm_v2_64 = partialmethod(_gemm, c_float)
    cublasDgemm_v2_64 = partialmethod(_gemm, c_double)
    cublasSgemmStridedBatched_64 = partialmethod(_batched, c_float)
    cublasDgemmStridedBatched_64 = partialmethod(_batched, c_double)


def _multiply(a, b, c, rounds):
    with np.errstate(all="ignore"):
        c[...] = _as_tf32(a) @ _as_tf32(b) if rounds else a @ b
