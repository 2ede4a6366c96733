"""Batches of tensors from a dataset."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from framework import ops
from framework.core.stand_in import stands_in_for_paddle
from framework.core.tensor import Tensor
from framework.io.datasets import IterableDataset, TensorDataset
from framework.io.samplers import BatchSampler, as_count, in_batches
from framework.io.workers import Worker, in_turn, start_workers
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

    Examples are read in the calling process, onto the default device. So `places`, `timeout` and
    the options for buffers and shared memory change nothing.

    Args:
        feed_list: The inputs of a Program that the fields of an example are for.
        return_list: If false, a batch is a dict by the names in `feed_list`, ready to be fed.
        batch_sampler: Yields the indices of each batch, in place of `batch_size`, `shuffle`,
            `drop_last` and `seed`.
        batch_size: The examples in a batch. With None, each example is a batch already.
        shuffle: Whether each pass takes a new random order. It follows `seed` if one is given, and
            otherwise `fw.seed`.
        drop_last: Whether to leave out a last batch that is smaller than `batch_size`.
        collate_fn: Makes a batch from a list of examples. The default is `default_collate_fn`.
        num_workers: How many workers take turns at the batches. It counts only together with
            `worker_init_fn`, or after `install_as_paddle()`.
        worker_init_fn: Each worker calls it with its id before a pass. See `get_worker_info`.
        persistent_workers: Whether the workers of the first pass stay for the later ones.
    """

    def __init__(
        self,
        dataset: Any,
        feed_list: Sequence[Tensor] | None = None,
        places: Any = None,
        return_list: bool = True,
        batch_sampler: Any = None,
        batch_size: int | None = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        reader_buffer_size: int = 2,
        prefetch_factor: int = 2,
        use_shared_memory: bool = True,
        timeout: int = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        persistent_workers: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        if batch_size is not None:
            batch_size = as_count("batch_size", batch_size)
        elif shuffle or drop_last:
            raise ValueError("DataLoader: shuffle and drop_last need a batch_size.")
        if not return_list and feed_list is None:
            raise ValueError("DataLoader: return_list=False needs a feed_list to name the fields.")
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
        elif batch_sampler is None and batch_size is not None:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size, drop_last, seed=seed)
        self.dataset = dataset
        self.feed_list = feed_list
        self.return_list = return_list
        self.batch_sampler = batch_sampler
        self.collate_fn = collate_fn
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.num_workers = num_workers
        self.worker_init_fn = worker_init_fn
        self._persistent_workers = persistent_workers
        self._workers: list[Worker] = []

    def __iter__(self) -> Iterator[Any]:
        batches = self._batches(self._workers_for_pass())
        return batches if self.return_list else map(self._as_feed, batches)

    __call__ = __iter__

    def __len__(self) -> int:
        if isinstance(self.dataset, IterableDataset):
            raise TypeError("A DataLoader over an IterableDataset has no length.")
        return len(self._keys())

    def _workers_for_pass(self) -> list[Worker]:
        has_workers = self.worker_init_fn is not None or stands_in_for_paddle()
        if self._workers or not (has_workers and self.num_workers):
            return self._workers
        count = as_count("num_workers", self.num_workers)
        workers = start_workers(self.dataset, count, self.worker_init_fn)
        if self._persistent_workers:
            self._workers = workers
        return workers

    def _keys(self) -> Any:
        """Give what selects each batch: a list of indices, or without batching a single one."""
        return range(len(self.dataset)) if self.batch_sampler is None else self.batch_sampler

    def _batches(self, workers: list[Worker]) -> Iterator[Any]:
        if isinstance(self.dataset, IterableDataset):
            if not workers:
                return self._stream(self.dataset)
            return in_turn({worker: self._stream(worker.info.dataset) for worker in workers})
        if not workers:
            return (self._read(self.dataset, key) for key in self._keys())
        turns = zip(itertools.cycle(workers), self._keys())
        return (worker.run(self._read, worker.info.dataset, key) for worker, key in turns)

    def _stream(self, dataset: Any) -> Iterator[Any]:
        if self.batch_size is not None:
            dataset = in_batches(dataset, self.batch_size, self.drop_last)
        yield from map(self._collate, dataset)

    def _read(self, dataset: Any, key: Any) -> Any:
        with recording(None):
            if self.batch_sampler is None:
                return self._collate(dataset[key])
            if type(dataset) is TensorDataset and self.collate_fn is None:
                return list(dataset[np.asarray(key)])
            return self._collate([dataset[index] for index in key])

    def _collate(self, examples: Any) -> Any:
        default = _as_tensors if self.batch_size is None else default_collate_fn
        with recording(None):
            return _as_tensors((self.collate_fn or default)(examples))

    def _as_feed(self, batch: Any) -> dict[str, Any]:
        names = [str(variable.name) for variable in self.feed_list or ()]
        fields = list(batch.values()) if isinstance(batch, Mapping) else batch
        if not isinstance(fields, list):
            fields = [fields]
        if len(fields) != len(names):
            raise ValueError(
                f"DataLoader: an example has {len(fields)} fields, but feed_list names {names}."
            )
        if isinstance(batch, Mapping) and set(batch) == set(names):
            return dict(batch)
        return dict(zip(names, fields, strict=True))
