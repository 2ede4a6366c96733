"""The interface of a metric."""

from abc import ABC, abstractmethod
from typing import Any


class Metric(ABC):
    """A measure that `update` adds each batch to, and that `accumulate` reads."""

    @abstractmethod
    def reset(self) -> None:
        """Forget the batches so far."""

    @abstractmethod
    def update(self, *args: Any, **kwargs: Any) -> Any:
        """Add a batch, as `compute` gives it."""

    @abstractmethod
    def accumulate(self) -> Any:
        """Return the measure over all batches since the last `reset`."""

    @abstractmethod
    def name(self) -> Any:
        """Return the name for a log, or a list of names."""

    def compute(self, *args: Any) -> Any:
        """Do the part of the work that is tensor ops. By default, return the arguments."""
        return args
