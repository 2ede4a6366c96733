"""A loader's workers. They take turns in the calling process, each with state of its own."""

import copy
import random
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import numpy as np

from framework.io.samplers import sampling_generator

T = TypeVar("T")


class WorkerInfo(NamedTuple):
    """Which worker is reading, and its shallow copy of the dataset."""

    id: int
    num_workers: int
    dataset: Any
    seed: int


_READING: ContextVar[WorkerInfo | None] = ContextVar("reading_worker", default=None)


def get_worker_info() -> WorkerInfo | None:
    """Return the `id`, `num_workers`, `dataset` and `seed` of the worker that is reading.

    Returns None outside a worker. `DataLoader` says when it has workers.
    """
    return _READING.get()


class Worker:
    """Keeps what a process would: its own dataset, and its own `random` and `np.random` streams.

    A `worker_init_fn` usually seeds those two, which must not restart the caller's.
    """

    def __init__(self, info: WorkerInfo) -> None:
        self.info = info
        self._streams: tuple[Any, Any] = (
            random.Random(info.seed).getstate(),
            np.random.RandomState(info.seed % 2**32).get_state(),
        )

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` as this worker."""
        token = _READING.set(self.info)
        self._swap_streams()
        try:
            return function(*args)
        finally:
            self._swap_streams()
            _READING.reset(token)

    def _swap_streams(self) -> None:
        python_state, numpy_state = self._streams
        self._streams = (random.getstate(), np.random.get_state(legacy=False))
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def start_workers(dataset: Any, count: int, init: Callable[[int], Any] | None) -> list[Worker]:
    """Make `count` workers, and have each call `init` with its id."""
    seed = int(sampling_generator().choice(sys.maxsize))
    workers = [Worker(WorkerInfo(k, count, copy.copy(dataset), seed + k)) for k in range(count)]
    if init is not None:
        for worker in workers:
            worker.run(init, worker.info.id)
    return workers


def in_turn(streams: dict[Worker, Iterator[T]]) -> Iterator[T]:
    """Take an item from each worker's stream, round and round, until all have ended."""
    ended: Any = object()
    while streams:
        for worker, stream in list(streams.items()):
            item = worker.run(next, stream, ended)
            if item is ended:
                del streams[worker]
            else:
                yield item
