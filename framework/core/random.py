"""The global RNG state: a seed and a counter, in a tensor that Programs capture like any other."""

import secrets
import threading

import numpy as np

import prim
from framework.core.mapped_axes import mapped_axes, position_along
from framework.core.placement import moved, on_host
from framework.core.places import CPU, Place
from framework.core.program import current_program
from framework.core.tensor import Tensor, mark_as_follower, store, stored, wrap
from prim.value import Value

_ONE_DRAW = np.array([0, 1], np.int64)
# Odd, and with no pattern in its bits, so that the seeds of examples and axes do not meet.
_NEXT_STREAM = np.array([0x61C8864680B583EB, 0], np.int64)
LOCK = threading.RLock()

STATE: Tensor = mark_as_follower(wrap(np.array([secrets.randbits(63), 0], np.int64)))


def seed(seed: int) -> None:
    """Restart the random stream. A seed gives the same draws in eager, static and compiled code."""
    set_rng_state([int(seed) % 2**63, 0])


def get_rng_state() -> list[int]:
    """Return the position in the random stream, for `set_rng_state`."""
    return STATE.tolist() if _is_traced() else on_host(stored(STATE)).tolist()


def set_rng_state(state_list: list[int]) -> None:
    """Return to a position that `get_rng_state` gave."""
    state = np.array(state_list, np.int64)
    if state.shape != (2,):
        raise ValueError(
            f"set_rng_state: expected the two integers from get_rng_state(), got {state_list!r}."
        )
    if _is_traced():
        STATE.rebind(prim.constant(value=state))
    else:
        store(STATE, state)


def _is_traced() -> bool:
    return (program := current_program()) is not None and program.replays_call


def next_key(place: Place = CPU) -> Value:
    """Return a key for one random op in `place`. No other op gets it, nor another example."""
    with LOCK:
        # A compiled step may have left it on a GPU.
        key = moved(STATE.value, CPU)
        STATE.rebind(key + _ONE_DRAW)
    for depth, axis in enumerate(mapped_axes()):
        if axis.own_random_streams:
            stream_number = prim.add(position_along(depth), 1)
            key = prim.add(key, prim.multiply(stream_number, _NEXT_STREAM ** (depth + 1)))
    return moved(key, place)
