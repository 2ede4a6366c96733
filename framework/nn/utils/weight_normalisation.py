"""Weights that are normalised whenever they are read: by their length, or their spectral norm."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import prim
from framework import ops
from framework.core.parameter import Parameter
from framework.core.tensor import Tensor, leaf_slot, set_leaf_slot, wrap
from framework.nn.functional.arguments import in_training
from framework.nn.functional.normalisation import (
    as_matrix,
    normalize,
    over_singular_value,
    power_iteration,
)
from framework.nn.layer import Layer
from framework.nn.layers.convolution import Conv1DTranspose, Conv2DTranspose, Conv3DTranspose
from framework.nn.layers.dense import Linear
from framework.programs.mode import in_dynamic_mode
from framework.programs.parameters import make_parameter
from prim.composites.scaling import Squares, squares
from prim.layout import widened
from prim.operand import recording
from prim.shapes import normalise_axis

L = TypeVar("L", bound=Layer)
# Keeps a direction of all zeros, such as an embedding's padding row, from giving NaN.
_EPSILON = 1e-12


@dataclass(frozen=True)
class _Spectral:
    """The settings of one spectral norm, and the hook that improves its estimate in training.

    Stored pickles name this class.
    """

    name: str
    axis: int
    steps: int
    epsilon: float

    def __call__(self, layer: Layer, inputs: Any = None) -> None:
        if not layer.training:
            return
        weight, u, v = self.tensors(layer)
        matrix = as_matrix(prim.stop_gradient(weight.value), self.axis)
        improved = power_iteration(matrix, u.value, v.value, self.steps, self.epsilon)
        for vector, new in zip((u, v), improved, strict=True):
            vector.overwrite(in_training(new, vector.value))

    def tensors(self, layer: Layer) -> list[Tensor]:
        return [vars(layer)[f"{self.name}_{part}"] for part in ("orig", "u", "v")]

    def read(self, layer: Layer) -> Tensor:
        weight, u, v = self.tensors(layer)
        return over_singular_value(weight.value, self.axis, u.value, v.value)


# The name of each normalised weight of a layer, with its spectral norm or, for a weight norm, the
# axis that its lengths leave out.
_Weights = tuple[tuple[str, _Spectral | int | None], ...]


def _plain_weight(what: str, layer: Layer, name: str) -> Parameter:
    weight = vars(layer).get(name)
    if not isinstance(weight, Parameter):
        raise ValueError(
            f"{what}: {type(layer).__name__} has no parameter {name!r}, "
            "or it is normalised already."
        )
    return weight


def spectral_norm(
    layer: L,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> L:
    """Rename a parameter to `<name>_orig`, and make `name` that over its largest singular value.

    The buffers `<name>_u` and `<name>_v` estimate the singular vectors, and are constants to every
    derivative. In training, each call of the layer first improves them by `n_power_iterations`
    steps. `dim` is the axis of the matrix's rows, by default that of the layer's outputs. Return
    `layer`, which is changed in place.
    """
    weight = _plain_weight("spectral_norm", layer, name)
    if n_power_iterations < 1:
        raise ValueError(
            f"spectral_norm: n_power_iterations must be positive, but is {n_power_iterations}."
        )
    if dim is None:
        dim = int(isinstance(layer, Linear | Conv1DTranspose | Conv2DTranspose | Conv3DTranspose))
    norm = _Spectral(name, normalise_axis(dim, weight.ndim), n_power_iterations, eps)
    rows = weight.shape[norm.axis]
    with recording(None):
        u, v = (
            normalize(ops.randn([size], weight.dtype), axis=0).to(weight.place)
            for size in (rows, weight.size // rows)
        )
    plain, weights = _origin(layer)
    delattr(layer, name)
    layer.add_parameter(f"{name}_orig", weight)
    layer.register_buffer(f"{name}_u", u)
    layer.register_buffer(f"{name}_v", v)
    layer.register_forward_pre_hook(norm)
    layer.__class__ = _normalised_class(plain, (*weights, (name, norm)))
    if in_dynamic_mode():
        norm(layer)  # From random vectors, even the estimate's sign would be arbitrary.
    return layer


def weight_norm(layer: L, name: str = "weight", dim: int | None = 0) -> L:
    """Replace a parameter by `<name>_g * <name>_v / norm(<name>_v)`, which starts out equal to it.

    `<name>_g` holds a length for each index along `dim` or, if that is None or -1, a single length.
    The attribute `name` is then computed whenever it is read. Return `layer`, which is changed in
    place.
    """
    weight = _plain_weight("weight_norm", layer, name)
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
    if name not in dict(weights) or isinstance(dict(weights)[name], _Spectral):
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
    members = {
        name: property(how.read) if isinstance(how, _Spectral) else _weight_property(name, how)
        for name, how in weights
    }
    # Pickle cannot find this class by its name.
    pickling = {"__reduce_ex__": lambda self, _: (_blank, (plain, weights), vars(self))}
    return type(plain.__name__, (plain,), {**members, **pickling, "_normalises": (plain, weights)})


def _origin(layer: Layer) -> tuple[type, _Weights]:
    """Return the layer's class from before any was normalised, and its normalised weights."""
    return getattr(layer, "_normalises", (type(layer), ()))


def _blank(plain: type, weights: _Weights) -> Layer:
    """Make an empty layer for unpickling. Stored pickles name this function."""
    return object.__new__(_normalised_class(plain, weights))
