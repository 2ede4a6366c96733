"""Parameters that are initialised at once or, in static mode, by the startup Program."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from framework.core.conversion import dtype_or_default
from framework.core.parameter import Parameter
from framework.core.placement import on_host, on_place
from framework.core.places import CPU, default_place
from framework.core.tensor import Tensor, held_array, wrap
from framework.core.unset import unset_array
from framework.ops.arguments import as_value
from framework.ops.sizes import as_shape
from framework.programs.mode import default_startup_program, static_program
from prim.dtypes import is_inexact
from prim.errors import ShapeError
from prim.layout import astype
from prim.operand import recording
from prim.value import Value


def make_parameter(
    shape: Sequence[int],
    dtype: Any,
    init: Callable[[], Tensor],
    name: str | None = None,
    trainable: bool = True,
) -> Parameter:
    """Make a parameter whose first value is `init()`."""
    sizes = tuple(map(int, as_shape(shape)))
    dtype = dtype_or_default(dtype)
    trainable = trainable and is_inexact(dtype)

    def initial_value() -> Value:
        value = astype(as_value(init()), dtype)
        if value.shape != sizes:
            raise ShapeError(
                f"The initializer gave shape {list(value.shape)} "
                f"for a parameter of shape {list(sizes)}."
            )
        return value

    if static_program() is None:
        with recording(None):
            array = held_array(wrap(initial_value()))
            place = default_place()
            own = np.array(on_host(array), order="C") if place == CPU else on_place(array, place)
            return Parameter(own, name, trainable)
    parameter = Parameter(unset_array(sizes, dtype), name, trainable)
    startup = default_startup_program()
    startup.initialises = True
    with recording(startup):
        parameter.overwrite(initial_value())
    return parameter
