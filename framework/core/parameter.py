"""Trainable tensors."""

import itertools

import numpy as np

from framework.core.levels import BASE_TAPE
from framework.core.tensor import Tensor

_numbers = itertools.count()


class Parameter(Tensor):
    """A leaf that layers and optimizers collect. It holds an array in every mode."""

    __slots__ = ()

    def __init__(self, array: np.ndarray, name: str | None = None, trainable: bool = True) -> None:
        self._held = self._as_leaf(array, BASE_TAPE) if trainable else array
        self.name = name or f"param_{next(_numbers)}"

    @property
    def trainable(self) -> bool:
        """The opposite of `stop_gradient`."""
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable
