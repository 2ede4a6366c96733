"""Where tensors live: in the host's memory, or in that of a GPU."""

import operator
import re
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from framework.core.cuda_driver import connect, device_count

# Equal places are one object, since every call on a GPU compares some.
_places: dict[int | None, Any] = {}


@dataclass(frozen=True)
class CPUPlace:
    """The host's memory and cores."""

    def __new__(cls) -> Self:
        return _places.setdefault(None, super().__new__(cls))

    def is_cpu_place(self) -> bool:
        return True

    def is_gpu_place(self) -> bool:
        return False

    def is_cuda_pinned_place(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "Place(cpu)"


class CUDAPlace:
    """An NVIDIA GPU, by its index. If it cannot be used, making this raises and says why."""

    device_id: int

    def __new__(cls, device_id: int = 0) -> Self:
        place = super().__new__(cls)
        place.device_id = connect(operator.index(device_id)).index
        return _places.setdefault(place.device_id, place)

    def __reduce__(self) -> tuple[Any, ...]:
        return CUDAPlace, (self.device_id,)

    def is_cpu_place(self) -> bool:
        return False

    def is_gpu_place(self) -> bool:
        return True

    def is_cuda_pinned_place(self) -> bool:
        return False

    def get_device_id(self) -> int:
        """Return the index of the GPU."""
        return self.device_id

    gpu_device_id = get_device_id

    def __repr__(self) -> str:
        return f"Place(gpu:{self.device_id})"


Place: TypeAlias = CPUPlace | CUDAPlace

CPU = CPUPlace()
_default: Place = CPU


def default_place() -> Place:
    """Return the place that `set_device` chose."""
    return _default


def as_place(place: Any) -> Place:
    """Return the place that a name or a place stands for. None stands for the default."""
    if place is None:
        return _default
    if isinstance(place, CUDAPlace):
        return place
    if isinstance(place, CPUPlace) or place == "cpu":
        return CPU
    if isinstance(place, str) and (name := re.fullmatch(r"(?:gpu|cuda)(?::(\d+))?", place)):
        return CUDAPlace(int(name[1] or 0))
    raise ValueError(f"{place!r} is not a place. Use 'cpu', 'gpu', or an index as in 'gpu:1'.")


def is_compiled_with_cuda() -> bool:
    """Tell whether a GPU can be used: CuPy is installed, and a device answers."""
    return device_count() > 0


def get_device() -> str:
    """Return the name of the place that new tensors are made in, such as "cpu" or "gpu:0"."""
    return f"gpu:{_default.device_id}" if isinstance(_default, CUDAPlace) else "cpu"


def set_device(device: Any) -> Place:
    """Choose the place of new tensors for the whole process: "cpu", "gpu", "gpu:1" or a place.

    Tensors that exist stay where they are.
    """
    global _default
    _default = as_place(device)
    return _default
