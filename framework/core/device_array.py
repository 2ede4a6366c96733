"""Arrays in the memory of a GPU, and the copies to and from it."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from framework.core.cuda_driver import DEVICES, Strided
from framework.core.lru_cache import LRUCache
from framework.core.places import CUDAPlace
from framework.core.strides import row_major, without_repeats
from prim.dtypes import DType, as_dtype
from prim.families import Elementwise
from prim.families.elementwise import ANY
from prim.op import Op
from prim.operand import RECORDER, Attrs, Operand

# An array this small, such as a number or a key, is uploaded once and not for each op.
_SMALL_BYTES = 256
_small: LRUCache[tuple[int, bytes], Memory] = LRUCache(4096)
_row_major = lru_cache(maxsize=4096)(row_major)


class Memory:
    """A block of device memory, which arrays may share.

    Attributes:
        contents: Its bytes, if it is a small upload, so that reading it needs no copy.
        is_foreign: Whether another library shares it, and so may write to it.
    """

    __slots__ = ("__weakref__", "address", "contents", "is_foreign", "owner")

    def __init__(self, owner: Any, address: int) -> None:
        self.owner = owner
        self.address = address
        self.contents: bytes | None = None
        self.is_foreign = False


def allocate(place: CUDAPlace, nbytes: int) -> Memory:
    """Take a block of a GPU's memory, which is given back when nothing refers to it."""
    return Memory(*DEVICES[place.device_id].allocate(nbytes))


class DeviceArray(Operand):
    """Strided elements on a GPU. It lies where a NumPy array would, beneath every engine.

    Ops run on it through its kernel table. `address` is that of its first element, and the strides
    count elements.
    """

    __slots__ = ("__weakref__", "address", "dtype", "memory", "place", "shape", "strides")
    level = -1
    shape: tuple[int, ...]

    def __init__(
        self,
        place: CUDAPlace,
        memory: Memory,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
    ) -> None:
        self.place = place
        self.memory = memory
        self.address = address
        self.shape = shape
        self.strides = strides
        self.dtype = dtype

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        recorder = RECORDER.get()
        return op.run(operands, attrs) if recorder is None else recorder.record(op, operands, attrs)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether the elements are adjacent and in row-major order."""
        dense_strides = _row_major(self.shape)
        if self.strides == dense_strides:
            return True
        axes = zip(self.shape, self.strides, dense_strides, strict=True)
        return 0 in self.shape or all(size == 1 or found == wanted for size, found, wanted in axes)

    def tobytes(self) -> bytes | None:
        """Return the elements' bytes if the host knows them, and None if only the GPU does."""
        return None if self.memory.contents is None else download(self).tobytes()

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(download(self))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"NumPy was given an array on {self.place}. Write this code in ops, "
            "or move its tensors with .cpu()."
        )

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.place}>"


# Gives the same elements in new memory, in row-major order. No graph holds it.
dense_copy = Elementwise("dense_copy", doc="", kernel=np.array, partials=[None], accepts=ANY)


def dense(array: DeviceArray) -> DeviceArray:
    """Return the array in row-major order, which may need a copy."""
    return array if array.is_dense else dense_copy.run([array], {})


def upload(values: Any, place: CUDAPlace) -> DeviceArray:
    """Copy a NumPy array to a GPU. What it repeats by broadcasting is copied once."""
    array = np.asarray(values)
    distinct = np.asarray(without_repeats(array), order="C")
    key = (place.device_id, distinct.tobytes()) if distinct.nbytes <= _SMALL_BYTES else None
    memory = None if key is None else _small.get(key)
    if memory is None:
        memory = allocate(place, distinct.nbytes)
        if distinct.size:
            DEVICES[place.device_id].write(memory.address, distinct)
        if key is not None:
            memory.contents = key[1]
            _small.put(key, memory)
    axes = zip(array.shape, distinct.shape, row_major(distinct.shape), strict=True)
    strides = tuple(stride if size == kept else 0 for size, kept, stride in axes)
    return DeviceArray(place, memory, memory.address, array.shape, strides, array.dtype)


def download(array: DeviceArray) -> np.ndarray:
    """Copy an array to the host, which waits for the GPU. The result may repeat elements."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    itemsize = array.dtype.itemsize
    strides = [stride * itemsize for stride in array.strides]
    if (contents := array.memory.contents) is not None:
        start = array.address - array.memory.address
        return np.ndarray(array.shape, array.dtype, contents, start, strides)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True)]
    nbytes = sum(map(abs, reaches)) + itemsize
    if nbytes > 4 * array.size * itemsize:  # Mostly gaps, as in one column of a matrix.
        return download(dense_copy.run([array], {}, observed=True))
    before = -sum(reach for reach in reaches if reach < 0)
    block = np.empty(nbytes // itemsize, array.dtype)
    DEVICES[array.place.device_id].read(block, array.address - before)
    return np.ndarray(array.shape, array.dtype, block, before, strides)


def as_strided(array: DeviceArray) -> Strided:
    """Describe an array for the driver."""
    strides = tuple(stride * array.dtype.itemsize for stride in array.strides)
    index = array.place.device_id
    return Strided(array.memory, index, array.address, array.shape, strides, array.dtype)


def from_strided(array: Strided) -> DeviceArray:
    """View an array that the driver has described."""
    dtype = as_dtype(array.dtype)
    strides = tuple(stride // dtype.itemsize for stride in array.strides)
    memory = Memory(array.owner, array.address)
    place = CUDAPlace(array.device_id)
    return DeviceArray(place, memory, array.address, array.shape, strides, dtype)


def owns_memory(array: DeviceArray) -> bool:
    """Tell whether the array is in row-major order, in memory that nothing else can see."""
    is_alone = _memory_references(array) == _ONE_HOLDER
    return is_alone and array.is_dense and not array.memory.is_foreign and not array.memory.contents


def _memory_references(array: Any) -> int:
    return sys.getrefcount(array.memory)


# Measured, because what a count includes differs between versions of Python.
_ONE_HOLDER = _memory_references(DeviceArray(None, Memory(None, 0), 0, (), (), None))  # type: ignore[arg-type]
