"""Collections of examples."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from framework import ops
from framework.core.tensor import Tensor
from framework.io.samplers import shuffled_range
from prim.errors import ShapeError
from prim.operand import recording


class Dataset:
    """Give access to examples by index. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")


class IterableDataset:
    """Yield examples as a stream. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class TensorDataset(Dataset):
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


class Subset(Dataset):
    """Serve the examples of `dataset` that lie at `indices`, in that order."""

    def __init__(self, dataset: Dataset, indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Dataset, lengths: Sequence[float], *, seed: int | None = None
) -> list[Subset]:
    """Split a dataset at random into disjoint subsets.

    `lengths` are counts that sum to the dataset's length, or fractions that sum to 1. The split
    follows `seed` if one is given, and otherwise `fw.seed`.
    """
    size = len(dataset)
    ends = list(itertools.accumulate(lengths, initial=0))
    if math.isclose(ends[-1], 1):
        ends = [round(end * size) for end in ends]
    if ends[-1] != size or min(lengths) < 0 or any(end % 1 for end in ends):
        raise ValueError(
            f"random_split: lengths {list(lengths)} must sum to {size}, "
            "or be fractions that sum to 1."
        )
    order = shuffled_range(size, seed)
    return [
        Subset(dataset, order[int(start) : int(end)]) for start, end in itertools.pairwise(ends)
    ]
