"""Where tensors live. Only the CPU exists."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CPUPlace:
    """The host's memory and cores."""

    def is_cpu_place(self) -> bool:
        return True

    def is_gpu_place(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "Place(cpu)"


def as_place(place: Any) -> CPUPlace:
    """Return the place that None, a name or a place stands for."""
    if place is None or place == "cpu" or isinstance(place, CPUPlace):
        return CPUPlace()
    raise ValueError(
        f"The place {place!r} is not available: primgrad runs on the CPU only, so use 'cpu'."
    )


def CUDAPlace(device_id: int = 0) -> CPUPlace:
    """Raise, as there is no CUDA place."""
    return as_place(f"gpu:{device_id}")


def is_compiled_with_cuda() -> bool:
    """Tell whether a GPU place exists. It does not."""
    return False


def get_device() -> str:
    """Return the name of the place that new tensors are made in."""
    return "cpu"


def set_device(device: Any) -> CPUPlace:
    """Choose the place for new tensors; only the CPU is accepted."""
    return as_place(device)
