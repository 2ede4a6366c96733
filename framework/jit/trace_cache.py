"""The attempts that a compiled function remembers, and when it should stop making more."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np

from framework.core.lru_cache import LRUCache
from framework.core.tensor import Tensor
from framework.jit.guards import PythonGuards
from framework.jit.obstacles import TraceObstacle
from framework.jit.signature import StaticArgument, static_arguments
from framework.jit.tracing import Attempt, UseCount

# The key of a call's arguments, and then the modes.
Signature: TypeAlias = tuple[Any, ...]

# Kinds of call that a function remembers, and attempts of each kind that differ in what they read.
SIGNATURES_KEPT = 64
VARIANTS_KEPT = 8
# An attempt has paid for itself once it has served this many calls.
PAYS_OFF = 200
# So many that have not, for calls that differ only in numbers, shapes or guards, are a storm.
STORM = 10

_EVERY_FAMILY = "every family"


class TraceCache:
    """Finds the attempt for a call. In a storm, one that is no trace stands for new calls."""

    def __init__(self) -> None:
        self._attempts: LRUCache[Signature, tuple[Attempt, ...]] = LRUCache(SIGNATURES_KEPT)
        # The attempts that may not have paid for themselves yet, each with its family.
        self._unpaid: list[tuple[Hashable, UseCount]] = []
        # How many were used only once before an object among their arguments was gone.
        self._orphans = 0
        self._storms: dict[Hashable, Attempt] = {}

    def attempts(self, signature: Signature) -> tuple[Attempt, ...]:
        """Return the attempts for a signature, the newest first."""
        return self._attempts.get(signature) or ()

    def find(self, signature: Signature, tensors: list[Tensor]) -> Attempt | None:
        """Return an attempt that holds for this call."""
        for attempt in self._attempts.get(signature) or ():
            if attempt.holds(tensors):
                return attempt
        if not self._storms:
            return None
        return self._storms.get(_EVERY_FAMILY) or self._storms.get(_family(signature))

    def begin_storm(self, signature: Signature, cause: str | None) -> Attempt | None:
        """If one more attempt would be too many, return the one that stands for it from now on."""
        self._unpaid = [pair for pair in self._unpaid if pair[1].calls < PAYS_OFF]
        family = _family(signature)
        if len(self._unpaid) >= SIGNATURES_KEPT or self._orphans >= STORM:
            family = _EVERY_FAMILY
        elif sum(other == family for other, _ in self._unpaid) < STORM:
            return None
        obstacle = TraceObstacle.STORM.at(None, cause=cause or "its arguments change")
        self._storms[family] = Attempt(obstacle, PythonGuards())
        return self._storms[family]

    def add(self, signature: Signature, attempt: Attempt) -> None:
        """Remember an attempt, until an object among its arguments is gone."""
        earlier = self.attempts(signature)
        self._attempts.put(signature, (attempt, *earlier[: VARIANTS_KEPT - 1]))
        uses = attempt.uses
        self._unpaid.append((_family(signature), uses))
        own = weakref.ref(self)

        def forget(_: Any) -> None:
            if (cache := own()) is not None:
                cache._attempts.discard(signature)
                cache._orphans = cache._orphans + 1 if uses.calls <= 1 else 0

        statics = static_arguments(signature[0])
        attempt.watchers = [weakref.ref(x.value, forget) for x in statics if x.is_weak]


def _family(signature: Signature) -> Hashable:
    """Return what the signatures that differ only in numbers, text and shapes have in common."""
    (structure, *parts), *modes = signature
    return structure, *map(_kind, parts), *modes


def _kind(part: Any) -> Any:
    if type(part) is tuple:
        return part[1:3]  # A tensor's dtype and its role in gradients.
    if type(part) is not StaticArgument or part.is_weak or type(part.value) is bool:
        return part
    return float if isinstance(part.value, int | float | np.number) else type(part.value)
