"""Weight normalisation, which trains a weight's length apart from its direction."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from framework.core.parameter import Parameter
from framework.core.tensor import Tensor, leaf_slot, set_leaf_slot, wrap
from framework.nn.layer import Layer
from framework.programs.parameters import make_parameter
from prim.composites.scaling import Squares, squares
from prim.layout import widened

L = TypeVar("L", bound=Layer)
# The name of each normalised weight of a layer, with the axis that its norms leave out.
_Weights = tuple[tuple[str, int | None], ...]
# Keeps a direction of all zeros, such as an embedding's padding row, from giving NaN.
_EPSILON = 1e-12


def weight_norm(layer: L, name: str = "weight", dim: int | None = 0) -> L:
    """Replace a parameter by `<name>_g * <name>_v / norm(<name>_v)`, which starts out equal to it.

    `<name>_g` holds a length for each index along `dim` or, if that is None or -1, a single length.
    The attribute `name` is then computed whenever it is read. Return `layer`, which is changed in
    place.
    """
    weight = vars(layer).get(name)
    if not isinstance(weight, Parameter):
        raise ValueError(
            f"weight_norm: {type(layer).__name__} has no parameter {name!r}, "
            "or it is normalised already."
        )
    if dim not in (None, -1, *range(-weight.ndim, weight.ndim)):
        raise ValueError(
            f"weight_norm: dim {dim!r} is no axis of {name!r}, which has shape {weight.shape}."
        )
    axis = None if dim is None or dim == -1 else dim % weight.ndim
    shape = [] if axis is None else [weight.shape[axis]]
    direction = _parameter_like(weight, weight.shape, lambda: weight, f"{weight.name}_v")

    def initial_length() -> Tensor:
        summed = _squares(weight, axis)
        return wrap(summed.root(1, _EPSILON) * summed.scale).reshape(shape).astype(weight.dtype)

    length = _parameter_like(weight, shape, initial_length, f"{weight.name}_g")
    plain, weights = _origin(layer)
    delattr(layer, name)
    vars(layer).update({f"{name}_v": direction, f"{name}_g": length})
    layer.__class__ = _normalised_class(plain, (*weights, (name, axis)))
    return layer


def remove_weight_norm(layer: L, name: str = "weight") -> L:
    """Make a normalised weight an ordinary parameter again, with the value that it has now."""
    plain, weights = _origin(layer)
    if name not in dict(weights):
        raise ValueError(
            f"remove_weight_norm: {type(layer).__name__} has no normalised weight {name!r}."
        )
    direction = getattr(layer, f"{name}_v")
    original_name = direction.name.removesuffix("_v")
    weight = _parameter_like(
        direction, direction.shape, lambda: getattr(layer, name), original_name
    )
    remaining = tuple((other, axis) for other, axis in weights if other != name)
    layer.__class__ = _normalised_class(plain, remaining)
    del vars(layer)[f"{name}_v"], vars(layer)[f"{name}_g"]
    setattr(layer, name, weight)
    return layer


def _parameter_like(
    source: Parameter, shape: list[int], value: Callable[[], Tensor], name: str
) -> Parameter:
    """Make a parameter with the dtype and the training options of `source`."""
    param = make_parameter(shape, source.dtype, value, name, source.trainable)
    own_slot = leaf_slot(param)
    vars(param).update({key: option for key, option in vars(source).items() if key != "name"})
    set_leaf_slot(param, own_slot)  # The gradient and the hooks of `source` are not options.
    return param


def _squares(direction: Tensor, axis: int | None) -> Squares:
    others = tuple(k for k in range(direction.ndim) if k != axis)
    return squares(widened(direction.value), others, _EPSILON)


def _weight_property(name: str, axis: int | None) -> property:
    def read(self: Layer) -> Tensor:
        direction = vars(self)[f"{name}_v"]
        length = vars(self)[f"{name}_g"]
        summed = _squares(direction, axis)
        norm = wrap(summed.root(1, _EPSILON))
        return (wrap(summed.scaled) * (length.reshape(norm.shape) / norm)).astype(direction.dtype)

    return property(read)


@cache
def _normalised_class(plain: type, weights: _Weights) -> Any:
    """Return the subclass of `plain` that computes these weights whenever they are read.

    A hook that stored them instead would leave a trace's values on the layer.
    """
    if not weights:
        return plain
    members = {name: _weight_property(name, axis) for name, axis in weights}
    # Pickle cannot find this class by its name.
    pickling = {"__reduce_ex__": lambda self, _: (_blank, (plain, weights), vars(self))}
    return type(plain.__name__, (plain,), {**members, **pickling, "_normalises": (plain, weights)})


def _origin(layer: Layer) -> tuple[type, _Weights]:
    """Return the layer's class from before `weight_norm`, and its normalised weights."""
    return getattr(layer, "_normalises", (type(layer), ()))


def _blank(plain: type, weights: _Weights) -> Layer:
    """Make an empty layer for unpickling. Stored pickles name this function."""
    return object.__new__(_normalised_class(plain, weights))
