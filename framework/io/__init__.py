"""Datasets, and the loader that batches them."""

from framework.io.datasets import Dataset, IterableDataset, Subset, TensorDataset, random_split
from framework.io.loader import DataLoader, default_collate_fn
from framework.io.samplers import BatchSampler

__all__ = [
    "BatchSampler",
    "DataLoader",
    "Dataset",
    "IterableDataset",
    "Subset",
    "TensorDataset",
    "default_collate_fn",
    "random_split",
]
