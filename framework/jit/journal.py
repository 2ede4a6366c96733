"""What a traced function read and wrote of the state outside it. Every write can be undone."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from framework.compiler.decisions import Decision
from framework.core.tensor import Tensor
from framework.jit.guards import (
    LRU_CACHE,
    MISSING,
    Location,
    PythonGuards,
    container_type,
    contents,
    has_contents,
    list_item,
    restore_contents,
    same,
)
from framework.jit.obstacles import Doubt, TraceObstacle
from framework.jit.provenance import MadeObjects, holds_symbols, is_symbolic, running_line
from framework.jit.purity import CONSTANTS
from prim.operand import RECORDER

# Every call compares what was read, and beyond these sizes that would cost more than most steps.
MAX_ITEMS = 20_000
MAX_BYTES = 2**24


@dataclass(slots=True)
class _Write:
    location: Location
    before: Any
    line: str | None
    # Whether the function only ever adds a constant to it.
    is_counter: bool
    after: Any = MISSING


@dataclass(slots=True)
class _Snapshot:
    container: Any
    base: Any
    before: tuple[Any, ...]
    line: str | None
    # If not, the function only appends to it.
    is_read: bool = False
    after: tuple[Any, ...] = ()


class Effects(NamedTuple):
    """What becomes of a function's writes in the calls that skip its Python."""

    # Each call repeats these.
    assignments: list[tuple[Location, Any]]
    # What the function appends or prints to, which no call repeats, as a phrase.
    skipped: str | None


