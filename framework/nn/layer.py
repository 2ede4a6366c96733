"""`Layer`: a function with parameters, buffers and sublayers, all held as ordinary attributes."""

from __future__ import annotations

import itertools
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import UnionType
from typing import Any, Self, TypeVar

import numpy as np

from framework.core.conversion import dtype_or_default
from framework.core.host_state import guarded
from framework.core.parameter import Parameter
from framework.core.places import CUDAPlace, as_place
from framework.core.tensor import Tensor
from framework.nn.initializer import Initializer
from framework.nn.parameters import create_parameter
from framework.nn.state import convert, load_state
from framework.programs.mode import in_dynamic_mode, static_program
from prim.dtypes import DType

T = TypeVar("T")
_FLOAT_NAMES = ("float16", "float32", "float64")
_instance_numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


class HookHandle:
    """Keeps a hook in a layer's table until `remove` is called."""

    def __init__(
        self, hooks: dict[HookHandle, Callable[..., Any]], hook: Callable[..., Any]
    ) -> None:
        self._hooks = hooks
        hooks[self] = hook

    def remove(self) -> None:
        """Stop calling the hook."""
        self._hooks.pop(self, None)


class Layer:
    """The base of every network.

    Assign parameters and sublayers in `__init__`, and define `forward`.
    """

    _full_name: str
    _dtype: DType
    _training: bool
    _names_given: dict[str, int]
    _buffer_is_saved: dict[str, bool]
    _forward_pre_hooks: dict[HookHandle, Callable[..., Any]]
    _forward_post_hooks: dict[HookHandle, Callable[..., Any]]

    def __init__(self, name_scope: str | None = None, dtype: Any = None) -> None:
        scope = name_scope or _snake_case(type(self).__name__)
        # Past `__setattr__`, because networks slice a `LayerList` in every forward pass.
        vars(self).update(
            _full_name=f"{scope}_{next(_instance_numbers[scope])}",
            _dtype=dtype_or_default(dtype),
            _training=True,
            _names_given={"w": 0, "b": 0},
            _buffer_is_saved={},
            _forward_pre_hooks={},
            _forward_post_hooks={},
        )

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Compute the layer's result. Call the layer itself, so that its hooks run."""
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        if not (self._forward_pre_hooks or self._forward_post_hooks):
            return self.forward(*inputs, **kwargs)
        for hook in list(self._forward_pre_hooks.values()):
            if (replaced := hook(self, inputs)) is not None:
                inputs = replaced if isinstance(replaced, tuple) else (replaced,)
        output = self.forward(*inputs, **kwargs)
        for hook in list(self._forward_post_hooks.values()):
            if (replaced := hook(self, inputs, output)) is not None:
                output = replaced
        return output

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Call `hook(layer, inputs)` before `forward`.

        What it returns, unless None, replaces the inputs.
        """
        return HookHandle(self._forward_pre_hooks, hook)

    def register_forward_post_hook(self, hook: Callable[..., Any]) -> HookHandle:
        """Call `hook(layer, inputs, output)` after `forward`.

        What it returns, unless None, replaces the output.
        """
        return HookHandle(self._forward_post_hooks, hook)

    def __setattr__(self, name: str, value: Any) -> None:
        own = vars(self)
        if isinstance(value, Parameter | Layer) and "_full_name" not in own:
            raise ValueError(
                f"{type(self).__name__}.__init__ must call super().__init__() "
                f"before it sets {name!r}."
            )
        if isinstance(own.get(name), Parameter) and not isinstance(value, Parameter | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a parameter, and a {type(value).__name__} in "
                "its place would not be trained. "
                f"To change its elements, call {name}.set_value(...)."
            )
        super().__setattr__(name, value)

    def full_name(self) -> str:
        """Return a name that no other layer made in this process has, such as `linear_0`."""
        return self._full_name

    def create_parameter(
        self,
        shape: Any,
        attr: Any = None,
        dtype: Any = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Any:
        """Make a parameter that is named after this layer, for you to assign to an attribute.

        Returns None if `attr` is False. The other arguments are those of `fw.create_parameter`.
        """
        if attr is False:
            return None
        kind = "b" if is_bias else "w"
        name = f"{self._full_name}.{kind}_{self._names_given[kind]}"
        self._names_given[kind] += 1
        if dtype is None:
            dtype = self._dtype
        return create_parameter(shape, dtype, name, attr, is_bias, default_initializer)

    def add_parameter(self, name: str, parameter: Parameter | None) -> Parameter | None:
        """Hold a parameter under a computed name."""
        self._add(name, parameter, Parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: Layer) -> Layer:
        """Hold a sublayer under a computed name."""
        self._add(name, sublayer, Layer)
        return sublayer

    def register_buffer(self, name: str, tensor: Tensor | None, persistable: bool = True) -> None:
        """Hold a tensor that is not trained. If `persistable`, it is in `state_dict()`."""
        self._add(name, tensor, Tensor)
        self._buffer_is_saved[name] = persistable

    def _add(self, name: str, member: Any, kind: type) -> None:
        if not isinstance(member, kind | None):
            raise TypeError(
                f"{type(self).__name__}: {name!r} must be a {kind.__name__}, "
                f"not {type(member).__name__}."
            )
        if not isinstance(name, str) or not name or "." in name or hasattr(type(self), name):
            raise KeyError(
                f"{name!r} cannot name a member: it is empty, has a dot, "
                "or names a method of the layer."
            )
        setattr(self, name, member)

    def _members(self, kind: type | UnionType) -> dict[str, Any]:
        return {name: member for name, member in vars(self).items() if isinstance(member, kind)}

    @property
    def _parameters(self) -> dict[str, Parameter]:
        return self._members(Parameter)

    @property
    def _buffers(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self._members(Tensor).items()
            if not isinstance(tensor, Parameter)
        }

    @property
    def _sub_layers(self) -> dict[str, Layer]:
        return self._members(Layer)

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        """Yield the direct sublayers, each once, with their attribute names."""
        return _without_repeats(iter(self._sub_layers.items()))

    def children(self) -> Iterator[Layer]:
        """Yield the direct sublayers."""
        return (child for _, child in self.named_children())

    def _walk(self, prefix: str = "", above: tuple[Layer, ...] = ()) -> Iterator[tuple[str, Layer]]:
        """Yield every path to a layer, this one first, but none back to an enclosing layer."""
        yield prefix, self
        above = (*above, self)
        for name, child in self._sub_layers.items():
            if child not in above:
                yield from child._walk(_join(prefix, name), above)

    def named_sublayers(
        self, prefix: str = "", include_self: bool = False
    ) -> Iterator[tuple[str, Layer]]:
        """Yield the sublayers at every depth, each once, with their paths."""
        layers = _without_repeats(self._walk(prefix))
        return itertools.islice(layers, 0 if include_self else 1, None)

    def sublayers(self, include_self: bool = False) -> list[Layer]:
        """List the sublayers at every depth."""
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def _named(
        self, members: Callable[[Layer], Mapping[str, Any]], prefix: str, deep: bool
    ) -> Iterator[Any]:
        for path, layer in self._walk(prefix) if deep else [(prefix, self)]:
            yield from ((_join(path, name), member) for name, member in members(layer).items())

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters, each once, with their paths."""
        return _without_repeats(
            self._named(lambda layer: layer._parameters, prefix, include_sublayers)
        )

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        """List the parameters, frozen ones too."""
        return [parameter for _, parameter in self.named_parameters("", include_sublayers)]

    def named_buffers(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors held that are not parameters, each once, with their paths."""
        return _without_repeats(
            self._named(lambda layer: layer._buffers, prefix, include_sublayers)
        )

    def buffers(self, include_sublayers: bool = True) -> list[Tensor]:
        """List the tensors held that are not parameters."""
        return [buffer for _, buffer in self.named_buffers("", include_sublayers)]

    def apply(self, fn: Callable[[Layer], Any]) -> Self:
        """Call `fn` on every sublayer, innermost first, and then on this layer."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def _watched(self, what: str, read: Callable[[], T]) -> T:
        """Return `read()`, and have a function that is being traced retraced when that changes."""
        # A static Program is built once, and keeps what it was built with.
        if in_dynamic_mode() or static_program() is not None:
            return read()
        return guarded(f"{self._full_name}.{what}", read)

    @property
    def training(self) -> bool:
        """Whether the layer is in training mode. Compiled functions follow a change."""
        return self._watched("training", lambda: self._training)

    @training.setter
    def training(self, training: bool) -> None:
        self._training = bool(training)

    def train(self, mode: bool = True) -> Self:
        """Put this layer and its sublayers in training mode."""
        # Scripts call this on every step, so it makes no paths, as `_walk` would.
        mode = bool(mode)
        seen = set()
        layers: list[Layer] = [self]
        for layer in layers:  # It grows as it is read.
            if id(layer) not in seen:
                seen.add(id(layer))
                vars(layer)["_training"] = mode
                layers += layer._sub_layers.values()
        return self

    def eval(self) -> Self:
        """Turn dropout off, and make batch norm use its running statistics."""
        return self.train(False)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """Clear the gradient of every trainable parameter."""
        for parameter in self.parameters():
            if parameter.trainable:
                parameter.clear_gradient(set_to_zero)

    def _saved_tensors(self) -> dict[str, Tensor]:
        saved = {
            name: buffer
            for name, buffer in self._buffers.items()
            if self._buffer_is_saved.get(name)
        }
        return {**self._parameters, **saved}

    def state_dict(
        self, *, include_sublayers: bool = True, structured_name_prefix: str = ""
    ) -> dict[str, Tensor]:
        """Return the parameters and persistable buffers, by path.

        They are the layer's own tensors; `copy.deepcopy` makes a snapshot.
        """
        named = self._named(Layer._saved_tensors, "", include_sublayers)
        return {structured_name_prefix + path: tensor for path, tensor in named}

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Take values from tensors or arrays, and return the missing and the unexpected keys.

        A missing key gives a warning. A value of the wrong shape is an error, and then nothing has
        changed.
        """
        missing, unexpected = load_state(self.state_dict(), state_dict, strict=False)
        if missing:
            warnings.warn(
                f"set_state_dict: the state lacks {missing}, which keep their values.", stacklevel=2
            )
        return missing, unexpected

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Do `set_state_dict` with no warning. If `strict`, a missing or unexpected key raises."""
        return load_state(self.state_dict(), state_dict, strict)

    def to(self, device: Any = None, dtype: Any = None, blocking: bool | None = None) -> Self:
        """Move the parameters and buffers to `device`, and the floating ones to `dtype`, in place.

        A dtype alone may be given as the first argument.
        """
        if dtype is None and (isinstance(device, np.dtype) or device in _FLOAT_NAMES):
            dtype = device
            device = None
        place = None if device is None else as_place(device)
        tensors = [*self.parameters(), *self.buffers()]
        convert(tensors, place, None if dtype is None else dtype_or_default(dtype))
        if dtype is not None:
            for _, layer in self._walk():
                layer._dtype = dtype_or_default(dtype)
        return self

    def cuda(self, device_id: int = 0) -> Self:
        """Move the parameters and buffers to a GPU, in place."""
        return self.to(CUDAPlace(device_id))

    def cpu(self) -> Self:
        """Move the parameters and buffers to the CPU, in place."""
        return self.to("cpu")

    def astype(self, dtype: Any) -> Self:
        """Convert the floating parameters and buffers to `dtype`, in place."""
        return self.to(dtype=dtype)

    def double(self) -> Self:
        """Convert the floating parameters and buffers to float64, in place."""
        return self.to(dtype="float64")

    def float(self) -> Self:
        """Convert the floating parameters and buffers to float32, in place."""
        return self.to(dtype="float32")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. This is torch's name for `clear_gradients`."""
        self.clear_gradients(set_to_zero=not set_to_none)

    # Paddle's older names.
    set_dict = load_dict = set_state_dict

    def extra_repr(self) -> str:
        """Describe the settings that `repr` shows."""
        plain = self._members(int | float | str | tuple)
        return ", ".join(
            f"{name}={value!r}" for name, value in plain.items() if not name.startswith("_")
        )

    def __repr__(self) -> str:
        children = "".join(f"\n({name}): {child!r}" for name, child in self._sub_layers.items())
        body = textwrap.indent(children, "  ") + "\n" if children else ""
        return f"{type(self).__name__}({self.extra_repr()}{body})"


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _without_repeats(named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member
