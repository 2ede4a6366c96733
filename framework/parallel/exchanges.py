"""The four linear ops that every collective is built from, and that are each other's transposes.

Besides its data, each takes the replica's position along the axis. That operand leads the op to
whatever carries the axis, through any transforms in between: under `vmap` it is batched at that
`vmap`'s level, and at no other. The ops mean nothing outside a map, so they are not registered.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

import prim
from framework.calculus.batching import Shared
from framework.core.mapped_axes import MappedAxis
from framework.core.placement import Array, on_host, on_place, place_of, zeros_beside
from framework.parallel.mpi import world
from framework.parallel.teams import Team, membership
from prim.layout import add_up, batch_all, expand_dims, move_axis
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.shapes import Type, type_of
from prim.value import Value

# Replicas that communicate separately, or None for all together.
Groups: TypeAlias = tuple[tuple[int, ...], ...] | None


class Exchange(Op):
    """Sends data along `axis`, by a `pattern` that is `Groups` unless the op says otherwise."""

    linear = True
    effectful = True
    reentrant = True

    def __init__(self, name: str) -> None:
        super().__init__(name, doc=type(self).__doc__ or "", kernel=self._kernel)

    def received(self, sent: Sequence[Value], rank: int, pattern: Any) -> Value:
        """Compute one replica's result from the operands of all."""
        raise NotImplementedError

    def across(self, stack: Value, pattern: Any) -> Value | Shared:
        """Compute the results of all from the operands of all, both along axis 0."""
        raise NotImplementedError

    def transpose(self, cotangent: Value, position: Value, attrs: Attrs) -> Value:
        return self(cotangent, position, **attrs)

    def exchange(self, team: Team, rank: int, x: Value, attrs: Attrs) -> Value:
        """Compute the result for a member of a team, whose other members make this call too."""
        sent = team.meet(rank, self._describe_call(x, attrs), x)
        return self.received(sent, rank, attrs["pattern"])

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        return types[0]

    def saves(self, wanted: Flags) -> tuple[Flags, bool]:
        return (False, True), False

    def vjp(
        self, cotangent: Any, operands: Sequence[Value], out: Any, wanted: Flags, attrs: Attrs
    ) -> Any:
        return [self.transpose(cotangent, operands[1], attrs), None]

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        return self(tangents[0], operands[1], **attrs)

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        if batched[1]:
            assert attrs["axis"].backend == "vmap", (
                "only the vmap that an axis belongs to batches its position"
            )
            return self.across(batch_all(operands, batched)[0], attrs["pattern"])
        return move_axis(self(move_axis(operands[0], 0, -1), operands[1], **attrs), -1, 0)

    def _kernel(self, x: Array, _position: Array, **attrs: Any) -> Array:
        return on_place(self._exchange_on_host(on_host(x), attrs), place_of(x))

    def _exchange_on_host(self, x: np.ndarray, attrs: Attrs) -> np.ndarray:
        axis: MappedAxis = attrs["axis"]
        if axis.backend == "mpi":
            world().agree(self._describe_call(x, attrs))
            return getattr(world(), self.name)(np.asarray(x), attrs["pattern"])
        member = membership(axis.name)
        if member is None or axis.backend == "vmap":
            raise RuntimeError(
                f"A collective over axis {axis.name!r} ran outside the map that the axis "
                "belongs to."
            )
        # A copy, since compiled code may reuse the buffer while a slower replica still reads it.
        return np.asarray(self.exchange(*member, np.array(x), attrs))

    def _describe_call(self, x: Value, attrs: Attrs) -> str:
        pattern = "" if attrs["pattern"] is None else f" among {attrs['pattern']}"
        return f"{self.name} of {type_of(x)} over {attrs['axis'].name!r}{pattern}"


class AllReduce(Exchange):
    """Sums the operands of the group."""

    def received(self, sent: Sequence[Value], rank: int, pattern: Groups) -> Value:
        return prim.reduce_sum(all_gather.received(sent, rank, pattern), 0)

    def across(self, stack: Value, pattern: Groups) -> Value | Shared:
        if pattern is None:
            return Shared(prim.reduce_sum(stack, 0))
        return prim.reduce_sum(prim.gather(stack, _members(stack.shape[0], pattern)), 1)


class AllGather(Exchange):
    """Stacks the operands of the group along a new first axis."""

    def infer(self, types: Sequence[Type], attrs: Attrs) -> Type:
        return Type((group_size(attrs["axis"], attrs["pattern"]), *types[0].shape), types[0].dtype)

    def received(self, sent: Sequence[Value], rank: int, pattern: Groups) -> Value:
        return stacked([sent[other] for other in _group_of(rank, len(sent), pattern)])

    def across(self, stack: Value, pattern: Groups) -> Value | Shared:
        if pattern is None:
            return Shared(prim.identity(stack))
        return prim.gather(stack, _members(stack.shape[0], pattern))

    def transpose(self, cotangent: Value, position: Value, attrs: Attrs) -> Value:
        return prim.reduce_sum(all_to_all(cotangent, position, **attrs), 0)


class AllToAll(Exchange):
    """Makes row `j` of the group's member `i` row `i` of member `j`."""

    def received(self, sent: Sequence[Value], rank: int, pattern: Groups) -> Value:
        group = _group_of(rank, len(sent), pattern)
        window = {"axis": 0, "start": group.index(rank), "size": 1, "step": 1}
        return prim.concat(*(prim.slice_axis(sent[other], **window) for other in group), axis=0)

    def across(self, stack: Value, pattern: Groups) -> Value:
        if pattern is None:
            return move_axis(stack, 0, 1)
        members = _members(stack.shape[0], pattern)
        places = np.array([[list(group).index(rank)] for rank, group in enumerate(members)])
        return prim.gather(stack, members, places)


class Permute(Exchange):
    """Sends along the (source, target) pairs in `pattern`. Any other replica gets zeros."""

    def received(self, sent: Sequence[Value], rank: int, pattern: Any) -> Value:
        arrived = add_up([sent[source] for source, target in pattern if target == rank])
        return zeros_beside(sent[rank]) if arrived is None else prim.identity(arrived)

    def across(self, stack: Value, pattern: Any) -> Value:
        sources = np.full(stack.shape[0], -1)
        for source, target in pattern:
            sources[target] = source
        is_target: Any = (sources >= 0).reshape(-1, *[1] * (stack.ndim - 1))
        return prim.where(is_target, prim.gather(stack, sources), np.zeros((), stack.dtype))

    def transpose(self, cotangent: Value, position: Value, attrs: Attrs) -> Value:
        backwards = tuple((target, source) for source, target in attrs["pattern"])
        return self(cotangent, position, axis=attrs["axis"], pattern=backwards)


all_reduce = AllReduce("all_reduce")
all_gather = AllGather("all_gather")
all_to_all = AllToAll("all_to_all")
permute = Permute("permute")


def group_size(axis: MappedAxis, groups: Groups) -> Any:
    """Count the replicas that communicate with each other."""
    return axis.size if groups is None else len(groups[0])


def stacked(values: Sequence[Value]) -> Value:
    """Stack the values along a new first axis."""
    return prim.concat(*(expand_dims(value, 0) for value in values), axis=0)


def _group_of(rank: int, size: int, groups: Groups) -> Sequence[int]:
    return range(size) if groups is None else next(group for group in groups if rank in group)


def _members(size: int, groups: Groups) -> np.ndarray:
    """Make a table whose row `r` lists the group of replica `r`."""
    return np.array([_group_of(rank, size, groups) for rank in range(size)])
