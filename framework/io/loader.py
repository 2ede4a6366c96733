"""Batches of tensors from a dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from framework import ops
from framework.core.tensor import Tensor
from framework.io.datasets import IterableDataset, TensorDataset
from framework.io.samplers import BatchSampler, check_batch_size, in_batches
from prim.errors import ShapeError
from prim.operand import recording


def default_collate_fn(batch: Sequence[Any]) -> Any:
    """Stack a list of examples into tensors, field by field.

    Dicts keep their keys, tuples become lists, and strings stay a list of strings.
    """
    first = batch[0]
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, Mapping):
        return {key: default_collate_fn([example[key] for example in batch]) for key in first}
    if isinstance(first, Sequence):
        lengths = {len(example) for example in batch}
        if len(lengths) > 1:
            raise ShapeError(
                f"Examples with {sorted(lengths)} fields cannot be stacked; "
                "pad them in a collate_fn."
            )
        return [default_collate_fn(field) for field in zip(*batch, strict=True)]
    with recording(None):
        shapes = {tuple(np.shape(example)) for example in batch}
        if len(shapes) > 1:
            raise ShapeError(
                f"Examples of shapes {sorted(shapes)} cannot be stacked; pad them in a collate_fn."
            )
        if isinstance(first, Tensor):
            return ops.stack(batch)
        if isinstance(first, np.ndarray | np.generic):
            return ops.to_tensor(np.stack(batch))
        return ops.to_tensor(list(batch))


def _as_tensors(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _as_tensors(field) for key, field in batch.items()}
    if type(batch) in (list, tuple):
        return [_as_tensors(field) for field in batch]
    return ops.to_tensor(batch) if isinstance(batch, np.ndarray) else batch


class DataLoader:
    """Iterate over a dataset in batches, which are concrete tensors in every mode.

    Examples are read in the calling process, so `num_workers` and the options after it change
    nothing, except that `return_list` must be true.

    Args:
        shuffle: Whether each pass takes a new random order. It follows `seed` if one is given, and
            otherwise `fw.seed`.
        drop_last: Whether to leave out a last batch that is smaller than `batch_size`.
        batch_sampler: Yields the indices of each batch, in place of `batch_size`, `shuffle`,
            `drop_last` and `seed`.
        collate_fn: Makes a batch from a list of examples. The default is `default_collate_fn`.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        batch_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: int | None = None,
        num_workers: int = 0,
        places: Any = None,
        return_list: bool = True,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        prefetch_factor: int = 2,
        persistent_workers: bool = False,
    ) -> None:
        check_batch_size(batch_size)
        if not return_list:
            raise ValueError(
                "DataLoader: return_list must be True. "
                "To feed a Program, name a batch's tensors in a dict."
            )
        has_sampling_options = batch_size != 1 or shuffle or drop_last or seed is not None
        if batch_sampler is not None and has_sampling_options:
            raise ValueError(
                "DataLoader: a batch_sampler decides batch_size, shuffle, "
                "drop_last and seed itself."
            )
        if isinstance(dataset, IterableDataset):
            if shuffle or batch_sampler is not None:
                raise ValueError(
                    "DataLoader: an IterableDataset has no indices to shuffle or to sample."
                )
        elif batch_sampler is None:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size, drop_last, seed=seed)
        self.dataset = dataset
        self.batch_sampler = batch_sampler
        self.collate_fn = collate_fn
        self.batch_size = batch_size
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[Any]:
        if self.batch_sampler is None:
            return map(self._collate, in_batches(self.dataset, self.batch_size, self.drop_last))
        return (self._read(indices) for indices in self.batch_sampler)

    __call__ = __iter__

    def __len__(self) -> int:
        if self.batch_sampler is None:
            raise TypeError("A DataLoader over an IterableDataset has no length.")
        return len(self.batch_sampler)

    def _read(self, indices: Sequence[int]) -> Any:
        with recording(None):
            if type(self.dataset) is TensorDataset and self.collate_fn is None:
                return list(self.dataset[np.asarray(indices)])
            return self._collate([self.dataset[index] for index in indices])

    def _collate(self, examples: list[Any]) -> Any:
        collate = self.collate_fn or default_collate_fn
        with recording(None):
            return _as_tensors(collate(examples))
