"""Choosing a place, and waiting for a GPU."""

from typing import Any

from framework.core.cuda_driver import DEVICES
from framework.core.places import CUDAPlace, as_place, get_device, is_compiled_with_cuda, set_device
from framework.device import cuda

__all__ = ["cuda", "get_device", "is_compiled_with_cuda", "set_device", "synchronize"]


def synchronize(device: Any = None) -> None:
    """Wait until a GPU, by default every one in use, has done the work that it was given.

    Reading a tensor waits by itself, so only timing needs this.
    """
    if device is None:
        for each in list(DEVICES.values()):
            each.synchronize()
        return
    place = CUDAPlace(device) if isinstance(device, int) else as_place(device)
    if isinstance(place, CUDAPlace):
        DEVICES[place.device_id].synchronize()
