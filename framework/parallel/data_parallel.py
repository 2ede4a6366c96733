"""`DataParallel`: one copy of a layer on each MPI rank, kept in step."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import prim
from framework.core.gradient_slot import CLEARED
from framework.core.host_state import guarded
from framework.core.mapped_axes import MappedAxis
from framework.core.placement import zeros_beside
from framework.core.tensor import Tensor, constant, wrap
from framework.dygraph.accumulation import dense
from framework.nn import Layer
from framework.parallel.exchanges import all_reduce
from framework.parallel.mpi import get_world_size, world
from prim.dims import Size
from prim.layout import reshaped
from prim.operand import recording
from prim.shapes import element_count, type_of
from prim.value import Value


class DataParallel(Layer):
    """Wraps a layer so that `backward()` averages its gradients over the MPI ranks.

    Every rank starts from rank 0's state. If the ranks may give gradients to different parameters,
    pass `find_unused_parameters`: a missing gradient then counts as zeros. The state dict is that
    of the wrapped layer.

    The other arguments are Paddle's, and change no result: gradients travel in one buffer, and the
    only `group` is that of all ranks.
    """

    def __init__(
        self,
        layers: Layer,
        strategy: Any = None,
        comm_buffer_size: int = 25,
        last_comm_buffer_size: int = 1,
        find_unused_parameters: bool = False,
        group: Any = None,
    ) -> None:
        if not isinstance(layers, Layer):
            raise TypeError(f"DataParallel wraps a Layer, not a {type(layers).__name__}.")
        super().__init__()
        self._layers = layers
        self._averager = _Averager(layers.parameters(), find_unused_parameters)
        if get_world_size() == 1:
            return
        with recording(None):
            state = [*layers.parameters(), *layers.buffers()]
            world().agree(f"DataParallel of {', '.join(str(type_of(x.value)) for x in state)}")
            for tensor in state:
                tensor.overwrite(world().broadcast(tensor.array()))
            self._averager.attach()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._layers(*inputs, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients on this rank alone.

        The next `backward()` outside the block averages the totals.
        """
        before = self._averager.is_on
        self._averager.is_on = False
        try:
            yield
        finally:
            self._averager.is_on = before

    def state_dict(self, *args: Any, **options: Any) -> dict[str, Tensor]:
        return self._layers.state_dict(*args, **options)

    def set_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._layers.set_state_dict(*args, **kwargs)

    set_dict = load_dict = set_state_dict


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace the gradients that these parameters have with their means over the ranks."""
    if get_world_size() > 1:
        _Averager(list(parameters), fills_missing=False)()


class _Averager:
    """Replaces the parameters' gradients with their means over the ranks, one exchange a dtype.

    What was accumulated and averaged earlier is the same on every rank, so averaging it again
    changes nothing.
    """

    def __init__(self, parameters: list[Any], fills_missing: bool) -> None:
        self._parameters = parameters
        self._fills_missing = fills_missing
        self.is_on = True

    def attach(self) -> None:
        for parameter in self._parameters:
            parameter.gradient_slot().after_backward = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Copied parameters have new gradient slots, and would drift apart between the ranks.
        vars(self).update(state)
        if get_world_size() > 1:
            self.attach()

    def __call__(self) -> None:
        if not guarded("DataParallel.no_sync", lambda: self.is_on):
            return
        by_dtype: dict[Any, dict[int, Value]] = {}
        for k, parameter in enumerate(self._parameters):
            held = parameter.gradient_slot().gradient
            value = parameter.value
            if held is not None and held is not CLEARED:
                by_dtype.setdefault(value.dtype, {})[k] = dense(held, value.shape)
            elif self._fills_missing and not parameter.stop_gradient:
                by_dtype.setdefault(value.dtype, {})[k] = zeros_beside(value)
        for gradients in by_dtype.values():
            self._average(gradients)

    def _average(self, gradients: dict[int, Value]) -> None:
        ranks = world()
        # Ranks compare the name, so gradients of different parameters are never added.
        axis = MappedAxis(f"the gradients of parameters {list(gradients)}", ranks.size, "mpi")
        buffer = prim.concat(
            *(reshaped(g, (element_count(g.shape),)) for g in gradients.values()), axis=0
        )
        position = constant(np.asarray(ranks.rank, np.int64))
        means = all_reduce(prim.divide(buffer, ranks.size), position, axis=axis, pattern=None)
        start: Size = 0
        for k, gradient in gradients.items():
            size = element_count(gradient.shape)
            part = prim.slice_axis(means, axis=0, start=start, size=size, step=1)
            self._parameters[k].gradient_slot().gradient = wrap(reshaped(part, gradient.shape))
            start += size
