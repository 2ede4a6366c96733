"""Checks that refuse an invalid option by its name, or a call made in the wrong place."""

import math
import numbers
from typing import Any

import numpy as np

from framework.core.program import current_program
from framework.core.tensor import Tensor
from framework.programs.mode import static_program
from prim.errors import NotConcreteError


def real(name: str, value: Any) -> float:
    """Return `value` as a float that is not NaN."""
    if isinstance(value, Tensor | np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    if math.isnan(value):
        raise ValueError(f"{name} must be a number, not NaN.")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    """Return `value` as a finite float that is at least 0."""
    number = real(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, but is {number}.")
    return number


def positive(name: str, value: Any) -> float:
    """Return `value` as a float above 0."""
    number = real(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, but is {number}.")
    return number


def fraction(name: str, value: Any) -> float:
    """Return `value` as a float in [0, 1)."""
    number = real(name, value)
    if not 0 <= number < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, but is {number}.")
    return number


def count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int that is at least `least`."""
    number = real(name, value)
    if number < least or not number.is_integer():
        raise ValueError(f"{name} must be a whole number that is at least {least}, but is {value}.")
    return int(number)


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool."""
    if not isinstance(value, bool | np.bool_ | int) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def require_outside_trace(what: str) -> None:
    """Refuse an action in Python, which a compiled function would take only on its first call."""
    if current_program() is not static_program():
        raise NotConcreteError(f"{what} acts in Python, so call it outside the compiled function")
