"""Paddle's tables of a layer's members, such as `_parameters`, which libraries edit directly."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any


class MemberTable(MutableMapping[str, Any]):
    """A view of the members that `read` finds. A change goes to `store`, where they are held."""

    def __init__(self, read: Callable[[], dict[str, Any]], store: dict[str, Any]) -> None:
        self._read = read
        self._store = store

    def __getitem__(self, name: str) -> Any:
        return self._read()[name]

    def __setitem__(self, name: str, member: Any) -> None:
        self._store[name] = member

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        del self._store[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return repr(self._read())
