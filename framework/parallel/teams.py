"""Replicas on threads, and how they meet. If one fails, all stop and the caller gets its error."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

# By axis name, the team that this thread works in, and its rank there.
_MEMBERSHIPS: contextvars.ContextVar[dict[Hashable, tuple[Team, int]] | None] = (
    contextvars.ContextVar("teams", default=None)
)


class DivergedError(RuntimeError):
    """The replicas did not all make the same collective call."""


class _Cancelled(BaseException):
    """Unwinds a replica after another has failed. User code that catches `Exception` lets it by."""


class Team:
    """`size` replicas of one call. They run at once or, with `in_turn`, in rank order."""

    def __init__(self, name: Hashable, size: int, in_turn: bool = False) -> None:
        self.name = name
        self.size = size
        self._in_turn = in_turn
        self._changed = threading.Condition()
        self._offers: dict[int, tuple[str, Any]] = {}
        self._turn = 0
        self._failure: BaseException | None = None

    def run(self, task: Callable[[int], T]) -> list[T]:
        """Run `task(rank)` for each rank, the first on this thread. All see this thread's modes."""
        results: dict[int, T] = {}

        def work(rank: int) -> None:
            _MEMBERSHIPS.set({**(_MEMBERSHIPS.get() or {}), self.name: (self, rank)})
            try:
                with self._changed:
                    self._wait(lambda: self._may_run(rank))
                results[rank] = task(rank)
                self.meet(rank, "the end of the function", None)
            except _Cancelled:
                pass
            except BaseException as error:
                error.add_note(f"Raised in replica {rank} of {self.size} of pmap.")
                self._fail(error)

        threads = []
        try:
            for rank in range(1, self.size):
                thread = threading.Thread(
                    target=contextvars.copy_context().run, args=(work, rank), daemon=True
                )
                thread.start()
                threads.append(thread)
            contextvars.copy_context().run(work, 0)
        except BaseException as error:
            self._fail(error)
        with self._changed:
            self._in_turn = False
            self._changed.notify_all()
        for thread in threads:
            thread.join()
        if self._failure is not None:
            raise self._failure
        return [results[rank] for rank in range(self.size)]

    def meet(self, rank: int, call: str, offer: Any) -> list[Any]:
        """Wait for all replicas, which must name the same `call`, and return what each offers."""
        with self._changed:
            offers = self._offers
            offers[rank] = call, offer
            self._turn = (rank + 1) % self.size
            if len(offers) == self.size:
                self._offers = {}
            self._changed.notify_all()
            self._wait(lambda: len(offers) == self.size and self._may_run(rank))
        for other, (reached, _) in offers.items():
            if reached != call:
                raise DivergedError(
                    f"pmap: replica {rank} reached {call} while replica {other} reached "
                    f"{reached}. Every replica must call the same collectives in the same order."
                )
        return [offers[other][1] for other in range(self.size)]

    def _may_run(self, rank: int) -> bool:
        return not self._in_turn or self._turn == rank

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._failure is not None or is_ready())
        if self._failure is not None:
            raise _Cancelled

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            if self._failure is None:
                self._failure = error
            self._changed.notify_all()


def membership(name: Hashable) -> tuple[Team, int] | None:
    """Return the team along that axis that this thread works in, and its rank there."""
    return (_MEMBERSHIPS.get() or {}).get(name)
