"""The global random state: a seed and a count of draws, in a tensor that Programs capture like any other."""

import secrets
import threading

import numpy as np

from framework.core.tensor import Tensor, wrap
from prim.operand import Value

_ONE_DRAW = np.array([0, 1], np.int64)
_lock = threading.RLock()

STATE: Tensor = wrap(np.array([secrets.randbits(63), 0], np.int64))


def seed(seed: int) -> None:
    """Restart the random stream. The same seed gives the same draws in eager, static and compiled code."""
    set_rng_state([int(seed) % 2**63, 0])


def get_rng_state() -> list[int]:
    """The position in the random stream, for `set_rng_state`."""
    return np.asarray(STATE._held).tolist()


def set_rng_state(state_list: list[int]) -> None:
    """Return to a position that `get_rng_state` gave."""
    state = np.array(state_list, np.int64)
    if state.shape != (2,):
        raise ValueError(f"set_rng_state: expected the two integers from get_rng_state(), got {state_list!r}.")
    STATE._held = state


def next_key() -> Value:
    """A key for one random op, which no other draw will use."""
    with _lock:
        key = STATE.value
        STATE.rebind(key + _ONE_DRAW)
    return key
