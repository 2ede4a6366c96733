"""Collections of examples."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from framework import ops
from framework.core.tensor import Tensor
from framework.io.samplers import shuffled_range
from prim.errors import ShapeError
from prim.operand import recording

T = TypeVar("T")


class Dataset(Generic[T]):
    """Give access to examples by index. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")


class IterableDataset(Generic[T]):
    """Yield examples as a stream. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class TensorDataset(Dataset[Any]):
    """Serve the rows of some tensors or arrays: example `i` is the tuple of row `i` of each.

    Give the tensors as a list or one by one. They must have the same number of rows.
    """

    def __init__(self, tensors: Sequence[Any], *more: Any) -> None:
        columns = [tensors, *more] if more or isinstance(tensors, Tensor | np.ndarray) else tensors
        with recording(None):
            self.tensors = [
                column if isinstance(column, Tensor) else ops.to_tensor(column)
                for column in columns
            ]
            shapes = [tensor.shape for tensor in self.tensors]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ShapeError(
                f"TensorDataset needs tensors with one number of rows, but got shapes {shapes}."
            )

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        with recording(None):
            return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        with recording(None):
            return len(self.tensors[0])


class Subset(Dataset[Any]):
    """Serve the examples of `dataset` that lie at `indices`, in that order."""

    def __init__(self, dataset: Dataset[Any], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Any]):
    """Serve the examples of several datasets, one dataset after another."""

    def __init__(self, datasets: Iterable[Dataset[Any]]) -> None:
        self.datasets = _listed("ConcatDataset", datasets, are_streams=False)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"ConcatDataset: index {index} is outside {len(self)} examples.")
        index %= len(self)
        part = bisect.bisect_right(self.cumulative_sizes, index)
        start = self.cumulative_sizes[part - 1] if part else 0
        return self.datasets[part][index - start]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


class ComposeDataset(Dataset[tuple[Any, ...]]):
    """Serve datasets of one length side by side: an example has the fields of them all."""

    def __init__(self, datasets: Iterable[Dataset[Any]]) -> None:
        self.datasets = _listed("ComposeDataset", datasets, are_streams=False)
        lengths = [len(dataset) for dataset in self.datasets]
        if len(set(lengths)) != 1:
            raise ValueError(f"ComposeDataset needs datasets of one length, but got {lengths}.")

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        fields: list[Any] = []
        for dataset in self.datasets:
            example = dataset[index]
            fields += example if isinstance(example, list | tuple) else [example]
        return tuple(fields)

    def __len__(self) -> int:
        return len(self.datasets[0])


class ChainDataset(IterableDataset[Any]):
    """Yield the examples of several streams, one stream after another."""

    def __init__(self, datasets: Iterable[IterableDataset[Any]]) -> None:
        self.datasets = _listed("ChainDataset", datasets, are_streams=True)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)


def _listed(caller: str, datasets: Iterable[Any], are_streams: bool) -> list[Any]:
    datasets = list(datasets)
    if not datasets:
        raise ValueError(f"{caller} needs at least one dataset.")
    if any(isinstance(dataset, IterableDataset) != are_streams for dataset in datasets):
        raise TypeError(f"{caller} takes {'only' if are_streams else 'no'} IterableDatasets.")
    return datasets


def random_split(
    dataset: Dataset[Any],
    lengths: Sequence[float],
    generator: None = None,
    *,
    seed: int | None = None,
) -> list[Subset]:
    """Split a dataset at random into disjoint subsets.

    `lengths` are counts that sum to the dataset's length, or fractions that sum to 1. Fractions are
    rounded down, and the first subsets get one each of the examples left over. The split follows
    `seed` if one is given, and otherwise `fw.seed`.
    """
    if generator is not None:
        raise TypeError("random_split takes no generator. Pass seed=, or call fw.seed.")
    size = len(dataset)
    counts = list(lengths)
    if math.isclose(sum(counts), 1):
        counts = [math.floor(size * fraction) for fraction in counts]
        left_over = size - sum(counts)
        counts = [count + (k < left_over) for k, count in enumerate(counts)]
    if sum(counts) != size or min(lengths) < 0 or any(count % 1 for count in counts):
        raise ValueError(
            f"random_split: lengths {list(lengths)} must sum to {size}, "
            "or be fractions that sum to 1."
        )
    order = shuffled_range(size, seed)
    ends = itertools.accumulate(map(int, counts), initial=0)
    return [Subset(dataset, order[start:end]) for start, end in itertools.pairwise(ends)]
