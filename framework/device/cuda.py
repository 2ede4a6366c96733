"""What is particular to NVIDIA's GPUs."""

from importlib import import_module

from framework.core import cuda_driver
from framework.core.cuda_driver import device_count

__all__ = ["device_count", "empty_cache", "set_tf32"]


def empty_cache() -> None:
    """Give the memory that freed tensors have left in the pool back to each GPU in use."""
    for device in list(cuda_driver.DEVICES.values()):
        with device.selected:
            import_module("cupy").get_default_memory_pool().free_all_blocks()


def set_tf32(enabled: bool) -> None:
    """Let float32 matrix products on a GPU round their operands to 11 bits, which is faster.

    It is off at first, and holds for the whole process. High derivatives seldom survive it.
    """
    cuda_driver.OPTIONS.tf32 = bool(enabled)
