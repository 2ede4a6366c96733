"""Parameters that are initialised at once or, in static mode, by the startup Program."""

from collections.abc import Callable, Sequence
from typing import Any

from framework.core.conversion import dtype_or_default
from framework.core.parameter import Parameter
from framework.core.tensor import Tensor, wrap
from framework.core.unset import unset_array
from framework.ops.arguments import as_shape, as_value
from framework.static.mode import default_startup_program, static_program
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
    """A parameter whose first value `init` gives."""
    sizes, dtype = tuple(map(int, as_shape(shape))), dtype_or_default(dtype)
    trainable = trainable and dtype.kind == "f"

    def initial() -> Value:
        value = astype(as_value(init()), dtype)
        if value.shape != sizes:
            raise ShapeError(
                f"The initializer gave shape {list(value.shape)} for a parameter of shape {list(sizes)}."
            )
        return value

    if static_program() is None:
        with recording(None):
            return Parameter(wrap(initial()).numpy(), name, trainable)
    parameter, startup = (
        Parameter(unset_array(sizes, dtype), name, trainable),
        default_startup_program(),
    )
    startup.initialises = True
    with recording(startup):
        parameter.overwrite(initial())
    return parameter
