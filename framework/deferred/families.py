"""What plans that differ only in their sizes have learnt between them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from framework.core.lru_cache import LRUCache
from framework.deferred.signatures import Signature

# An application's position in a plan, and which of its results.
Output: TypeAlias = tuple[int, int]


@dataclass(eq=False)
class Family:
    """The plans with the same ops and wiring, as a step has for each size of its batch.

    Attributes:
        size: How many plans there have been.
        spent: The estimated time for which they have run since one was compiled.
        full_compilations: How often in a row compiling one had to run the graph passes.
        resizes: Whether the latest compilation did not, and so took milliseconds.
        outputs: The results that are used after a run.
        varying: The inputs that have been seen to change.
        lines: The user's line for each application.
    """

    size: int = 0
    spent: float = 0
    full_compilations: int = 0
    resizes: bool = False
    outputs: frozenset[Output] = frozenset()
    varying: frozenset[int] = frozenset()
    lines: list[str | None] = field(default_factory=list)


FAMILIES: LRUCache[Hashable, Family] = LRUCache(256)


def family_of(key: tuple[Any, ...]) -> Family:
    """Find the family for a new plan's key, and count the plan."""
    blind = tuple([_without_sizes(x) if type(x) is Signature else x for x in key])
    family = FAMILIES.get(blind) or FAMILIES.put(blind, Family())
    family.size += 1
    return family


def _without_sizes(signature: Signature) -> Hashable:
    fractions = [value for value in signature.attrs.values() if type(value) is float]
    return signature.op, signature.wanted, signature.types[0].dtype, *fractions
