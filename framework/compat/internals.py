"""Undocumented helpers of Paddle's that libraries built on it call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from framework import static
from framework.core.program import current_program
from framework.core.tensor import Tensor
from framework.programs.program import Program


def non_static_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function refuse to run while a static Program is built. `to_static` may trace it."""

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if isinstance(current_program(), Program):
            raise RuntimeError(
                f"{function.__name__} cannot be part of a static Program. "
                "Call disable_static() first."
            )
        return function(*args, **kwargs)

    return checked


def use_pir_api() -> bool:
    """Say that Programs are those of Paddle 3, not the older protobuf ones."""
    return True


def in_pir_mode() -> bool:
    """Say whether ops are added to a Program."""
    return not static.in_dynamic_mode()


def in_dynamic_or_pir_mode() -> bool:
    """Return True: Paddle's older kind of Program does not exist here."""
    return True


def _as_list(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, Sequence) else [items]


def as_tensors(xs: Any) -> Any:
    """Make a tuple of one tensor or several. Anything else is returned as it is."""
    return tuple(_as_list(xs)) if isinstance(xs, Tensor | Sequence) else xs


def _append_grad_suffix_(name: str) -> str:
    return f"{name}@GRAD"
