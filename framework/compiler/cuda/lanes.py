"""Spreads launches over streams, so that a captured graph can run independent ones together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from framework.core.cuda_driver import LANES

# What a launch reads, and what it writes.
Footprint = tuple[Sequence[Hashable], Sequence[Hashable]]


def assign_lanes(footprints: Iterable[Footprint]) -> Iterator[tuple[int, list[int]]]:
    """Yield each launch's lane, and the earlier launches in other lanes that it must wait for."""
    lanes: list[int] = []
    latest = dict.fromkeys(range(1, LANES), -1)
    for number, needed in enumerate(_dependencies(footprints)):
        # It continues a chain if it can, and otherwise takes the lane that has rested longest.
        continued = [k for k in needed if latest[lanes[k]] == k]
        lane = lanes[max(continued)] if continued else min(latest, key=latest.__getitem__)
        # A lane runs in order, so its last launch stands for the others.
        awaited = {lanes[k]: k for k in sorted(needed) if lanes[k] != lane}
        lanes.append(lane)
        latest[lane] = number
        yield lane, list(awaited.values())


def _dependencies(footprints: Iterable[Footprint]) -> Iterator[set[int]]:
    writer: dict[Hashable, int] = {}
    readers: defaultdict[Hashable, list[int]] = defaultdict(list)
    for number, (reads, writes) in enumerate(footprints):
        needed = {writer[block] for block in (*reads, *writes) if block in writer}
        for block in writes:
            needed.update(readers.pop(block, ()))
            writer[block] = number
        for block in reads:
            readers[block].append(number)
        yield needed
