"""Lets an object of the library's own be a container in a tree, as a list or a dict is."""

from collections.abc import Hashable
from typing import Any, Self


class TreeNode:
    """An object made of named children, and of a static part that belongs to the structure."""

    __slots__ = ()

    def _take_apart(self) -> tuple[Hashable, dict[str, Any]]:
        """Return the static part and the children."""
        raise NotImplementedError

    @classmethod
    def _put_together(cls, static: Any, children: dict[str, Any]) -> Self:
        """Undo `_take_apart`. The children need not be of their old types."""
        raise NotImplementedError
