"""`Layer`: a function with parameters, buffers and sublayers, all held as ordinary attributes."""

from __future__ import annotations

import itertools
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import MappingProxyType, UnionType
from typing import Any, Self, TypeVar

import numpy as np

from framework.core.conversion import dtype_or_default
from framework.core.host_state import guarded
from framework.core.parameter import Parameter
from framework.core.places import CUDAPlace, as_place
from framework.core.tensor import Tensor
from framework.nn.hooks import HookHandle, Hooks, call_with_hooks
from framework.nn.initializer import Initializer
from framework.nn.members import MemberTable
from framework.nn.parameters import create_parameter
from framework.nn.state import convert, load_state
from framework.programs.mode import in_dynamic_mode, static_program
from prim.dtypes import DType

T = TypeVar("T")
_FLOAT_NAMES = ("float16", "float32", "float64")
_instance_numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


class Layer:
    """The base of every network.

    Assign parameters and sublayers in `__init__`, and define `forward`.
    """

    _full_name: str
    _dtype: DType
    _training: bool
    _names_given: dict[str, int]
    _buffer_is_saved: dict[str, bool]
    _forward_pre_hooks: Hooks
    _forward_post_hooks: Hooks
    # The attributes that are second names for parameters of sublayers.
    _parameter_aliases: Mapping[str, Any] = MappingProxyType({})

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
        return call_with_hooks(self, inputs, kwargs)

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> HookHandle:
        """Call `hook(layer, inputs)` before `forward`; with `prepend`, before the other hooks.

        What it returns, unless None, replaces the inputs. With `with_kwargs` it is called as
        `hook(layer, inputs, kwargs)`, and may return the pair `(inputs, kwargs)`.
        """
        return HookHandle(self._forward_pre_hooks, hook, prepend, with_kwargs)

    def register_forward_post_hook(
        self,
        hook: Callable[..., Any],
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> HookHandle:
        """Call `hook(layer, inputs, output)` after `forward`; with `prepend`, before other hooks.

        What it returns, unless None, replaces the output. With `with_kwargs` it also gets the
        keyword arguments, before `output`. With `always_call` it runs even if the call raises.
        """
        return HookHandle(self._forward_post_hooks, hook, prepend, with_kwargs, always_call)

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

    def _own_parameters(self) -> dict[str, Parameter]:
        return self._members(Parameter)

    def _own_buffers(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in self._members(Tensor).items()
            if not isinstance(tensor, Parameter)
        }

    def _own_layers(self) -> dict[str, Layer]:
        return self._members(Layer)

    @property
    def _parameters(self) -> MemberTable:
        return MemberTable(self._own_parameters, vars(self))

    @property
    def _buffers(self) -> MemberTable:
        return MemberTable(self._own_buffers, vars(self))

    @property
    def _sub_layers(self) -> MemberTable:
        return MemberTable(self._own_layers, vars(self))

    def get_sublayer(self, target: str) -> Layer:
        """Return the sublayer at a path such as `"body.0"`."""
        return self._member_at("sublayer", self._walk(), target)

    def get_parameter(self, target: str) -> Parameter:
        """Return the parameter at a path such as `"body.0.weight"`."""
        return self._member_at("parameter", self.named_parameters(remove_duplicate=False), target)

    def get_buffer(self, target: str) -> Tensor:
        """Return the buffer at a path."""
        return self._member_at("buffer", self.named_buffers(remove_duplicate=False), target)

    def _member_at(self, kind: str, named: Iterator[tuple[str, T]], target: str) -> T:
        for path, member in named:
            if path == target:
                return member
        raise AttributeError(f"{type(self).__name__} has no {kind} {target!r}.")

    def named_children(self) -> Iterator[tuple[str, Layer]]:
        """Yield the direct sublayers, each once, with their attribute names."""
        return _without_repeats(iter(self._own_layers().items()))

    def children(self) -> Iterator[Layer]:
        """Yield the direct sublayers."""
        return (child for _, child in self.named_children())

    def _walk(self, prefix: str = "", above: tuple[Layer, ...] = ()) -> Iterator[tuple[str, Layer]]:
        """Yield every path to a layer, this one first, but none back to an enclosing layer."""
        yield prefix, self
        above = (*above, self)
        for name, child in self._own_layers().items():
            if child not in above:
                yield from child._walk(_join(prefix, name), above)

    def named_sublayers(
        self,
        prefix: str = "",
        include_self: bool = False,
        layers_set: set[Layer] | None = None,
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, Layer]]:
        """Yield the sublayers at every depth with their paths, each once if `remove_duplicate`.

        Those in `layers_set` are left out.
        """
        layers = _without_repeats(self._walk(prefix)) if remove_duplicate else self._walk(prefix)
        layers = itertools.islice(layers, 0 if include_self else 1, None)
        return (pair for pair in layers if pair[1] not in layers_set) if layers_set else layers

    def sublayers(self, include_self: bool = False) -> list[Layer]:
        """List the sublayers at every depth."""
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def _named(
        self, members: Callable[[Layer], Mapping[str, Any]], prefix: str, deep: bool
    ) -> Iterator[Any]:
        for path, layer in self._walk(prefix) if deep else [(prefix, self)]:
            yield from ((_join(path, name), member) for name, member in members(layer).items())

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters with their paths, each once if `remove_duplicate`."""
        named = self._named(Layer._own_parameters, prefix, include_sublayers)
        return _without_repeats(named) if remove_duplicate else named

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        """List the parameters, frozen ones too."""
        return [parameter for _, parameter in self.named_parameters("", include_sublayers)]

    def named_buffers(
        self, prefix: str = "", include_sublayers: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors held that are not parameters, as `named_parameters` does."""
        named = self._named(Layer._own_buffers, prefix, include_sublayers)
        return _without_repeats(named) if remove_duplicate else named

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
                layers += layer._own_layers().values()
        return self

    def eval(self) -> Self:
        """Turn dropout off, and make batch norm use its running statistics."""
        return self.train(False)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        """Clear the gradient of every trainable parameter."""
        for parameter in self.parameters():
            if parameter.trainable:
                parameter.clear_gradient(set_to_zero)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Let gradients reach every parameter, or stop them."""
        for parameter in self.parameters():
            parameter.stop_gradient = not requires_grad
        return self

    def _saved_tensors(self) -> dict[str, Tensor]:
        saved = {
            name: buffer
            for name, buffer in self._own_buffers().items()
            if self._buffer_is_saved.get(name)
        }
        return {**self._own_parameters(), **saved}

    def state_dict(
        self,
        destination: dict[str, Tensor] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        *,
        keep_vars: bool = True,
    ) -> dict[str, Tensor]:
        """Return the parameters and persistable buffers by path, in `destination` if it is given.

        They are the layer's own tensors, or without `keep_vars` detached ones. `copy.deepcopy`
        makes a snapshot.
        """
        state = {} if destination is None else destination
        for path, tensor in self._named(Layer._saved_tensors, "", include_sublayers):
            state[structured_name_prefix + path] = tensor if keep_vars else tensor.detach()
        return state

    def to_static_state_dict(self) -> dict[str, Tensor]:
        """Return `state_dict()` together with the buffers that are not persistable."""
        return {**self.state_dict(), **dict(self.named_buffers(remove_duplicate=False))}

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """Take values from tensors or arrays, and return the missing and the unexpected keys.

        The keys are paths, or without `use_structured_name` the tensors' names. A missing key gives
        a warning. A value of the wrong shape is an error, and then nothing has changed.
        """
        tensors = self.state_dict()
        if not use_structured_name:
            tensors = {tensor.name or path: tensor for path, tensor in tensors.items()}
        missing, unexpected = load_state(tensors, state_dict, False, self._alias_paths())
        if missing:
            warnings.warn(
                f"set_state_dict: the state lacks {missing}, which keep their values.", stacklevel=2
            )
        return missing, unexpected

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Do `set_state_dict` with no warning. If `strict`, a missing or unexpected key raises."""
        return load_state(self.state_dict(), state_dict, strict, self._alias_paths())

    def _alias_paths(self) -> set[str]:
        return {
            path for path, _ in self._named(lambda layer: layer._parameter_aliases, "", deep=True)
        }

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
        children = "".join(f"\n({name}): {child!r}" for name, child in self._own_layers().items())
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
