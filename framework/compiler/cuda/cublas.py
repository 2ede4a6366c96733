"""Matrix products, by cuBLAS's own C interface: CuPy refuses to call it during a capture."""

import functools
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

from framework.core import cuda_driver
from framework.core.cuda_driver import LANES, Device, DeviceError
from prim.dtypes import DType, float32, float64

# Products in different lanes may run at the same time, so each lane has its own.
_WORKSPACE_BYTES = 8 * 2**20
_DEFAULT_MATH = 0
_TF32_MATH = 3
_ALLOCATION_FAILED = 3
_SCALARS = {float32: ("S", c_float), float64: ("D", c_double)}


class Matrices(NamedTuple):
    """Row-major matrices or their transposes. The strides count elements."""

    address: int
    row_stride: int
    batch_stride: int
    is_transposed: bool = False


class Blas:
    """A cuBLAS handle for one GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._library = cuda_driver.load_library("cublas")
        self._workspace_owner, self._workspace = device.allocate(LANES * _WORKSPACE_BYTES)
        self._handle = c_void_p()
        with device.selected:
            self._check("cublasCreate_v2", self._library.cublasCreate_v2(byref(self._handle)))

    def multiply(
        self,
        dtype: DType,
        sizes: tuple[int, int, int, int],
        operands: tuple[Matrices, Matrices, Matrices],
        tf32: bool,
        lane: int,
    ) -> None:
        """Queue `c = a @ b`. The sizes are those of the batch, and then m, k and n."""
        count, m, k, n = sizes
        a, b, c = operands
        letter, scalar = _SCALARS[dtype]
        # cuBLAS reads by columns, so to it this is c.T = b.T @ a.T.
        arguments: list[object] = [
            c_int(b.is_transposed),
            c_int(a.is_transposed),
            *map(c_int64, (n, m, k)),
        ]
        factors = [[byref(scalar(1))], [], [byref(scalar(0))]]
        for factor, x in zip(factors, (b, a, c), strict=True):
            arguments += [*factor, c_void_p(x.address), c_int64(x.row_stride)]
            arguments += [c_int64(x.batch_stride)] if count > 1 else []
        workspace = c_void_p(self._workspace + lane * _WORKSPACE_BYTES)
        with self._device.lock, self._device.selected:
            # In this order, since choosing a stream resets the workspace.
            self._call("cublasSetStream_v2", c_void_p(self._device.stream_handle(lane)))
            self._call("cublasSetWorkspace_v2", workspace, c_size_t(_WORKSPACE_BYTES))
            self._call("cublasSetMathMode", c_int(_TF32_MATH if tf32 else _DEFAULT_MATH))
            if count > 1:
                self._call(f"cublas{letter}gemmStridedBatched_64", *arguments, c_int64(count))
            else:
                self._call(f"cublas{letter}gemm_v2_64", *arguments)

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, getattr(self._library, name)(self._handle, *arguments))

    def _check(self, name: str, status: int) -> None:
        if status == _ALLOCATION_FAILED:
            raise MemoryError(f"gpu:{self._device.index} has no room for cuBLAS. Free some memory.")
        if status:
            raise DeviceError(f"{name} failed on gpu:{self._device.index}, with status {status}.")


blas_for = functools.cache(Blas)
