"""The order in which examples are read."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from framework.core.random import next_key
from prim.operand import recording


def shuffled_range(size: int, seed: int | None = None, epoch: int = 0) -> list[int]:
    """Shuffle `range(size)`, by `seed` and `epoch` or, with no seed, by the global stream."""
    with recording(None):
        entropy = np.asarray(next_key()).view(np.uint64) if seed is None else [seed, epoch]
    return np.random.default_rng(entropy).permutation(size).tolist()


def in_batches(items: Iterable[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    """Yield consecutive lists of `batch_size` items, and a shorter last one unless `drop_last`."""
    remaining = iter(items)
    shortest = batch_size if drop_last else 1
    while len(batch := list(itertools.islice(remaining, batch_size))) >= shortest:
        yield batch


def check_batch_size(batch_size: Any) -> None:
    """Refuse anything but a positive whole number."""
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise ValueError(f"batch_size must be a positive whole number, not {batch_size!r}.")


class BatchSampler:
    """Yield batches of indices: those of `dataset`, or those that `sampler` yields.

    With `shuffle`, each pass takes a new order. Given a `seed`, that order depends only on it and
    on `epoch`, which counts the passes begun; set `epoch` to resume a run.
    """

    def __init__(
        self,
        dataset: Sized | None = None,
        sampler: Any = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        if (dataset is None) == (sampler is None) or (shuffle and sampler is not None):
            raise ValueError(
                "BatchSampler takes either a dataset, which it can shuffle, or a sampler."
            )
        check_batch_size(batch_size)
        self._source: Any = sampler if dataset is None else dataset
        self.sampler = sampler
        self.shuffle = shuffle
        self.batch_size = int(batch_size)
        self.drop_last = drop_last
        self.seed = seed
        self.epoch = 0

    def __iter__(self) -> Iterator[list[int]]:
        order = self.sampler
        if order is None:
            size = len(self._source)
            order = shuffled_range(size, self.seed, self.epoch) if self.shuffle else range(size)
        self.epoch += 1
        return in_batches(order, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        full_batches, rest = divmod(len(self._source), self.batch_size)
        return full_batches + bool(rest and not self.drop_last)
