"""Keeps threads that run compiled code at the same time from using the same random numbers."""

import os
from collections.abc import Sequence
from typing import Any

from framework.core import random
from framework.core.program import BaseProgram
from framework.core.pruning import has_effects
from framework.core.state_update import StateUpdate
from prim.value import Value

if hasattr(os, "register_at_fork"):
    # Another thread may be drawing, and a child would wait for it for ever.
    os.register_at_fork(
        before=random.LOCK.acquire,
        after_in_parent=random.LOCK.release,
        after_in_child=random.LOCK.release,
    )


class DrawingUpdate(StateUpdate):
    """A run draws from a copy of the random state, so it counts only if no other thread has drawn meanwhile."""

    def __init__(self, program: BaseProgram) -> None:
        super().__init__(program)
        # A run with effects cannot be repeated.
        self._is_exclusive = random.STATE in program.written and not any(
            map(has_effects, program.nodes)
        )

    def try_commit(
        self, stream: Value, arrays: Sequence[Value], also: Sequence[tuple[Any, str, Any]] = ()
    ) -> bool:
        """`commit` a run that began with the random state at `stream`. False if it must be repeated."""
        if not self._is_exclusive:
            self.commit(arrays, also)
            return True
        with random.LOCK:
            if is_current := random.STATE._held is stream:
                self.commit(arrays, also)
        return is_current
