"""Layers that hold other layers, or parameters, by position or by key."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from framework.core.parameter import Parameter
from framework.nn.layer import Layer
from framework.nn.members import MemberTable

__all__ = ["LayerDict", "LayerList", "ParameterDict", "ParameterList", "Sequential"]


class _IdentityList(list[Any]):
    """A list that equals only a list of the same objects. Parameters compare by element."""

    def __eq__(self, other: Any) -> bool:
        return list(map(id, self)) == list(map(id, other))

    def __ne__(self, other: Any) -> bool:
        return not self == other


class _ListContainer(Layer):
    """A layer that holds members of one kind, named by their positions."""

    _kind: type = Layer

    def _listed(self) -> list[Any]:
        return self._watched("members", lambda: _IdentityList(self._members(self._kind).values()))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self._listed()[index]
        return self._from_slice(chosen) if isinstance(index, slice) else chosen

    def _from_slice(self, members: Any) -> _ListContainer:
        """Hold a slice. It is never of a user's subclass, whose constructor may take anything."""
        return LayerList(members) if self._kind is Layer else ParameterList(members)

    def __setitem__(self, index: int, member: Any) -> None:
        name = list(self._members(self._kind))[index]
        self._add(name, self._checked(member), self._kind)

    def __delitem__(self, index: int | slice) -> None:
        members = list(self)
        del members[index]
        self._renumber(members)

    def append(self, member: Any) -> Self:
        """Add a member at the end, and return this container."""
        return self.extend([member])

    def extend(self, members: Iterable[Any]) -> Self:
        """Add members at the end, and return this container."""
        positions = itertools.count(len(self._members(self._kind)))
        names = (name for name in map(str, positions) if name not in vars(self))
        # Check them all first, so that a bad member leaves the list as it was.
        added = {name: self._checked(member) for member, name in zip(members, names, strict=False)}
        vars(self).update(added)
        return self

    def insert(self, index: int, member: Any) -> None:
        """Add a member before position `index`."""
        members = list(self)
        members.insert(index, self._checked(member))
        self._renumber(members)

    def pop(self, key: int | slice = -1) -> Any:
        """Remove the member at a position, or a slice, and return it."""
        removed = self[key]
        del self[key]
        return removed

    def _renumber(self, members: list[Any]) -> None:
        for name in self._members(self._kind):
            delattr(self, name)
        self.extend(members)

    def _checked(self, member: Any) -> Any:
        if not isinstance(member, self._kind):
            raise TypeError(
                f"{type(self).__name__} holds {self._kind.__name__}s, but was given {member!r}."
            )
        return member


class LayerList(_ListContainer):
    """Hold layers in a list, so that they count as sublayers."""

    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__()
        self.extend(() if sublayers is None else sublayers)

    def __add__(self, other: Iterable[Layer]) -> LayerList:
        return LayerList([*self, *other])

    def __iadd__(self, modules: Iterable[Layer]) -> Self:
        return self.extend(list(modules))


class ParameterList(_ListContainer):
    """Hold parameters in a list, so that they count as the enclosing layer's."""

    _kind = Parameter

    def __init__(self, parameters: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        self.extend(() if parameters is None else parameters)


class Sequential(_ListContainer):
    """Apply layers one after another.

    Give the layers one by one or as a list, each alone or as a (name, layer) pair, or as one dict.
    """

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        if len(layers) == 1 and not isinstance(layers[0], Layer | tuple):
            layers = tuple(layers[0].items() if isinstance(layers[0], Mapping) else layers[0])
        for position, entry in enumerate(layers):
            name, layer = entry if isinstance(entry, tuple | list) else (str(position), entry)
            self.add_sublayer(name, self._checked(layer))

    def __getitem__(self, index: int | slice | str) -> Any:
        return super().__getitem__(self._position(index) if isinstance(index, str) else index)

    def __setitem__(self, index: int | str, member: Any) -> None:
        if isinstance(index, str):
            self.add_sublayer(index, self._checked(member))
        else:
            super().__setitem__(index, member)

    def __delitem__(self, index: int | slice | str) -> None:
        if isinstance(index, str):
            del self._sub_layers[index]
        else:
            super().__delitem__(index)

    def _position(self, name: str) -> int:
        return {key: position for position, key in enumerate(self._own_layers())}[name]

    def _from_slice(self, members: Any) -> _ListContainer:
        return Sequential(*members)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class LayerDict(Layer, MutableMapping[str, Layer]):
    """Hold layers in a dict, so that they count as sublayers."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self, sublayers: Mapping[str, Layer] | Iterable[tuple[str, Layer]] | None = None
    ) -> None:
        super().__init__()
        # Not attributes, because a key such as "train" or "values" would hide a method.
        self._layers: dict[str, Layer] = {}
        self.update(sublayers or {})

    def _own_layers(self) -> dict[str, Layer]:
        return {**super()._own_layers(), **self._layers}

    @property
    def _sub_layers(self) -> MemberTable:
        return MemberTable(self._own_layers, self._layers)

    def __getitem__(self, key: str) -> Layer:
        return self._layers[key]

    def __setitem__(self, key: str, sublayer: Layer) -> None:
        if not isinstance(sublayer, Layer):
            raise TypeError(f"LayerDict holds Layers, but was given {sublayer!r} for {key!r}.")
        self._layers[key] = sublayer

    def __delitem__(self, key: str) -> None:
        del self._layers[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)


class ParameterDict(Layer, MutableMapping[str, Parameter]):
    """Hold parameters in a dict, so that they count as the enclosing layer's."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self, parameters: Mapping[str, Parameter] | Iterable[tuple[str, Parameter]] | None = None
    ) -> None:
        super().__init__()
        self.update(parameters or {})

    def __getitem__(self, key: str) -> Parameter:
        return self._parameters[key]

    def __setitem__(self, key: str, parameter: Parameter) -> None:
        self.add_parameter(key, parameter)

    def __delitem__(self, key: str) -> None:
        del self._parameters[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)
