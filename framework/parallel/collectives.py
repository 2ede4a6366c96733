"""Communication along a named axis of `pmap` or `vmap`.

Each collective takes a tree, and differentiates to any order. `axis_index_groups` splits the
replicas into groups of one size that communicate separately.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import prim
from framework import tree
from framework.core.host_state import guarded
from framework.core.mapped_axes import mapped_axes, position_along
from framework.core.placement import creation_place, moved
from framework.core.tensor import Tensor, wrap
from framework.ops.arguments import as_inexact, as_value
from framework.parallel import exchanges
from framework.parallel.switches import FAKING
from prim.dtypes import bool_, float16, float32, int64
from prim.errors import ShapeError
from prim.layout import astype, move_axis, reshaped
from prim.shapes import normalise_axis
from prim.value import Value

IndexGroups: TypeAlias = Sequence[Sequence[int]] | None


class _Channel:
    """One named axis, as one collective call sees it. `size` is that of a group."""

    def __init__(self, caller: str, name: Hashable, groups: IndexGroups = None) -> None:
        axes = mapped_axes()
        depths = [
            depth for depth, axis in enumerate(axes) if axis.name == name and name is not None
        ]
        if not depths:
            bound = [axis.name for axis in axes if axis.name is not None]
            raise NameError(
                f"{caller}: unbound axis name {name!r}. "
                f"The enclosing pmap and vmap calls bind {bound}."
            )
        self._caller = caller
        self.axis = axes[depths[-1]]
        self.position = position_along(depths[-1])
        self.pattern: Any = None if groups is None else self._checked(groups)
        self.size = exchanges.group_size(self.axis, self.pattern)

    def send(self, op: exchanges.Exchange, value: Value) -> Value:
        return op(value, self.position, axis=self.axis, pattern=self.pattern)

    def split(self, value: Value, axis: int, tiled: bool) -> Value:
        """Make a row for each member of the group: an entry along `axis`, or a chunk if `tiled`."""
        axis = normalise_axis(axis, value.ndim)
        length = value.shape[axis]
        fits = length % self.size == 0 if tiled else length == self.size
        if not fits:
            needed = f"a multiple of {self.size}" if tiled else self.size
            raise ShapeError(
                f"{self._caller}: axis {axis} of shape {list(value.shape)} must have size {needed}."
            )
        if tiled:
            chunks = (self.size, length // self.size)
            value = reshaped(value, (*value.shape[:axis], *chunks, *value.shape[axis + 1 :]))
        return move_axis(value, axis, 0)

    def join(self, rows: Value, axis: int, tiled: bool) -> Value:
        """Undo `split`."""
        axis = normalise_axis(axis, rows.ndim - tiled)
        value = move_axis(rows, 0, axis)
        if not tiled:
            return value
        shape = value.shape
        return reshaped(value, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))

    def _checked(self, groups: Sequence[Sequence[int]]) -> exchanges.Groups:
        faking = guarded("fake_pmap", FAKING.get)
        if faking is not None and faking.ignore_axis_index_groups:
            return None
        checked = tuple(tuple(map(operator.index, group)) for group in groups)
        ranks = sorted(rank for group in checked for rank in group)
        if ranks != list(range(self.axis.size)) or len(set(map(len, checked))) != 1:
            raise ValueError(
                f"{self._caller}: axis_index_groups must split the {self.axis.size} replicas "
                f"into groups of one size, but it is {groups}."
            )
        return checked


def _channels(caller: str, names: Hashable, groups: IndexGroups = None) -> list[_Channel]:
    if not isinstance(names, tuple | list) or any(axis.name == names for axis in mapped_axes()):
        return [_Channel(caller, names, groups)]
    if groups is not None and len(names) != 1:
        raise ValueError(f"{caller}: axis_index_groups needs a single axis name, but got {names}.")
    return [_Channel(caller, name, groups) for name in names]


def _map_values(x: Any, function: Callable[[Value], Value]) -> Any:
    return tree.map(lambda leaf: wrap(function(as_value(leaf))), x)


def _summable(value: Value) -> Value:
    return astype(value, int64) if value.dtype == bool_ else value


def _all_reduce(channels: list[_Channel], value: Value) -> Value:
    for channel in channels:
        value = channel.send(exchanges.all_reduce, _summable(value))
    return value


def psum(x: Any, axis_name: Hashable, *, axis_index_groups: IndexGroups = None) -> Any:
    """Sum over the replicas, along one axis name or a tuple of them. Booleans sum as integers."""
    channels = _channels("psum", axis_name, axis_index_groups)
    return _map_values(x, lambda value: _all_reduce(channels, value))


def pmean(x: Any, axis_name: Hashable, *, axis_index_groups: IndexGroups = None) -> Any:
    """Average over the replicas."""
    channels = _channels("pmean", axis_name, axis_index_groups)
    count = math.prod(channel.size for channel in channels)

    def mean(value: Value) -> Value:
        value = as_inexact(wrap(value))
        # A float16 sum could overflow.
        total = _all_reduce(channels, astype(value, float32) if value.dtype == float16 else value)
        divisor = prim.size_value(size=count, dtype=total.dtype)
        return astype(prim.divide(total, divisor), value.dtype)

    return _map_values(x, mean)


def _gather_and_reduce(reduce: Callable[..., Value], x: Any, channels: list[_Channel]) -> Any:
    def reduced(value: Value) -> Value:
        for channel in channels:
            value = channel.send(exchanges.all_gather, value)
        return reduce(value, range(len(channels)))

    return _map_values(x, reduced)


def pmax(x: Any, axis_name: Hashable, *, axis_index_groups: IndexGroups = None) -> Any:
    """Take the elementwise maximum over the replicas. Ties share the gradient equally."""
    return _gather_and_reduce(prim.reduce_max, x, _channels("pmax", axis_name, axis_index_groups))


def pmin(x: Any, axis_name: Hashable, *, axis_index_groups: IndexGroups = None) -> Any:
    """Take the elementwise minimum over the replicas. Ties share the gradient equally."""
    return _gather_and_reduce(prim.reduce_min, x, _channels("pmin", axis_name, axis_index_groups))


def all_gather(
    x: Any,
    axis_name: Hashable,
    *,
    axis_index_groups: IndexGroups = None,
    axis: int = 0,
    tiled: bool = False,
) -> Any:
    """Stack every replica's `x` at `axis`, or concatenate them along it if `tiled`."""
    channel = _Channel("all_gather", axis_name, axis_index_groups)
    return _map_values(
        x, lambda value: channel.join(channel.send(exchanges.all_gather, value), axis, tiled)
    )


