"""Every call into CuPy, which lends the CUDA place its memory, streams, graphs and cuSOLVER.

All work is queued on the legacy default stream, as torch's is, so it runs in the order of the
calls. The other streams, the *lanes*, only give a captured graph its branches.
"""

from __future__ import annotations

import ctypes
import importlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framework.core.atomic import NativeCall
from prim.dtypes import DType

# Lane 0 is the default stream.
LANES = 9
# The first whose kernels may take more than 4 KB of parameters.
_OLDEST_DRIVER = 12010

# The devices in use, by index. While there is none, hot paths skip every question about places.
DEVICES: dict[int, Device] = {}


@dataclass
class _Options:
    # Whether float32 products may round their operands to TF32.
    tf32: bool = False


OPTIONS = _Options()


class DeviceError(RuntimeError, ValueError):
    """A GPU that was asked for cannot be used."""


class Strided(NamedTuple):
    """An array in device memory. `owner` keeps that alive, and the strides count bytes."""

    owner: Any
    device_id: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


class CapturedStep(NamedTuple):
    """Work that `enqueue(lane)` queues, after that of some earlier steps in other lanes."""

    enqueue: Callable[[int], None]
    lane: int
    waits_for: Sequence[int]


def import_module(name: str) -> Any:
    """Import CuPy, or a package that comes with it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DeviceError(
            "A GPU needs CuPy 14 or later, which could not be imported. Install primgrad with "
            "the extra cuda12 or cuda13, to match the CUDA version that nvidia-smi shows."
        ) from error


def _count_or_raise() -> int:
    runtime = import_module("cupy").cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"No GPU answers ({error}). Check that nvidia-smi shows one, and a CUDA version "
            "no older than CuPy's."
        ) from error
    if runtime.driverGetVersion() < _OLDEST_DRIVER:
        raise DeviceError("The NVIDIA driver is too old. Install one for CUDA 12.1 or later.")
    return int(count)


def device_count() -> int:
    """Count the GPUs that can be used. Without CuPy or a driver there are none."""
    try:
        return _count_or_raise()
    except DeviceError:
        return 0


def connect(index: int) -> Device:
    """Return a GPU by its index, or raise a `DeviceError` that says why it cannot be used."""
    if index not in DEVICES:
        count = _count_or_raise()
        if not 0 <= index < count:
            raise DeviceError(f"There is no gpu:{index}. Choose an index from 0 to {count - 1}.")
        DEVICES.setdefault(index, Device(index))
    return DEVICES[index]


def load_library(name: str) -> ctypes.CDLL:
    """Load one of NVIDIA's libraries from where CuPy would."""
    pathfinder = import_module("cuda.pathfinder")
    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise DeviceError(
            f"The CUDA library {name} was not found. Install primgrad with the extra cuda12 or "
            "cuda13, which brings it."
        ) from error


def import_dlpack(source: Any) -> Strided:
    """View the device memory of a DLPack capsule, or of an object that gives one."""
    cupy = import_module("cupy")
    is_capsule = not hasattr(source, "__dlpack_device__")
    device = connect(cupy.cuda.runtime.getDevice() if is_capsule else source.__dlpack_device__()[1])
    with device.selected, cupy.cuda.Stream.null:
        return _strided(cupy.from_dlpack(source))


def _strided(array: Any) -> Strided:
    return Strided(array, array.device.id, array.data.ptr, array.shape, array.strides, array.dtype)


