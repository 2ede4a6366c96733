"""Paddle's mixed-precision switches. Code that has them off runs; turning one on is an error."""

from framework.amp.switches import (
    GradScaler,
    auto_cast,
    decorate,
    is_autocast_enabled,
    is_bfloat16_supported,
    is_float16_supported,
)

__all__ = [
    "GradScaler",
    "auto_cast",
    "decorate",
    "is_autocast_enabled",
    "is_bfloat16_supported",
    "is_float16_supported",
]