def psum_scatter(
    x: Any,
    axis_name: Hashable,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: IndexGroups = None,
    tiled: bool = False,
) -> Any:
    """Give replica `r` entry `r` of `psum(x)` along `scatter_dimension`; a chunk if `tiled`."""
    channel = _Channel("psum_scatter", axis_name, axis_index_groups)

    def own_part(value: Value) -> Value:
        rows = channel.split(_summable(value), scatter_dimension, tiled)
        return prim.reduce_sum(channel.send(exchanges.all_to_all, rows), 0)

    return _map_values(x, own_part)


def all_to_all(
    x: Any,
    axis_name: Hashable,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: IndexGroups = None,
    tiled: bool = False,
) -> Any:
    """Give replica `r` entry `r` along `split_axis` from every replica, stacked at `concat_axis`.

    If `tiled`, the parts are chunks, and are concatenated.
    """
    channel = _Channel("all_to_all", axis_name, axis_index_groups)

    def exchanged(value: Value) -> Value:
        rows = channel.send(exchanges.all_to_all, channel.split(value, split_axis, tiled))
        return channel.join(rows, concat_axis, tiled)

    return _map_values(x, exchanged)


def pswapaxes(
    x: Any, axis_name: Hashable, axis: int, *, axis_index_groups: IndexGroups = None
) -> Any:
    """Swap the mapped axis of `x` with `axis`."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: Any, axis_name: Hashable, perm: Sequence[Sequence[int]]) -> Any:
    """Send `x` along each (source, target) pair. A replica that is no target gets zeros."""
    channel = _Channel("ppermute", axis_name)
    channel.pattern = tuple(
        (operator.index(source), operator.index(target)) for source, target in perm
    )
    for ranks in zip(*channel.pattern, strict=True):
        if len(set(ranks)) != len(ranks) or not all(0 <= rank < channel.size for rank in ranks):
            raise ValueError(
                f"ppermute: sources and targets must be unique and below {channel.size}, "
                f"but got {perm}."
            )
    return _map_values(x, lambda value: channel.send(exchanges.permute, value))


def pshuffle(x: Any, axis_name: Hashable, perm: Sequence[int]) -> Any:
    """Give replica `r` the `x` of replica `perm[r]`."""
    size = _Channel("pshuffle", axis_name).size
    if sorted(perm) != list(range(size)):
        raise ValueError(
            f"pshuffle: perm must be a permutation of the {size} replicas, but it is {perm}."
        )
    return ppermute(x, axis_name, [(source, target) for target, source in enumerate(perm)])


def axis_index(axis_name: Hashable) -> Tensor:
    """Return this replica's position along the axis, as an int64 tensor."""
    return wrap(moved(prim.identity(_Channel("axis_index", axis_name).position), creation_place()))


def axis_size(axis_name: Hashable) -> int:
    """Count the replicas along one axis, or along a tuple of them."""
    return math.prod(channel.size for channel in _channels("axis_size", axis_name))
