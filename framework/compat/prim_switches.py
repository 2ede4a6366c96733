"""Paddle's `base.core` switches, over `prim`'s two.

Paddle switches a static Program's forward and backward decomposition separately. A composite here
is its decomposition in both directions, so either one turns the static switch on.
"""

from contextvars import ContextVar

import prim

__all__ = [
    "_is_all_prim_enabled",
    "_is_bwd_prim_enabled",
    "_is_eager_prim_enabled",
    "_is_fwd_prim_enabled",
    "_set_prim_all_enabled",
    "_set_prim_backward_enabled",
    "_set_prim_forward_enabled",
    "set_prim_eager_enabled",
]

# The direction that reads as off while the static switch is on for the other alone.
_direction_off: ContextVar[str | None] = ContextVar("direction_off", default=None)

set_prim_eager_enabled = prim.set_eager_enabled
_is_eager_prim_enabled = prim.is_eager_enabled


def _set_directions(forward: bool, backward: bool) -> None:
    prim.set_static_enabled(forward or backward)
    if bool(forward) == bool(backward):
        _direction_off.set(None)
    else:
        _direction_off.set("backward" if forward else "forward")


def _set_prim_all_enabled(value: bool) -> None:
    _set_directions(value, value)


def _set_prim_forward_enabled(value: bool) -> None:
    _set_directions(value, _is_bwd_prim_enabled())


def _set_prim_backward_enabled(value: bool) -> None:
    _set_directions(_is_fwd_prim_enabled(), value)


def _is_fwd_prim_enabled() -> bool:
    return prim.is_static_enabled() and _direction_off.get() != "forward"


def _is_bwd_prim_enabled() -> bool:
    return prim.is_static_enabled() and _direction_off.get() != "backward"


def _is_all_prim_enabled() -> bool:
    return _is_fwd_prim_enabled() and _is_bwd_prim_enabled()
