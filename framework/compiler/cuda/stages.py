"""The things that a routine runs. Each works on a call's arrays, listed by slot."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from framework.compiler.cuda.code_cache import Signature, load_kernels
from framework.compiler.cuda.cublas import blas_for
from framework.compiler.cuda.lanes import assign_lanes
from framework.compiler.cuda.launches import Launch
from framework.compiler.cuda.nests import copy_launches
from framework.compiler.cuda.products import Product
from framework.compiler.fusion.liveness import Footprint, plan_scratch
from framework.compiler.fusion.op_calls import OpCall
from framework.compiler.fusion.views import SCRATCH_SLOT, Buffer, View
from framework.compiler.timeline import Span
from framework.core.cuda_driver import DEVICES, CapturedStep
from framework.core.device_array import DeviceArray, Memory, allocate, dense
from framework.core.placement import on_place
from framework.core.places import CUDAPlace
from framework.core.strides import row_major
from prim.dims import Size
from prim.observers import OBSERVERS
from prim.operand import recording

Step: TypeAlias = Launch | Product
# Queues a step, given its addresses and a lane.
_Enqueue: TypeAlias = Callable[[Sequence[int], int], None]

_ALIGNMENT = 256
# Beside the work on a larger array, its own allocation takes no time.
_LARGEST_TOGETHER = 2**20
# Launches that share memory must take turns, so a stage this small shares none.
_UNSHARED_BYTES = 128 * 2**20

# For each place, the largest scratch that some stage holds. All work there runs in turn.
_scratch: dict[CUDAPlace, tuple[int, weakref.ref[Memory]]] = {}


def views_of(step: Step) -> list[View]:
    """List all that a step reads or writes."""
    return [*step.reads, *step.writes]


def read_value(value: View | Buffer, arrays: Sequence[Any]) -> DeviceArray:
    """Return the array in a buffer's slot, or a new one for a view of that."""
    if isinstance(value, Buffer):
        return arrays[value.slot]
    x = arrays[value.buffer.slot]
    address = x.address + value.offset * x.dtype.itemsize
    return DeviceArray(x.place, x.memory, address, value.shape, value.strides, x.dtype)


class Launches:
    """Consecutive steps, queued one by one. Every buffer has a slot.

    It makes the arrays that it writes, and those of the buffers that live `together` in one block.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        place: CUDAPlace,
        together: Container[Buffer] = (),
        indirect: Container[Buffer] = (),
    ) -> None:
        self.steps = steps
        self._place = place
        self._device = DEVICES[place.device_id]
        written = dict.fromkeys(view.buffer for step in steps for view in step.writes)
        slotted = [buffer for buffer in written if buffer.slot != SCRATCH_SLOT]
        small = {x: None for x in slotted if x in together and x.nbytes <= _LARGEST_TOGETHER}
        blocks = [list(small), *([x] for x in slotted if x not in small)]
        self._blocks = [_lay_out_block(buffers) for buffers in blocks if buffers]
        signatures = {
            k: Signature(
                x.kernel, tuple(v.buffer in indirect for v in views_of(x)), len(x.integers)
            )
            for k, x in enumerate(steps)
            if isinstance(x, Launch)
        }
        kernels = load_kernels(self._device, signatures.values())
        self._enqueue: list[_Enqueue] = [
            partial(self._launch, kernels[signatures[k]], step)
            if isinstance(step, Launch)
            else partial(step.enqueue, blas_for(self._device))
            for k, step in enumerate(steps)
        ]

    def run(self, arrays: list[Any], sizes: dict[str, Size]) -> None:
        self._create(arrays)
        self._queue_all(
            [arrays[x.buffer.slot].address + x.offset * x.dtype.itemsize for x in views_of(step)]
            for step in self.steps
        )

    def _create(self, arrays: list[Any]) -> None:
        place = self._place
        for nbytes, members in self._blocks:
            if arrays[members[0][0]] is not None:  # A flag, or what an earlier stage has begun.
                continue
            memory = allocate(place, nbytes)
            for slot, start, shape, strides, dtype in members:
                address = memory.address + start
                arrays[slot] = DeviceArray(place, memory, address, shape, strides, dtype)

    def _queue_all(self, addresses: Iterable[Sequence[int]]) -> None:
        for enqueue, own in zip(self._enqueue, addresses, strict=True):
            enqueue(own, 0)

    def _launch(self, kernel: Any, step: Launch, addresses: Sequence[int], lane: int) -> None:
        self._device.launch(kernel, step.grid, step.threads, [*addresses, *step.integers], lane)


class Replay(Launches):
    """Consecutive steps, which from their second run on are one CUDA graph.

    The buffers without a slot lie in scratch. A table on the device says where the `moving` ones
    are in each call, so nothing is copied in or out but what cuBLAS reads or writes.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        place: CUDAPlace,
        together: Container[Buffer],
        fixed: Container[Buffer],
    ) -> None:
        buffers = dict.fromkeys(view.buffer for step in steps for view in views_of(step))
        moving = [x for x in buffers if x.slot != SCRATCH_SLOT and x not in fixed]
        self._moving = {buffer: position for position, buffer in enumerate(moving)}
        self._slots = [buffer.slot for buffer in moving]
        staged = list(_with_products_in_scratch(steps, self._moving))
        super().__init__(staged, place, together, self._moving)
        self.scratch_bytes = _place_buffers(self.steps)
        self._addresses: list[list[int]] | None = None
        self._graph = None

    def run(self, arrays: list[Any], sizes: dict[str, Size]) -> None:
        self._create(arrays)
        device = self._device
        table = np.array([arrays[slot].address for slot in self._slots], np.int64)
        with device.lock:
            is_first = self._addresses is None
            addresses = self._addresses = self._addresses or self._settle(arrays)
            device.write(self._table.address, table)
            if OBSERVERS:
                self._time_each(addresses)
            elif is_first:
                # Code that runs once is not worth capturing, and cuBLAS loads its kernels now.
                self._queue_all(addresses)
            else:
                self._graph = self._graph or self._capture(addresses)
                device.replay(self._graph)

    def _settle(self, arrays: Sequence[Any]) -> list[list[int]]:
        """Take the memory that stays from call to call, and list each step's addresses."""
        self._scratch = _shared_scratch(self._place, self.scratch_bytes)
        self._table = allocate(self._place, 8 * len(self._slots))

        def locate(view: View) -> list[int]:
            buffer = view.buffer
            offset = view.offset * view.dtype.itemsize
            if buffer in self._moving:
                return [self._table.address + 8 * self._moving[buffer], offset]
            holder = self._scratch if buffer.slot == SCRATCH_SLOT else arrays[buffer.slot]
            return [holder.address + buffer.start + offset]

        return [[x for view in views_of(step) for x in locate(view)] for step in self.steps]

    def _capture(self, addresses: Sequence[Sequence[int]]) -> Any:
        def blocks(views: Sequence[View]) -> list[tuple[int, int]]:
            return [(view.buffer.slot, view.buffer.start) for view in views]

        lanes = assign_lanes((blocks(step.reads), blocks(step.writes)) for step in self.steps)
        rows = zip(self._enqueue, addresses, lanes, strict=True)
        return self._device.capture([CapturedStep(partial(f, x), *lane) for f, x, lane in rows])

    def _time_each(self, addresses: Sequence[Sequence[int]]) -> None:
        for step, enqueue, own in zip(self.steps, self._enqueue, addresses, strict=True):
            with Span("kernel", step.label):
                enqueue(own, 0)
                self._device.synchronize()


