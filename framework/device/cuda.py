"""What is particular to NVIDIA's GPUs."""

from framework.core import cuda_driver
from framework.core.cuda_driver import device_count

__all__ = ["device_count", "set_tf32"]


def set_tf32(enabled: bool) -> None:
    """Let float32 matrix products on a GPU round their operands to 11 bits, which is faster.

    It is off at first, and holds for the whole process. High derivatives seldom survive it.
    """
    cuda_driver.OPTIONS.tf32 = bool(enabled)
