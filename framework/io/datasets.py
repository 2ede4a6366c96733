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
    """Examples by index. A subclass defines `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__.")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__.")


class IterableDataset:
    """A stream of examples. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__.")


class TensorDataset(Dataset):
    """Example `i` is the tuple of row `i` of each tensor or array."""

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
    """The examples of `dataset` at the given indices."""

    def __init__(self, dataset: Dataset, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: int) -> Any:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


def random_split(
    dataset: Dataset, lengths: Sequence[float], *, seed: int | None = None
) -> list[Subset]:
    """Disjoint random parts. `lengths` are counts that sum to the dataset's length, or fractions that sum to 1."""
    size, ends = len(dataset), list(itertools.accumulate(lengths, initial=0))
    if math.isclose(ends[-1], 1):
        ends = [round(end * size) for end in ends]
    if ends[-1] != size or min(lengths) < 0 or any(end % 1 for end in ends):
        raise ValueError(
            f"random_split: lengths {list(lengths)} must sum to {size}, or be fractions that sum to 1."
        )
    order = shuffled_range(size, seed)
    return [
        Subset(dataset, order[int(start) : int(end)]) for start, end in itertools.pairwise(ends)
    ]
