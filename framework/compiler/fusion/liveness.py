"""Lets values whose lives do not overlap share memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Footprint(NamedTuple):
    """The room that a value takes. It can take over only from a value with an equal footprint."""

    nbytes: int
    layout: Hashable = None


def plan_scratch(
    uses: Sequence[Sequence[Item]], footprint: Callable[[Item], Footprint]
) -> tuple[dict[Item, int], int]:
    """Lay values out in one block, each in room that is its own from its first use to its last.

    `uses` lists the values that each step reads or writes. Returns the byte at which each value
    starts, and the size of the block.
    """
    last_use = {item: step for step, items in enumerate(uses) for item in items}
    footprints = {item: footprint(item) for item in last_use}
    free: defaultdict[Footprint, list[int]] = defaultdict(list)
    starts: dict[Item, int] = {}
    end = 0
    for step, items in enumerate(uses):
        for item in items:
            if item in starts:
                continue
            if vacant := free[footprints[item]]:
                # The room freed last is the likeliest to be in cache.
                starts[item] = vacant.pop()
            else:
                starts[item] = end
                end += footprints[item].nbytes
        for item in dict.fromkeys(items):
            if last_use[item] == step:
                free[footprints[item]].append(starts[item])
    return starts, end