class Journal:
    """Takes each read and write of outside state, just before it happens."""

    def __init__(self, made: MadeObjects) -> None:
        self._made = made
        self._reads: dict[Any, tuple[Location, Any]] = {}
        self._writes: dict[Any, _Write] = {}
        self._snapshots: dict[int, _Snapshot] = {}
        # The objects that were found in outside state, by id, with their names.
        self._found: dict[int, tuple[Any, str]] = {}
        # The locations that held an empty container to which nothing else referred.
        self._private: set[Any] = set()
        # A location that was loaded for an update such as `calls += 1`, which is not yet stored.
        self._counting: Location | None = None
        self._printed: str | None = None
        self._items = 0
        self._bytes = 0
        self._is_undone = False

    def name_of(self, value: Any) -> str:
        """Return the name by which the function reached an object."""
        return self._found[id(value)][1] if id(value) in self._found else type(value).__name__

    def found(self, value: Any, name: str) -> None:
        """Note an object that was there before the call."""
        if not issubclass(type(value), CONSTANTS):
            self._found.setdefault(id(value), (value, name))

    def was_found(self, value: Any) -> bool:
        """Say whether an object is known to have been there before the call."""
        return id(value) in self._found

    def read(self, location: Location, to_count: bool = False) -> Any:
        """Note a read, and return the value. With `to_count`, it may only feed its own update."""
        key = location.identity
        if key in self._reads:
            return location.read()
        self._note_if_private(location)
        value = location.read()
        write = self._writes.get(key)
        if to_count and (type(value) is int or value is MISSING):
            self.end_count()
            self._counting = location
        elif write is not None:
            _refuse_in_callback(location.name)
            if write.is_counter:
                self._reads[key] = location, write.before
        # A transform has put a symbolic tensor there, and will take it out again.
        elif not is_symbolic(value) and not self._is_covered(location):
            self._reads[key] = location, value
        if write is None and value not in self._made:
            self.found(value, location.name)
        return value

    def end_count(self) -> None:
        """Take a load that has not led to a counter's update for an ordinary read."""
        location = self._counting
        self._counting = None
        if location is not None:
            self.read(location)

    def write(self, location: Location, is_count: bool = False) -> None:
        """Note a write. With `is_count`, it stores what was last loaded `to_count`."""
        _refuse_in_callback(location.name)
        key = location.identity
        is_count = is_count and self._counting is not None and self._counting.identity == key
        if is_count:
            self._counting = None
        self.end_count()
        if self._is_covered(location):
            return
        if key in self._writes:
            self._writes[key].is_counter &= is_count
        else:
            self._note_if_private(location)
            self._writes[key] = _Write(location, location.read(), running_line(), is_count)

    def read_contents(self, container: Any) -> None:
        """Note that the function may read all of a container, and change it."""
        snapshot = self._snapshots.get(id(container))
        if snapshot is not None and snapshot.is_read:
            return
        if isinstance(container, np.ndarray):
            self._bytes += container.nbytes
        elif (base := container_type(container)) is not LRU_CACHE:
            self._items += base.__len__(container)
        if self._bytes > MAX_BYTES or self._items > MAX_ITEMS:
            raise Doubt(TraceObstacle.TOO_LARGE, name=self.name_of(container))
        self._snapshot(container).is_read = True

    def append_to(self, container: Any) -> None:
        """Note that the function adds to a container, whatever that holds."""
        _refuse_in_callback(self.name_of(container))
        self._snapshot(container)

    def note_print(self) -> None:
        """Note that the function prints, which cannot be undone."""
        _refuse_in_callback("sys.stdout")
        self._printed = f"standard output (at {running_line()})"

    def _snapshot(self, container: Any) -> _Snapshot:
        if id(container) not in self._snapshots:
            base = container_type(container)
            before = contents(container, base)
            self._snapshots[id(container)] = _Snapshot(container, base, before, running_line())
        return self._snapshots[id(container)]

    def undo(self) -> None:
        """Put back everything that the function wrote."""
        if self._is_undone:
            return
        self._is_undone = True
        self.end_count()
        for write in self._writes.values():
            write.after = write.location.read()
        for snapshot in self._snapshots.values():
            snapshot.after = contents(snapshot.container, snapshot.base)
        # A container's items are journalled one by one only until its snapshot is taken.
        for snapshot in reversed(self._snapshots.values()):
            restore_contents(snapshot.container, snapshot.base, snapshot.before)
        for write in reversed(self._writes.values()):
            write.location.write(write.before)
        self._drop_scratch_containers()

    def redo(self, assignments: bool = False) -> None:
        """After `undo`, repeat the counts and appends, and with `assignments` all else too."""
        for write in self._writes.values():
            if assignments or write.is_counter:
                write.location.write(write.after)
        for snapshot in self._snapshots.values():
            if assignments or not snapshot.is_read:
                restore_contents(snapshot.container, snapshot.base, snapshot.after)
        self._is_undone = False

    def leak(self, proxies: list[Tensor]) -> Decision | None:
        """After `undo`, say where the function had put a tensor of the trace, if anywhere."""
        stored = [(x.after, x.line, x.location.name) for x in self._writes.values()]
        stored += [(_added(x), x.line, self.name_of(x.container)) for x in self._snapshots.values()]
        for value, line, name in stored:
            if holds_symbols(value, proxies):
                return TraceObstacle.STORES_OBJECT.at(line, name=name)
        return None

    def effects(self, proxies: list[Tensor]) -> Effects | Decision:
        """After `undo`, sort out the writes, or say why no trace can stand for them."""
        obstacles = []
        assignments = []
        skipped = self._printed
        for write in self._writes.values():
            if obstacle := self._write_obstacle(write, proxies):
                obstacles.append(obstacle)
            elif not write.is_counter and write.location.identity not in self._reads:
                assignments.append((write.location, write.after))
        for snapshot in self._snapshots.values():
            # Adding to a set may change it only in a later call.
            is_settled = snapshot.is_read or snapshot.base is list
            if is_settled and has_contents(snapshot.container, snapshot.base, snapshot.after):
                continue
            name = self.name_of(snapshot.container)
            if reason := _contents_obstacle(snapshot, proxies):
                obstacles.append(reason.at(snapshot.line, name=name))
            else:
                skipped = f"`{name}` (at {snapshot.line})"
        if obstacles:
            return min(obstacles, key=lambda obstacle: obstacle.reason.may_pass)  # type: ignore[attr-defined]
        return Effects(assignments, skipped)

    def guards(self, weak: Iterable[Any] = (), is_trace: bool = True) -> PythonGuards:
        """After `undo`, guard all that was read. The objects in `weak` are not kept alive.

        Without a trace, guards only say when to try again. So they leave out the tensors that the
        function replaces on every call.
        """
        proxies = {id(value): weakref.proxy(value) for value in weak}
        expected = []
        for key, (location, value) in self._reads.items():
            if not is_trace and key in self._writes and isinstance(value, Tensor):
                continue
            if location.reader is getattr and id(location.owner) in proxies:
                location = location._replace(owner=proxies[id(location.owner)])
            expected.append((location, value))
        read = [
            x.container
            for x in self._snapshots.values()
            if x.is_read and (is_trace or _is_filled(x) or not holds_symbols(_added(x)))
        ]
        return PythonGuards(expected, [(x, self.name_of(x)) for x in read])

    def _is_covered(self, location: Location) -> bool:
        """Say whether this is in a container that has a snapshot, which then stands for it."""
        is_item = location.cls is None and location.reader in (dict.get, list_item)
        if not is_item or id(location.owner) not in self._snapshots:
            return False
        self.read_contents(location.owner)
        return True

    def _note_if_private(self, location: Location) -> None:
        if _is_private_and_empty(location.owner, (location.reader, location.key, None), None):
            self._private.add(location.identity)

    def _drop_scratch_containers(self) -> None:
        """Forget each container that was empty on entry, and was replaced by a new empty one.

        Nobody can tell the two apart, so the guard is just that there is such a container.
        """
        for key in self._private & self._writes.keys():
            write = self._writes[key]
            old, new = write.before, write.after
            if type(new) is not type(old) or new or new not in self._made:
                continue
            if any(other.after is new for other in self._writes.values() if other is not write):
                continue
            del self._writes[key]
            self._snapshots.pop(id(old), None)
            self._writes = {k: x for k, x in self._writes.items() if x.location.owner is not old}
            self._reads = {k: x for k, x in self._reads.items() if x[0].owner is not old}
            reader, owner, name, spelling, _ = write.location
            probe = Location(_is_private_and_empty, owner, (reader, name, type(old)), spelling)
            self._reads[key] = probe, True

    def _write_obstacle(self, write: _Write, proxies: list[Tensor]) -> Decision | None:
        key = write.location.identity
        is_read = key in self._reads
        if is_read and same(write.before, write.after):
            return None
        if not is_read and self._can_assign(write.after):
            return None
        is_item = write.location.name.endswith("]")
        if is_read and is_item and write.before is MISSING:
            obstacle = TraceObstacle.FILLS_CACHE
        elif holds_symbols(write.after, proxies):
            obstacle = TraceObstacle.KEEPS_TENSOR if is_read else TraceObstacle.STORES_OBJECT
        elif is_read or (container_type(write.after) in (dict, list) and not write.after):
            obstacle = TraceObstacle.CHANGES_STATE
            self._reads.setdefault(key, (write.location, write.before))
        else:
            obstacle = TraceObstacle.STORES_OBJECT
        return obstacle.at(write.line, name=write.location.name)

    def _can_assign(self, value: Any) -> bool:
        """Say whether every call would store this very value."""
        if type(value) is tuple:
            return all(map(self._can_assign, value))
        return value is MISSING or issubclass(type(value), CONSTANTS) or id(value) in self._found


