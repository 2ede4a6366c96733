"""The order in which examples are read."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

from framework.core.random import next_key
from framework.core.stand_in import stands_in_for_paddle
from prim.operand import recording

T = TypeVar("T")


def _generator(seed: int | None = None, epoch: int = 0) -> np.random.Generator:
    """Make a generator from `seed` and `epoch` or, with no seed, from the global stream."""
    with recording(None):
        entropy = np.asarray(next_key()).view(np.uint64) if seed is None else [seed, epoch]
    return np.random.default_rng(entropy)


def sampling_generator() -> Any:
    """Return what samplers draw from: in Paddle's place NumPy's global stream, as Paddle does."""
    return np.random if stands_in_for_paddle() else _generator()


def shuffled_range(size: int, seed: int | None = None, epoch: int = 0) -> list[int]:
    """Shuffle `range(size)`, by `seed` and `epoch` or, with no seed, by the global stream."""
    return _generator(seed, epoch).permutation(size).tolist()


def in_batches(items: Iterable[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    """Yield consecutive lists of `batch_size` items, and a shorter last one unless `drop_last`."""
    remaining = iter(items)
    shortest = batch_size if drop_last else 1
    while len(batch := list(itertools.islice(remaining, batch_size))) >= shortest:
        yield batch


def as_count(name: str, count: Any) -> int:
    """Refuse anything but a positive whole number."""
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"{name} must be a positive whole number, not {count!r}.")
    return int(count)


class Sampler(Generic[T]):
    """Yield indices into a dataset. A subclass defines `__iter__`, and usually `__len__`."""

    def __init__(self, data_source: Any = None) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class SequenceSampler(Sampler[int]):
    """Yield the indices of `data_source` in order."""

    def __init__(self, data_source: Sized) -> None:
        super().__init__(data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Yield random indices of `data_source`, anew on each pass.

    Args:
        replacement: Whether an index may come more than once.
        num_samples: The length of a pass, by default that of `data_source`.
        generator: An iterator whose items are taken as the indices, in place of random ones.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Iterator[int] | None = None,
    ) -> None:
        super().__init__(data_source)
        if not isinstance(replacement, bool | np.bool_):
            raise TypeError(f"RandomSampler: replacement must be a bool, not {replacement!r}.")
        self.replacement = replacement
        self.generator = generator
        self._num_samples = None if num_samples is None else as_count("num_samples", num_samples)
        if num_samples is not None and not replacement and num_samples > len(data_source):
            raise ValueError(
                f"RandomSampler cannot draw {num_samples} of {len(data_source)} indices "
                "without replacement."
            )

    @property
    def num_samples(self) -> int:
        """The length of a pass."""
        return self._num_samples or len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        if self.generator is not None:
            return itertools.islice(self.generator, self.num_samples)
        size = len(self.data_source)
        if self.replacement:
            return iter(sampling_generator().choice(size, self.num_samples).tolist())
        return iter(sampling_generator().permutation(size)[: self.num_samples].tolist())

    def __len__(self) -> int:
        return self.num_samples


class WeightedRandomSampler(Sampler[int]):
    """Yield `num_samples` indices, each with a probability in proportion to its weight.

    A matrix of weights gives that many for each of its rows.
    """

    def __init__(self, weights: Any, num_samples: int, replacement: bool = True) -> None:
        super().__init__()
        if not isinstance(replacement, bool | np.bool_):
            raise ValueError(
                f"WeightedRandomSampler: replacement must be a bool, not {replacement!r}."
            )
        self.weights = weights
        self.num_samples = as_count("num_samples", num_samples)
        self.replacement = replacement
        self._probabilities()

    def _probabilities(self) -> np.ndarray:
        with recording(None):
            weights = np.asarray(self.weights, np.float64)
        if weights.ndim not in (1, 2) or not np.all(np.isfinite(weights) & (weights >= 0)):
            raise ValueError(
                "WeightedRandomSampler: weights must be a vector or a matrix of finite numbers, "
                "none of them negative."
            )
        rows = np.atleast_2d(weights)
        needed = 1 if self.replacement else self.num_samples
        if np.any(np.count_nonzero(rows, axis=1) < needed):
            raise ValueError(
                f"WeightedRandomSampler: at least {needed} of the weights must be positive."
            )
        return rows / rows.sum(axis=1, keepdims=True)

    def __iter__(self) -> Iterator[int]:
        generator = sampling_generator()
        drawn = [
            generator.choice(len(row), self.num_samples, self.replacement, row).tolist()
            for row in self._probabilities()
        ]
        return itertools.chain.from_iterable(drawn)

    def __len__(self) -> int:
        return self.num_samples * len(self._probabilities())


class SubsetRandomSampler(Sampler[int]):
    """Yield the given indices, in a new random order on each pass."""

    def __init__(self, indices: Sequence[int]) -> None:
        super().__init__()
        if len(indices) == 0:
            raise ValueError("SubsetRandomSampler needs at least one index.")
        self.indices = indices

    def __iter__(self) -> Iterator[int]:
        return (self.indices[position] for position in shuffled_range(len(self)))

    def __len__(self) -> int:
        return len(self.indices)


class BatchSampler(Sampler[list[int]]):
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
        if dataset is not None:
            sampler = RandomSampler(dataset) if shuffle else SequenceSampler(dataset)
        self.sampler = sampler
        self.shuffle = shuffle
        self.batch_size = as_count("batch_size", batch_size)
        self.drop_last = drop_last
        self.seed = seed
        self.epoch = 0

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order()
        self.epoch += 1
        return in_batches(order, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        full_batches, rest = divmod(self._example_count(), self.batch_size)
        return full_batches + bool(rest and not self.drop_last)

    def _order(self) -> Iterable[int]:
        if self.shuffle and self.seed is not None:
            return shuffled_range(len(self.sampler), self.seed, self.epoch)
        return iter(self.sampler)

    def _example_count(self) -> int:
        return len(self.sampler)


class DistributedBatchSampler(BatchSampler):
    """Yield one rank's batches of indices, for data-parallel training.

    The first indices are repeated until the ranks have equally many. With `shuffle`, the order
    depends on `epoch` alone, so that the ranks agree on it; `epoch` counts the passes begun.

    Args:
        batch_size: The size of a batch on one rank.
        num_replicas: The number of ranks, by default that of the MPI job.
        rank: Whose batches to yield, by default this process's.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
    ) -> None:
        # Here, so that a plain loader does not wait for the compiler to be imported.
        from framework.parallel import get_rank, get_world_size

        super().__init__(dataset, None, shuffle, batch_size, drop_last)
        self.dataset = dataset
        self.nranks = as_count(
            "num_replicas", get_world_size() if num_replicas is None else num_replicas
        )
        self.local_rank = get_rank() if rank is None else rank
        if self.local_rank not in range(self.nranks):
            raise ValueError(
                f"DistributedBatchSampler: rank must be from 0 to {self.nranks - 1}, "
                f"not {self.local_rank!r}."
            )
        self.num_samples = -(-len(dataset) // self.nranks)
        self.total_size = self.num_samples * self.nranks

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass."""
        self.epoch = epoch

    def _order(self) -> Iterable[int]:
        indices = np.resize(np.arange(len(self.dataset)), self.total_size)
        if self.shuffle:
            np.random.RandomState(self.epoch).shuffle(indices)
        # Each step takes a run of indices, which the ranks split evenly.
        steps = in_batches(indices.tolist(), self.batch_size * self.nranks, drop_last=False)
        own = (np.reshape(step, (self.nranks, -1))[self.local_rank].tolist() for step in steps)
        return itertools.chain.from_iterable(own)

    def _example_count(self) -> int:
        return self.num_samples
