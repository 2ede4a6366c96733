"""Trainable tensors."""

import itertools

from framework.core.levels import BASE_TAPE
from framework.core.placement import Array
from framework.core.tensor import Tensor, as_leaf, store

_numbers = itertools.count()


class Parameter(Tensor):
    """A leaf that layers and optimizers collect. It holds an array in every mode."""

    __slots__ = ()

    def __init__(self, array: Array, name: str | None = None, trainable: bool = True) -> None:
        store(self, as_leaf(self, array, BASE_TAPE) if trainable else array)
        self._origin = None
        self.name = name or f"param_{next(_numbers)}"

    @property
    def trainable(self) -> bool:
        """The opposite of `stop_gradient`."""
        return not self.stop_gradient

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self.stop_gradient = not trainable