class Device:
    """One GPU. Calls leave the caller's current device and stream as they were.

    Attributes:
        selected: A context in which this is the current device.
        lock: Held for calls that must not be interleaved with another thread's.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self._cupy = import_module("cupy")
        self._cuda = cuda = self._cupy.cuda
        self.selected = cuda.Device(index)
        self.lock = threading.RLock()
        self._stream = cuda.Stream.null
        with self.selected:
            # Work on the default stream would spoil a capture on any stream that blocks for it.
            others = [cuda.Stream(non_blocking=True) for _ in range(LANES - 1)]
        self._lanes = [self._stream, *others]

    def allocate(self, nbytes: int) -> tuple[Any, int]:
        """Take memory from CuPy's pool. Returns what keeps it alive, and its address."""
        try:
            # The pool hands freed memory only to the same stream, which makes that safe at once.
            with self.selected, self._stream:
                pointer = self._cuda.alloc(nbytes)
        except MemoryError as error:
            raise MemoryError(
                f"gpu:{self.index} has no room for {nbytes:,} more bytes. Use fewer points or a "
                "smaller batch, or let go of tensors that are no longer needed."
            ) from error
        return pointer, pointer.ptr

    def allocate_flags(self, count: int) -> np.ndarray:
        """Make bools in host memory that kernels can write, at the same address."""
        with self.selected:
            return np.frombuffer(self._cuda.alloc_pinned_memory(count), bool, count)

    def write(self, address: int, array: np.ndarray) -> None:
        """Copy a row-major array to the device. The caller may change it at once."""
        runtime = self._cuda.runtime
        with self.selected:
            runtime.memcpy(address, array.ctypes.data, array.nbytes, runtime.memcpyHostToDevice)

    def read(self, array: np.ndarray, address: int) -> None:
        """Fill a row-major array from the device, once the work queued so far is done."""
        runtime = self._cuda.runtime
        with self.selected:
            runtime.memcpy(array.ctypes.data, address, array.nbytes, runtime.memcpyDeviceToHost)

    def synchronize(self) -> None:
        """Wait for the work queued so far."""
        with self.selected:
            self._stream.synchronize()

    def load(self, ptx: str, names: Sequence[str]) -> list[Any]:
        """Have the driver compile PTX, and return these of its kernels."""
        with self.selected:
            module = self._cuda.Module()
            module.load(ptx.encode())
            return [module.get_function(name) for name in names]

    def launch(
        self, kernel: Any, grid: tuple[int, ...], threads: int, arguments: Sequence[int], lane: int
    ) -> None:
        """Queue a kernel. Each argument is a 64-bit integer or an address."""
        with self.selected:
            kernel(grid, (threads,), _scalars(arguments), 0, self._lanes[lane])

    def launch_as_calls(
        self, kernel: Any, grid: tuple[int, ...], threads: int, arguments: Sequence[int]
    ) -> list[NativeCall]:
        """Describe `launch` on the default stream as calls for `call_atomically`."""
        runtime = self._cuda.runtime
        return [
            (runtime.setDevice, self.index),
            (kernel, grid, (threads,), _scalars(arguments), 0, self._stream),
            (runtime.setDevice, runtime.getDevice()),
        ]

    def stream_handle(self, lane: int) -> int:
        """Return a lane as CUDA's libraries take it."""
        return int(self._lanes[lane].ptr)

    def capture(self, steps: Sequence[CapturedStep]) -> Any:
        """Record steps in lanes other than 0 as a CUDA graph, without running them."""
        origin = self._lanes[1]
        awaited = {k for step in steps for k in step.waits_for}
        with self.lock, self.selected:
            origin.begin_capture()
            try:
                start = origin.record()
                branches = [self._lanes[lane] for lane in {step.lane for step in steps} - {1}]
                for stream in branches:
                    stream.wait_event(start)
                events: dict[int, Any] = {}
                for k, step in enumerate(steps):
                    stream = self._lanes[step.lane]
                    for earlier in step.waits_for:
                        stream.wait_event(events[earlier])
                    step.enqueue(step.lane)
                    if k in awaited:
                        events[k] = stream.record()
                for stream in branches:
                    origin.wait_event(stream.record())
            except BaseException:
                # This fails if a branch is open, and ends the capture all the same.
                with suppress(RuntimeError):
                    origin.end_capture()
                raise
            return origin.end_capture()

    def replay(self, graph: Any) -> None:
        """Queue a captured graph."""
        with self.selected:
            graph.launch(self._stream)

    def linalg(self, name: str, arrays: Sequence[Strided], **options: Any) -> list[Strided] | None:
        """Apply a function of `cupy.linalg`. Returns None if cuSOLVER reports a failure."""
        errstate = import_module("cupyx").errstate
        try:
            with self.selected, self._stream, errstate(linalg="raise"):
                results = getattr(self._cupy.linalg, name)(*map(self._array, arrays), **options)
        except np.linalg.LinAlgError:
            return None
        return list(map(_strided, results if isinstance(results, tuple) else [results]))

    def export_dlpack(self, array: Strided, **options: Any) -> Any:
        """Make a DLPack capsule that shares the array's memory."""
        with self.selected, self._stream:
            return self._array(array).__dlpack__(**options)

    def _array(self, array: Strided) -> Any:
        nbytes = array.dtype.itemsize * int(np.prod(array.shape))
        memory = self._cuda.UnownedMemory(array.address, nbytes, array.owner, self.index)
        pointer = self._cuda.MemoryPointer(memory, 0)
        return self._cupy.ndarray(array.shape, array.dtype, pointer, array.strides)


def _scalars(numbers: Sequence[int]) -> tuple[np.int64, ...]:
    return tuple(np.array(numbers, np.int64))
