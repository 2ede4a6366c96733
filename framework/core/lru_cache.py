"""A bounded cache."""

from collections import OrderedDict
from contextlib import suppress
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class LRUCache(Generic[Key, Item]):
    """Keeps the `limit` most recently used items.

    Threads may share one. It takes no lock, so a `fork` cannot leave it locked.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._items: OrderedDict[Key, Item] = OrderedDict()

    def get(self, key: Key) -> Item | None:
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:
            return None

    def put(self, key: Key, item: Item) -> Item:
        """Keep `item`, and return it."""
        self._items[key] = item
        if len(self._items) > self._limit:
            with suppress(KeyError):
                self._items.popitem(last=False)
        return item

    def values(self) -> list[Item]:
        return list(self._items.values())

    def discard(self, key: Key) -> None:
        self._items.pop(key, None)

    def __len__(self) -> int:
        return len(self._items)
