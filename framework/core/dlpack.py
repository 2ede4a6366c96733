"""Shares a GPU's memory with other libraries, by DLPack."""

import ctypes
import weakref
from typing import Any

from framework.core import cuda_driver
from framework.core.cuda_driver import DEVICES, Device
from framework.core.device_array import (
    DeviceArray,
    as_strided,
    dense,
    dense_copy,
    from_strided,
    owns_memory,
)
from framework.core.places import CUDAPlace, Place

ON_HOST = (1, 0)
_CUDA = 2
_CUDA_MANAGED = 13
# By a capsule's name: after how many bytes its struct says what kind of device it is on.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dlpack_device(place: Place) -> tuple[int, int]:
    """Name a place as DLPack does."""
    return (_CUDA, place.device_id) if isinstance(place, CUDAPlace) else ON_HOST


def is_on_gpu(source: Any) -> bool:
    """Tell whether a capsule, or an object that gives one, holds a GPU's memory."""
    if hasattr(source, "__dlpack_device__"):
        return source.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    if hasattr(source, "__dlpack__") or (name := _capsule_name(source)) not in _DEVICE_OFFSETS:
        return False
    kind = ctypes.c_int32.from_address(_capsule_pointer(source, name) + _DEVICE_OFFSETS[name])
    return kind.value in (_CUDA, _CUDA_MANAGED)


def import_array(source: Any) -> DeviceArray:
    """View the memory of a capsule, or of an object that gives one."""
    array = from_strided(cuda_driver.import_dlpack(source))
    array.memory.is_foreign = True
    device = DEVICES[array.place.device_id]
    weakref.finalize(array.memory, _hand_back, device, array.memory.owner).atexit = False
    return array


def _hand_back(device: Device, _owner: Any) -> None:
    """Hold on to borrowed memory until our kernels are done, as its owner may reuse it at once."""
    device.synchronize()


def export_array(array: DeviceArray, **options: Any) -> Any:
    """Make a DLPack capsule that shares the array's memory.

    The consumer may write to it. So if other arrays can see that memory, this one first moves.
    """
    if not array.memory.is_foreign and not owns_memory(array):
        moved = dense_copy.run([array], {})
        array.memory, array.address, array.strides = moved.memory, moved.address, moved.strides
    array.memory.is_foreign = True
    # Not every library takes negative strides.
    shared = array if min(array.strides, default=0) >= 0 else dense(array)
    return DEVICES[array.place.device_id].export_dlpack(as_strided(shared), **options)
