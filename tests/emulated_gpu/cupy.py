"""The names of CuPy that primgrad uses, with CuPy's signatures."""

import ctypes
import re
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np

from framework.core.dlpack import _DEVICE_OFFSETS, _capsule_name, _capsule_pointer
from tests.emulated_gpu.kernels import HostModule
from tests.emulated_gpu.machine import Block, Capture, run_in_any_order

_HOST_TO_DEVICE = 1
_DEVICE_TO_HOST = 2
_DLPACK_CPU = 1
_DLPACK_CUDA = 2


def host_view(address, shape, strides, dtype):
    """View device memory, as only the emulated device itself may."""
    layout = {"shape": tuple(shape), "strides": tuple(strides), "typestr": dtype.str}
    interface = {"data": (address or 256, False), "version": 3, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _device_of(capsule):
    name = _capsule_name(capsule)
    return (ctypes.c_int32 * 2).from_address(
        _capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name]
    )


def modules_for(machine):
    """Make the stand-ins for the modules `cupy` and `cupyx`."""
    errors = SimpleNamespace(linalg="ignore")
    machine.streams = {}

    class Device:
        def __init__(self, device=None):
            self.id = device
            self._previous = []

        def __enter__(self):
            self._previous.append(machine.device)
            machine.device = self.id

        def __exit__(self, *args):
            machine.device = self._previous.pop()

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            assert null or non_blocking
            self.ptr = 0 if null else 16 + len(machine.streams)
            self.device_id = machine.device
            machine.streams[self.ptr] = self

        def __enter__(self):
            assert self is Stream.null

        def __exit__(self, *args):
            pass

        def synchronize(self):
            machine.refuse_in_capture("a wait")
            machine.drain()

        def begin_capture(self, mode=None):
            assert self.ptr and machine.capture is None
            machine.capture = Capture(self)

        def end_capture(self):
            capture, machine.capture = machine.capture, None
            assert capture.origin is self
            if not capture.is_joined():
                raise RuntimeError("cudaErrorStreamCaptureUnjoined")
            return Graph(capture.nodes)

        def record(self, event=None):
            return machine.capture.after[self]

        def wait_event(self, event):
            after = machine.capture.after
            after[self] = after.get(self, frozenset()) | event

    Stream.null = Stream(null=True)

    class Graph:
        def __init__(self, nodes):
            self._nodes = nodes

        def launch(self, stream=None):
            machine.submit(stream, "replay", partial(run_in_any_order, self._nodes, machine.rng))

    class Module:
        def load(self, cubin):
            machine.refuse_in_capture("loading a module")
            ptx = cubin.decode()
            self.code = HostModule(machine.sources[ptx])
            self.device_id = machine.device
            self.most_threads = int(re.search(r"\.maxntid (\d+)", ptx)[1])

        def get_function(self, name):
            return Function(self, name)

    class Function:
        def __init__(self, module, funcname):
            self._module = module
            self._name = funcname

        def __call__(self, grid, block, args, shared_mem=0, stream=None):
            module = self._module
            (threads,) = block
            assert module.device_id == machine.device, "a kernel of another device"
            assert type(grid) is tuple and min(grid) > 0 and max(grid[1:], default=1) < 2**16
            assert 0 < threads <= module.most_threads
            assert len(args) == module.code.parameter_counts[self._name]
            assert set(map(type, args)) == {np.int64}
            run = partial(module.code.run, self._name, grid, threads, np.array(args), machine.rng)
            machine.submit(stream, "kernel", run)

    def alloc(size):
        machine.refuse_in_capture("an allocation")
        return Block(machine, size)

    def memcpy(dst, src, size, kind):
        machine.refuse_in_capture("a copy")
        assert kind in (_HOST_TO_DEVICE, _DEVICE_TO_HOST)
        with machine.lock:
            machine.drain()
            ctypes.memmove(dst, src, size)

    def UnownedMemory(ptr, size, owner, device_id=-1):
        return SimpleNamespace(ptr=ptr, owner=owner, device_id=device_id)

    def MemoryPointer(mem, offset):
        return SimpleNamespace(ptr=mem.ptr + offset, mem=mem)

    class ndarray:
        def __init__(self, shape, dtype=float, memptr=None, strides=None):
            self.shape = shape
            self.dtype = dtype
            self.strides = strides
            self.data = memptr
            self.device = Device(memptr.mem.device_id)

        def _view(self):
            machine.drain()
            view = host_view(self.data.ptr, self.shape, self.strides, self.dtype)
            view.base.owner = self
            return view

        def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
            assert not copy
            capsule = self._view().__dlpack__(max_version=max_version)
            _device_of(capsule)[:] = self.__dlpack_device__()
            return capsule

        def __dlpack_device__(self):
            return _DLPACK_CUDA, self.device.id

        def __setitem__(self, key, value):
            self._view()[key] = value

        def get(self):
            return self._view().copy()

    def holding(array, device_id):
        memory = UnownedMemory(array.ctypes.data, array.nbytes, array, device_id)
        return ndarray(array.shape, array.dtype, MemoryPointer(memory, 0), array.strides)

    def asarray(a, dtype=None, order="C"):
        array = np.asarray(a, dtype, order)
        block = alloc(array.nbytes)
        memory = UnownedMemory(block.ptr, array.nbytes, block, machine.device)
        copy = ndarray(array.shape, array.dtype, MemoryPointer(memory, 0), array.strides)
        copy[...] = array
        return copy

    def from_dlpack(array):
        capsule = array.__dlpack__(stream=1) if hasattr(array, "__dlpack__") else array
        kind, device_id = _device_of(capsule)
        assert kind == _DLPACK_CUDA
        _device_of(capsule)[:] = _DLPACK_CPU, 0
        return holding(np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule)), device_id)

    def on_cusolver(name, *arrays, **options):
        assert errors.linalg == "raise", "CuPy would return garbage for a bad matrix"
        assert len({x.shape[:-2] for x in arrays}) == 1, "CuPy does not broadcast"
        results = getattr(np.linalg, name)(*(x.get() for x in arrays), **options)
        parts = results if isinstance(results, tuple) else (results,)
        # Results from cuSOLVER often lie by columns.
        found = tuple(asarray(x, order="F") for x in parts)
        return found if isinstance(results, tuple) else found[0]

    @contextmanager
    def errstate(*, linalg=None):
        before, errors.linalg = errors.linalg, linalg
        try:
            yield
        finally:
            errors.linalg = before

    runtime = SimpleNamespace(
        getDeviceCount=lambda: machine.device_count,
        driverGetVersion=lambda: 13000,
        getDevice=lambda: machine.device,
        setDevice=lambda device: setattr(machine, "device", device),
        memcpy=memcpy,
        memcpyHostToDevice=_HOST_TO_DEVICE,
        memcpyDeviceToHost=_DEVICE_TO_HOST,
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        Device=Device,
        Stream=Stream,
        Graph=Graph,
        Module=Module,
        Function=Function,
        UnownedMemory=UnownedMemory,
        MemoryPointer=MemoryPointer,
        alloc=alloc,
        alloc_pinned_memory=lambda size: bytearray(size),
    )
    routines = ("solve", "slogdet", "cholesky", "eigh", "svd", "qr")
    cupy = SimpleNamespace(
        cuda=cuda,
        ndarray=ndarray,
        from_dlpack=from_dlpack,
        asarray=asarray,
        linalg=SimpleNamespace(**{name: partial(on_cusolver, name) for name in routines}),
    )
    return {"cupy": cupy, "cupyx": SimpleNamespace(errstate=errstate)}
