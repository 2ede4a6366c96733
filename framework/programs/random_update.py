"""Keeps threads that run compiled code at the same time from using the same random numbers."""

import os
from collections.abc import Sequence

from framework.core import random
from framework.core.atomic import Write
from framework.core.program import BaseProgram
from framework.core.pruning import has_effects
from framework.core.state_update import StateUpdate
from framework.core.tensor import stored
from prim.value import Value

if hasattr(os, "register_at_fork"):
    # Another thread may be drawing, and a child would wait for it for ever.
    os.register_at_fork(
        before=random.LOCK.acquire,
        after_in_parent=random.LOCK.release,
        after_in_child=random.LOCK.release,
    )


class RandomStateUpdate(StateUpdate):
    """A `StateUpdate` that counts only if no other thread has drawn since its run began."""

    def __init__(self, program: BaseProgram) -> None:
        super().__init__(program)
        draws = random.STATE in program.written
        # A run with effects cannot be repeated.
        self._may_repeat = draws and not any(map(has_effects, program.nodes))

    def try_commit(
        self, rng_state: Value, arrays: Sequence[Value], also: Sequence[Write] = ()
    ) -> bool:
        """Commit a run that began at `rng_state`, or return False if it must be repeated."""
        if not self._may_repeat:
            self.commit(arrays, also)
            return True
        with random.LOCK:
            if stored(random.STATE) is not rng_state:
                return False
            self.commit(arrays, also)
        return True
