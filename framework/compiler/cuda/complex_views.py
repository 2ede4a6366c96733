"""Views a GPU's complex array as pairs of reals, and back. No kernel knows a complex dtype."""

from collections.abc import Callable
from typing import Any

import prim
from framework.core.device_array import DeviceArray, dense_copy
from prim.dtypes import complex_dtype, real_dtype
from prim.layout import widened
from prim.op import Op


def _as_real(z: DeviceArray) -> DeviceArray:
    strides = (*(2 * stride for stride in z.strides), 1)
    return DeviceArray(z.place, z.memory, z.address, (*z.shape, 2), strides, real_dtype(z.dtype))


def _as_complex(pairs: DeviceArray) -> DeviceArray:
    x: Any = widened(pairs)
    if x.strides[-1] != 1 or any(stride % 2 for stride in x.strides[:-1]):
        x = dense_copy(x)
    strides = tuple(stride // 2 for stride in x.strides[:-1])
    return DeviceArray(x.place, x.memory, x.address, x.shape[:-1], strides, complex_dtype(x.dtype))


COMPLEX_VIEWS: dict[Op, Callable[[DeviceArray], DeviceArray]] = {
    prim.as_real: _as_real,
    prim.as_complex: _as_complex,
}
