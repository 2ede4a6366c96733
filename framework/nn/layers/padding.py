"""Padding layers.

`padding` is one amount for every side, or a (before, after) pair for each spatial axis, the last
axis first: [left, right, top, bottom, front, back].
"""

from typing import Any

from framework import ops
from framework.core.tensor import Tensor
from framework.nn.functional.arguments import channel_axis, check_choice
from framework.nn.layer import Layer
from framework.ops.padding import MODES
from framework.ops.sizes import as_sizes

__all__ = [
    "CircularPad1D",
    "CircularPad2D",
    "CircularPad3D",
    "ConstantPad1D",
    "ConstantPad2D",
    "ConstantPad3D",
    "Pad1D",
    "Pad2D",
    "Pad3D",
    "ReflectionPad1D",
    "ReflectionPad2D",
    "ReflectionPad3D",
    "ReplicationPad1D",
    "ReplicationPad2D",
    "ReplicationPad3D",
    "ZeroPad1D",
    "ZeroPad2D",
    "ZeroPad3D",
]


class _Pad(Layer):
    _axes: int

    def __init__(
        self,
        padding: Any,
        mode: str = "constant",
        value: float = 0.0,
        data_format: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        what = type(self).__name__
        check_choice(f"{what}: mode", mode, MODES)
        amounts = as_sizes(padding)
        if len(amounts) not in (1, 2 * self._axes):
            raise ValueError(
                f"{what}: padding must be one number or {2 * self._axes}, but is {padding!r}."
            )
        self.padding = amounts * (2 * self._axes // len(amounts))
        self.mode = mode
        self.value = value
        self.data_format = data_format or ("NCL", "NCHW", "NCDHW")[self._axes - 1]
        channel_axis(self.data_format, self._axes + 2)

    def forward(self, x: Tensor) -> Tensor:
        return ops.pad(x, self.padding, self.mode, self.value, self.data_format)


class _ConstantPad(_Pad):
    def __init__(
        self, padding: Any, value: float, data_format: str | None = None, name: str | None = None
    ) -> None:
        super().__init__(padding, "constant", value, data_format)


class _PadInOneMode(_Pad):
    _mode: str

    def __init__(
        self, padding: Any, data_format: str | None = None, name: str | None = None
    ) -> None:
        super().__init__(padding, self._mode, 0.0, data_format)


class Pad1D(_Pad):
    """Pad sequences in any mode of `functional.pad`."""

    _axes = 1


class Pad2D(_Pad):
    """Pad images in any mode of `functional.pad`."""

    _axes = 2


class Pad3D(_Pad):
    """Pad volumes in any mode of `functional.pad`."""

    _axes = 3


class ConstantPad1D(_ConstantPad, Pad1D):
    """Pad sequences with `value`."""


class ConstantPad2D(_ConstantPad, Pad2D):
    """Pad images with `value`."""


class ConstantPad3D(_ConstantPad, Pad3D):
    """Pad volumes with `value`."""


class ZeroPad1D(_PadInOneMode, Pad1D):
    """Pad sequences with zeros."""

    _mode = "constant"


class ZeroPad2D(_PadInOneMode, Pad2D):
    """Pad images with zeros."""

    _mode = "constant"


class ZeroPad3D(_PadInOneMode, Pad3D):
    """Pad volumes with zeros."""

    _mode = "constant"


class ReflectionPad1D(_PadInOneMode, Pad1D):
    """Pad sequences with their mirror image, without repeating the edge."""

    _mode = "reflect"


class ReflectionPad2D(_PadInOneMode, Pad2D):
    """Pad images with their mirror image, without repeating the edge."""

    _mode = "reflect"


class ReflectionPad3D(_PadInOneMode, Pad3D):
    """Pad volumes with their mirror image, without repeating the edge."""

    _mode = "reflect"


class ReplicationPad1D(_PadInOneMode, Pad1D):
    """Pad sequences by repeating the edge."""

    _mode = "replicate"


class ReplicationPad2D(_PadInOneMode, Pad2D):
    """Pad images by repeating the edge."""

    _mode = "replicate"


class ReplicationPad3D(_PadInOneMode, Pad3D):
    """Pad volumes by repeating the edge."""

    _mode = "replicate"


class CircularPad1D(_PadInOneMode, Pad1D):
    """Pad sequences by wrapping around."""

    _mode = "circular"


class CircularPad2D(_PadInOneMode, Pad2D):
    """Pad images by wrapping around."""

    _mode = "circular"


class CircularPad3D(_PadInOneMode, Pad3D):
    """Pad volumes by wrapping around."""

    _mode = "circular"
