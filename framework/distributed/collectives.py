"""Collectives that leave their results in the caller's tensors and lists.

Each has finished when it returns, whatever `sync_op` says. As in Paddle, no gradient crosses
ranks: `fw.parallel` has collectives that differentiate.
"""

import copy
import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import prim
from framework import ops
from framework.core.mapped_axes import MappedAxis
from framework.core.tensor import Tensor, constant, wrap
from framework.distributed.group import Group, checked_group
from framework.parallel import exchanges
from framework.parallel.mpi import world
from prim.dtypes import bool_
from prim.errors import DTypeError, ShapeError


class ReduceOp(enum.IntEnum):
    """How `all_reduce`, `reduce` and `reduce_scatter` combine the ranks' tensors."""

    SUM = 0
    MAX = 1
    MIN = 2
    PROD = 3
    AVG = 4


_REDUCTIONS: dict[ReduceOp, Callable[..., Tensor]] = {
    ReduceOp.MAX: ops.max,
    ReduceOp.MIN: ops.min,
    ReduceOp.PROD: ops.prod,
}


class Task:
    """A collective that has finished."""

    def wait(self) -> bool:
        """Return at once."""
        return True

    def is_completed(self) -> bool:
        """Say that the results are in place."""
        return True


class _Call:
    """One rank's part in one collective. Ranks compare its name and options before they send."""

    def __init__(self, caller: str, group: Group | None, **options: Any) -> None:
        group = checked_group(group)
        self.rank = group.rank
        self.size = group.world_size
        self._caller = caller
        for option in options.keys() & {"src", "dst"}:
            if options[option] not in group.ranks:
                raise ValueError(
                    f"{caller}: {option} is {options[option]}, but the ranks are {group.ranks}."
                )
        described = ", ".join(f"{option}={value}" for option, value in options.items())
        self._name = f"distributed.{caller}({described})"

    def gathered(self, x: Tensor) -> Tensor:
        """Stack every rank's tensor along a new first axis."""
        received = self._send(exchanges.all_gather, x)
        return received if self.size > 1 else received.unsqueeze(0)

    def reduced(self, x: Tensor, op: ReduceOp) -> Tensor:
        """Combine every rank's tensor."""
        if op in _REDUCTIONS:
            return _REDUCTIONS[op](self.gathered(x), axis=0).astype(x.dtype)
        if op is ReduceOp.SUM:
            counts = self._checked(x).astype("int64") if x.dtype == bool_ else x
            return self._send(exchanges.all_reduce, counts).astype(x.dtype)
        if self._checked(x).dtype.kind in "biu":
            raise DTypeError(f"{self._caller}: a tensor of {x.dtype} cannot hold an average.")
        # Divided first, as a float16 sum could overflow.
        return self._send(exchanges.all_reduce, x / self.size)

    def from_rank(self, x: Tensor, source: int) -> Tensor:
        """Return one rank's tensor."""
        pairs = tuple((source, target) for target in range(self.size))
        return self._send(exchanges.permute, x, pairs)

    def exchanged(self, parts: Sequence[Tensor] | None) -> Tensor:
        """Send part `r` to rank `r`, and stack what arrives."""
        return self._send(exchanges.all_to_all, self.stacked(parts))

    def stacked(self, parts: Sequence[Tensor] | None) -> Tensor:
        """Stack a list that has a tensor for each rank."""
        if parts is None or len(parts) != self.size:
            raise ValueError(
                f"{self._caller}: the list must have a tensor for each of the {self.size} ranks, "
                f"but it has {0 if parts is None else len(parts)}."
            )
        return ops.stack(list(parts))

    def objects(self, own: Any) -> list[Any]:
        """List a copy of what each rank passes."""
        if self.size == 1:
            return [copy.deepcopy(own)]
        return world().all_gather_objects(self._name, own)

    def store(self, tensor: Tensor, result: Tensor) -> Task:
        """Give `tensor` these elements. It keeps its history, so `backward()` is as before."""
        if self._checked(tensor).shape != result.shape or tensor.dtype != result.dtype:
            raise ShapeError(
                f"{self._caller}: the result is {result.dtype}{result.shape}, "
                f"but the tensor for it is {tensor.dtype}{tensor.shape}."
            )
        if tensor.is_leaf:
            tensor.set_value(result)
        else:
            finite = ops.where(ops.isfinite(tensor), tensor, 0)
            tensor[...] = result + (finite - finite.detach())
        return Task()

    def _send(self, op: exchanges.Exchange, x: Tensor, pattern: Any = None) -> Tensor:
        value = prim.stop_gradient(self._checked(x).value)
        if self.size == 1:
            return wrap(value)
        axis = MappedAxis(self._name, self.size, "mpi")
        position = constant(np.asarray(self.rank, np.int64))
        return wrap(op(value, position, axis=axis, pattern=pattern))

    def _checked(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{self._caller}: expected a tensor, not a {type(x).__name__}.")
        return x


def _fill(tensors: list[Tensor], stack: Tensor) -> Task:
    tensors[:] = ops.unbind(stack)
    return Task()


def all_reduce(
    tensor: Tensor, op: int = ReduceOp.SUM, group: Group | None = None, sync_op: bool = True
) -> Task:
    """Replace `tensor`, on every rank, with the reduction of all ranks' tensors."""
    call = _Call("all_reduce", group, op=ReduceOp(op).name)
    return call.store(tensor, call.reduced(tensor, ReduceOp(op)))


def reduce(
    tensor: Tensor,
    dst: int,
    op: int = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Do as `all_reduce` on rank `dst`. The other ranks' tensors stay as they are."""
    call = _Call("reduce", group, dst=dst, op=ReduceOp(op).name)
    result = call.reduced(tensor, ReduceOp(op))
    return call.store(tensor, result) if call.rank == dst else Task()


def reduce_scatter(
    tensor: Tensor,
    tensor_list: Sequence[Tensor],
    op: int = ReduceOp.SUM,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Replace `tensor`, on rank `r`, with the reduction of all ranks' `tensor_list[r]`."""
    call = _Call("reduce_scatter", group, op=ReduceOp(op).name)
    return call.store(tensor, call.reduced(call.stacked(tensor_list), ReduceOp(op))[call.rank])


def broadcast(tensor: Tensor, src: int, group: Group | None = None, sync_op: bool = True) -> Task:
    """Replace `tensor`, on every rank, with that of rank `src`."""
    call = _Call("broadcast", group, src=src)
    return call.store(tensor, call.from_rank(tensor, src))


def scatter(
    tensor: Tensor,
    tensor_list: Sequence[Tensor] | None = None,
    src: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Replace `tensor`, on rank `r`, with the `tensor_list[r]` of rank `src`."""
    call = _Call("scatter", group, src=src)
    parts = tensor_list if call.rank == src else [tensor] * call.size
    return call.store(tensor, call.exchanged(parts)[src])


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Group | None = None, sync_op: bool = True
) -> Task:
    """Make `tensor_list` hold every rank's `tensor`, in the order of the ranks."""
    return _fill(tensor_list, _Call("all_gather", group).gathered(tensor))


def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int = 0,
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Do as `all_gather` on rank `dst`. The other ranks need no `gather_list`."""
    call = _Call("gather", group, dst=dst)
    stack = call.gathered(tensor)
    if call.rank != dst:
        return Task()
    if gather_list is None:
        raise ValueError(f"gather: rank {dst} receives the tensors, so it needs a gather_list.")
    return _fill(gather_list, stack)


def alltoall(
    out_tensor_list: list[Tensor],
    in_tensor_list: Sequence[Tensor],
    group: Group | None = None,
    sync_op: bool = True,
) -> Task:
    """Make `out_tensor_list`, on rank `r`, hold every rank's `in_tensor_list[r]`."""
    return _fill(out_tensor_list, _Call("alltoall", group).exchanged(in_tensor_list))


def all_gather_object(object_list: list[Any], obj: Any, group: Group | None = None) -> None:
    """Append to `object_list` a copy of every rank's `obj`, which must be picklable."""
    object_list.extend(_Call("all_gather_object", group).objects(obj))


def broadcast_object_list(object_list: list[Any], src: int, group: Group | None = None) -> None:
    """Make `object_list` hold copies of those of rank `src`, which must be picklable."""
    call = _Call("broadcast_object_list", group, src=src)
    object_list[:] = call.objects(object_list if call.rank == src else None)[src]


def barrier(group: Group | None = None) -> None:
    """Wait until every rank has made this call."""
    _Call("barrier", group).objects(None)
