"""Parameters as one float64 vector on the host, and a closure as a function of that vector."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, starmap

import numpy as np

from framework.core.cuda_driver import DEVICES
from framework.core.lazy import computed
from framework.core.levels import innermost
from framework.core.placement import beside, on_host
from framework.core.tensor import Tensor, store_atomically, stored
from framework.dygraph import enable_grad
from framework.dygraph.accumulation import get_grad
from framework.optimizer.base import Optimizer
from framework.optimizer.line_search import Trial
from framework.optimizer.two_loop import dot
from prim.dtypes import is_complex
from prim.errors import DTypeError
from prim.shapes import type_of


class ParameterVector:
    """Some parameters, laid end to end.

    Attributes:
        accepted: The point that the last finished iteration reached.
        evaluations: How many points have been tried.
        parts: Where each parameter lies in a point.
    """

    def __init__(self, params: Sequence[Tensor]) -> None:
        if any(map(is_complex, params)):
            raise DTypeError(
                "This optimizer needs real parameters. Keep a complex one as pairs of reals, "
                "and call as_complex() where it is used."
            )
        self.params = params
        ends = accumulate([param.size for param in params], initial=0)
        self.parts = list(starmap(slice, pairwise(ends)))
        self.types = [type_of(stored(param)) for param in params]
        self.accepted = flatten([param.array() for param in params])
        self.evaluations = 0

    def split(self, point: np.ndarray) -> list[np.ndarray]:
        """Cut a point into an array of each parameter's type."""
        with np.errstate(over="ignore"):
            return [
                point[part].astype(dtype).reshape(shape)
                for part, (shape, dtype) in zip(self.parts, self.types, strict=True)
            ]

    def load(self, point: np.ndarray) -> None:
        """Give the parameters these values."""
        pairs = zip(self.params, self.split(point), strict=True)
        values = [param.successor(beside(array, stored(param))) for param, array in pairs]
        store_atomically(self.params, values)

    def is_negligible(self, move: np.ndarray) -> bool:
        """Tell whether a move would change no more than the last few bits of any parameter."""
        precisions = [8 * float(np.finfo(param.dtype).eps) for param in self.params]
        precision = np.repeat(precisions, [param.size for param in self.params])
        return bool((np.abs(move) <= precision * np.abs(self.accepted)).all())


class Objective(ParameterVector):
    """A closure as a function from a point to the loss and its gradient, with L2 `decay` added."""

    def __init__(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Tensor],
        params: Sequence[Tensor],
        decay: float = 0.0,
    ) -> None:
        super().__init__(params)
        self._optimizer = optimizer
        self._closure = enable_grad()(closure)
        self._decay = decay
        self.first_loss: Tensor

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self.load(point)
        self._optimizer.clear_grad(set_to_zero=False)
        loss = self._closure()
        name = type(self._optimizer).__name__
        if loss is None:
            raise TypeError(f"{name}.step: the closure must return the loss.")
        gradients = [get_grad(param) for param in self.params]
        if gradients and all(gradient is None for gradient in gradients):
            raise RuntimeError(
                f"{name}.step: the closure left no gradients. It must call backward() on the loss."
            )
        if not self.evaluations:
            self.first_loss = loss
        self.evaluations += 1
        # Deferred values take one run between them.
        values = [
            np.zeros(shape) if gradient is None else innermost(stored(gradient))
            for (shape, _), gradient in zip(self.types, gradients, strict=True)
        ]
        value = innermost(stored(loss)) if isinstance(loss, Tensor) else loss
        *parts, _ = computed([*values, value], early=False)
        if not self._decay:
            return float(loss), flatten(parts)
        penalty = self._decay / 2 * dot(point, point)
        return float(loss) + penalty, flatten(parts) + self._decay * point

    def try_step(self, origin: np.ndarray, direction: np.ndarray, step: float) -> Trial:
        """Evaluate at `step` times `direction` from `origin`."""
        loss, gradient = self(origin + step * direction)
        with np.errstate(all="ignore"):
            return Trial(step, loss, dot(gradient, direction), gradient)


def flatten(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Lay arrays end to end, as float64 on the host."""
    # The empty array makes the result float64, and lets `arrays` be empty.
    return np.concatenate([np.zeros(0), *(map(on_host, arrays) if DEVICES else arrays)], axis=None)