def _lay_out_block(buffers: Sequence[Buffer]) -> tuple[int, list[tuple[Any, ...]]]:
    """Return a block's size, and the slot, start, shape, strides and dtype of each array in it."""
    starts = list(accumulate(map(_room_for, buffers[:-1]), initial=0))
    nbytes = starts[-1] + buffers[-1].nbytes
    pairs = zip(buffers, starts, strict=True)
    return nbytes, [(x.slot, start, x.shape, row_major(x.shape), x.dtype) for x, start in pairs]


def _room_for(buffer: Buffer) -> int:
    return buffer.nbytes + -buffer.nbytes % _ALIGNMENT


def _with_products_in_scratch(steps: Sequence[Step], moving: Container[Buffer]) -> Iterator[Step]:
    """Give each moving buffer that cuBLAS uses a twin, since it cannot look addresses up."""
    twins: dict[Buffer, Buffer] = {}

    def copy(source: Buffer, destination: Buffer) -> Iterator[Launch]:
        flat = (source.view().size,)
        return copy_launches(source.view(flat), destination.view(flat))

    def in_twins(views: Sequence[View]) -> list[View]:
        return [view._replace(buffer=twins.get(view.buffer, view.buffer)) for view in views]

    for step in steps:
        if isinstance(step, Launch):
            yield step
            continue
        read = [view.buffer for view in step.reads]
        for buffer in (view.buffer for view in views_of(step)):
            if buffer in moving and buffer not in twins:
                twins[buffer] = Buffer(buffer.shape, buffer.dtype)
                yield from copy(buffer, twins[buffer]) if buffer in read else ()
        yield step._replace(reads=in_twins(step.reads), writes=in_twins(step.writes))
        for view in step.writes:
            if view.buffer in twins:
                yield from copy(twins[view.buffer], view.buffer)


def _place_buffers(steps: Sequence[Step]) -> int:
    """Give a start to each buffer that is in scratch. Returns the bytes used."""
    uses = [[x.buffer for x in views_of(step) if x.buffer.slot == SCRATCH_SLOT] for step in steps]
    every = list(dict.fromkeys(buffer for buffers in uses for buffer in buffers))
    if sum(buffer.nbytes for buffer in every) <= _UNSHARED_BYTES:
        uses = [every]
    starts, size = plan_scratch(uses, lambda x: Footprint(_room_for(x)))
    for buffer, start in starts.items():
        buffer.start = start
    return size


def _shared_scratch(place: CUDAPlace, nbytes: int) -> Memory:
    size, reference = _scratch.get(place, (-1, None))
    memory = reference() if reference is not None and size >= nbytes else None
    if memory is None:
        memory = allocate(place, nbytes)
        _scratch[place] = nbytes, weakref.ref(memory)
    return memory


class EagerCall:
    """One op that runs as it would in eager code."""

    def __init__(self, call: OpCall, place: CUDAPlace) -> None:
        self.call = call
        self._place = place

    def run(self, arrays: list[Any], sizes: dict[str, Size]) -> None:
        """Call the op. `sizes` holds the dimensions that depend on data, and gains new ones."""
        call = self.call
        with recording(None):
            operands = [read_value(x, arrays) for x in call.operands]
            results = call.op.run(operands, call.attrs_for(sizes))
            results = results if call.op.multiple else [results]
            for buffer, result in zip(call.results, results, strict=True):
                array = arrays[buffer.slot] = dense(on_place(result, self._place))
                call.check_result(array, buffer, sizes)