def _refuse_in_callback(name: str) -> None:
    """Raise in the trial run of a callback, whose real runs come at another time than this one."""
    if RECORDER.get() is None:
        raise Doubt(TraceObstacle.UNKNOWN_WRITE, name=name)


def _is_private_and_empty(
    owner: Any, key: tuple[Callable[..., Any], Any, type | None], _: Any
) -> bool:
    reader, name, kind = key
    if reader is not dict.get:
        return False
    value = reader(owner, name, None)
    if type(value) not in ((kind,) if kind else (dict, list, set)) or value:
        return False
    del value
    # One reference is the owner's, and one is the argument.
    return sys.getrefcount(reader(owner, name, None)) == 2


def _added(snapshot: _Snapshot) -> list[Any]:
    old = set(map(id, snapshot.before))
    return [item for item in snapshot.after if id(item) not in old]


def _is_filled(snapshot: _Snapshot) -> bool:
    return issubclass(snapshot.base, dict) and len(snapshot.after) > len(snapshot.before)


def _contents_obstacle(snapshot: _Snapshot, proxies: list[Tensor]) -> TraceObstacle | None:
    if snapshot.is_read and _is_filled(snapshot):
        return TraceObstacle.FILLS_CACHE
    if holds_symbols(_added(snapshot), proxies):
        return TraceObstacle.STORES_OBJECT
    return TraceObstacle.CHANGES_STATE if snapshot.is_read else None
