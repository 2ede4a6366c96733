"""Layers that hold other layers, or parameters, by position or by key."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from framework.core.parameter import Parameter
from framework.nn.layer import Layer

__all__ = ["LayerDict", "LayerList", "ParameterList", "Sequential"]


class _Identities(list[Any]):
    """Equal only to a list of the very same objects. Parameters themselves compare by element."""

    def __eq__(self, other: Any) -> bool:
        return list(map(id, self)) == list(map(id, other))

    def __ne__(self, other: Any) -> bool:
        return not self == other


class _Listing(Layer):
    """Members of one kind, named by their positions."""

    _kind: type = Layer

    def _listed(self) -> list[Any]:
        return self._watched("members", lambda: _Identities(self._members(self._kind).values()))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._listed())

    def __len__(self) -> int:
        return len(self._listed())

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self._listed()[index]
        return self._part(chosen) if isinstance(index, slice) else chosen

    def _part(self, members: Any) -> _Listing:
        """A slice. It is never of a user's subclass, whose constructor may take anything."""
        return LayerList(members) if self._kind is Layer else ParameterList(members)

    def __setitem__(self, index: int, member: Any) -> None:
        self._add(list(self._members(self._kind))[index], self._checked(member), self._kind)

    def __delitem__(self, index: int | slice) -> None:
        members = list(self)
        del members[index]
        self._renumber(members)

    def append(self, member: Any) -> Self:
        """Add a member at the end."""
        return self.extend([member])

    def extend(self, members: Iterable[Any]) -> Self:
        """Add members at the end."""
        names = itertools.filterfalse(
            vars(self).__contains__, map(str, itertools.count(len(self._members(self._kind))))
        )
        vars(self).update(
            {name: self._checked(member) for member, name in zip(members, names, strict=False)}
        )
        return self

    def insert(self, index: int, member: Any) -> None:
        """Add a member before position `index`."""
        members = list(self)
        members.insert(index, self._checked(member))
        self._renumber(members)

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


class LayerList(_Listing):
    """A list whose layers count as sublayers."""

    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__()
        self.extend(() if sublayers is None else sublayers)


class ParameterList(_Listing):
    """A list whose parameters count as the layer's own."""

    _kind = Parameter

    def __init__(self, parameters: Iterable[Parameter] | None = None) -> None:
        super().__init__()
        self.extend(() if parameters is None else parameters)


class Sequential(_Listing):
    """Layers applied one after another. Give them bare, as (name, layer) pairs, or as one dict."""

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        if len(layers) == 1 and not isinstance(layers[0], Layer | tuple):
            layers = tuple(layers[0].items() if isinstance(layers[0], Mapping) else layers[0])
        for position, entry in enumerate(layers):
            name, layer = entry if isinstance(entry, tuple | list) else (str(position), entry)
            self.add_sublayer(name, self._checked(layer))

    def __getitem__(self, index: int | slice | str) -> Any:
        return super().__getitem__(self._position(index) if isinstance(index, str) else index)

    def _position(self, name: str) -> int:
        return {key: position for position, key in enumerate(self._sub_layers)}[name]

    def _part(self, members: Any) -> _Listing:
        return Sequential(*members)

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class LayerDict(Layer, MutableMapping[str, Layer]):
    """A dict whose layers count as sublayers."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self, sublayers: Mapping[str, Layer] | Iterable[tuple[str, Layer]] | None = None
    ) -> None:
        super().__init__()
        # Not attributes, because a key such as "train" or "values" would hide a method.
        self._layers: dict[str, Layer] = {}
        self.update(sublayers or {})

    @property
    def _sub_layers(self) -> dict[str, Layer]:
        return {**super()._sub_layers, **self._layers}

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
