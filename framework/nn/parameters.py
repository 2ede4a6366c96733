"""Making parameters."""

from dataclasses import dataclass
from typing import Any

from framework.core.conversion import dtype_or_default
from framework.core.parameter import Parameter
from framework.nn.initializer import Constant, Initializer, XavierUniform, global_initializer
from framework.ops.sizes import as_shape
from framework.programs.parameters import make_parameter


@dataclass
class ParamAttr:
    """How to make and train one parameter. `learning_rate` multiplies the optimizer's rate."""

    name: str | None = None
    initializer: Initializer | None = None
    learning_rate: float = 1.0
    regularizer: Any = None
    trainable: bool = True
    # For Paddle's `ModelAverage`, of which there is none here.
    do_model_average: bool = True
    need_clip: bool = True


def as_param_attr(attr: Any) -> ParamAttr:
    """Return the `ParamAttr` that a name, an initializer, True or None is short for."""
    if isinstance(attr, ParamAttr):
        return attr
    if isinstance(attr, Initializer):
        return ParamAttr(initializer=attr)
    if isinstance(attr, str):
        return ParamAttr(name=attr)
    if attr is None or attr is True:
        return ParamAttr()
    hint = " To leave out a layer's bias, write bias_attr=False." if attr is False else ""
    raise TypeError(
        "A parameter's attr must be a ParamAttr, an initializer, a name or None, "
        f"not {attr!r}.{hint}"
    )


def create_parameter(
    shape: Any,
    dtype: Any = None,
    name: str | None = None,
    attr: Any = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Parameter:
    """Make a trainable tensor.

    `attr` is a `ParamAttr`, or just a name or an initializer, and overrides `name` and
    `default_initializer`. With no initializer, a bias is zero and anything else is `XavierUniform`.
    """
    attr = as_param_attr(attr)
    dtype = dtype_or_default(dtype)
    sizes = tuple(map(int, as_shape(shape)))
    initializer = (
        attr.initializer
        or global_initializer(is_bias)
        or default_initializer
        or (Constant() if is_bias else XavierUniform())
    )
    if not isinstance(initializer, Initializer):
        raise TypeError(
            "A parameter's initializer must be an instance from nn.initializer, "
            f"not {initializer!r}."
        )
    parameter = make_parameter(
        sizes, dtype, lambda: initializer.sample(sizes, dtype), attr.name or name, attr.trainable
    )
    vars(parameter).update(
        optimize_attr={"learning_rate": attr.learning_rate},
        regularizer=attr.regularizer,
        need_clip=attr.need_clip,
    )
    return parameter
