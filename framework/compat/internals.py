"""Undocumented helpers of Paddle's that libraries built on it call."""

import functools
from collections.abc import Callable
from typing import Any

from framework.core.program import current_program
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


def internal_paths() -> dict[str, dict[str, Any]]:
    """Map each of Paddle's modules to the helpers that it holds."""
    return {
        "paddle.base.framework": {"non_static_only": non_static_only, "use_pir_api": use_pir_api},
        "paddle.framework": {"use_pir_api": use_pir_api},
    }
