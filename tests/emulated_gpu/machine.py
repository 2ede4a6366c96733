"""The state of the emulated GPUs: their memory, their queue of work, and any capture."""

import threading
import weakref
from collections import deque

import numpy as np

_GUARD = 256
_LONGEST_QUEUE = 64
_FREED_KEPT = 32


class Block:
    """Device memory, between two guard bands."""

    def __init__(self, machine, nbytes):
        if machine.used + nbytes > machine.capacity:
            raise MemoryError(f"Out of memory allocating {nbytes:,} bytes")
        memory = np.full(nbytes + 3 * _GUARD, 0xFF, np.uint8)
        start = _GUARD + -memory.ctypes.data % _GUARD
        self.ptr = memory.ctypes.data + start if nbytes else 0
        machine.used += nbytes
        weakref.finalize(self, machine.free, memory, start, nbytes).atexit = False


class Machine:
    """Two devices that share one queue of work, and one capacity."""

    def __init__(self):
        self.device_count = 2
        self.capacity = 2**32
        self.used = 0
        # The IR of each module, by its PTX.
        self.sources = {}
        self.rng = np.random.default_rng(0)
        self.capture = None
        self.lock = threading.RLock()
        self._current = threading.local()
        self._queue = deque()
        self._freed = deque(maxlen=_FREED_KEPT)

    @property
    def device(self):
        return getattr(self._current, "device", 0)

    @device.setter
    def device(self, index):
        self._current.device = index

    def free(self, memory, start, nbytes):
        """Give memory back once the work queued so far is done, as a pool on one stream does."""

        def check_and_spoil():
            bands = memory[:start].tobytes() + memory[start + nbytes :].tobytes()
            assert not bands.strip(b"\xff"), f"a write outside a block of {nbytes} bytes"
            memory.fill(0xFF)
            self._freed.append(memory)

        self.used -= nbytes
        self._queue.append(check_and_spoil)

    def submit(self, stream, kind, work):
        """Queue work, or add it to the graph that is being captured."""
        if stream.ptr:
            assert stream.device_id == self.device, "a stream of another device"
            self.capture.add(stream, work)
            return
        self.refuse_in_capture(f"a {kind} on the default stream")
        self._queue.append(work)
        if len(self._queue) > _LONGEST_QUEUE:
            self.drain()

    def drain(self):
        with self.lock:
            while self._queue:
                self._queue.popleft()()

    def refuse_in_capture(self, what):
        if self.capture is not None and self.capture.thread == threading.get_ident():
            raise RuntimeError(f"{what} during a capture")


class Capture:
    """The nodes of a graph, and for each stream that has joined, those that it must follow."""

    def __init__(self, origin):
        self.thread = threading.get_ident()
        self.origin = origin
        self.nodes = []
        self.after = {origin: frozenset()}

    def add(self, stream, work):
        self.nodes.append((work, self.after[stream]))
        self.after[stream] = frozenset([len(self.nodes) - 1])

    def is_joined(self):
        reached = set(self.after[self.origin])
        for number in reversed(range(len(self.nodes))):
            if number in reached:
                reached |= self.nodes[number][1]
        return len(reached) == len(self.nodes)


def run_in_any_order(nodes, rng):
    """Run each node at a random time after those that it follows."""
    times = []
    for _, after in nodes:
        times.append(max((times[k] for k in after), default=0) + rng.exponential() ** 3 + 1e-9)
    for number in np.argsort(times, kind="stable"):
        nodes[number][0]()
