"""Tolerances, and the wording of a disagreement."""

from typing import NamedTuple

import numpy as np

from prim.dtypes import float64, is_inexact


def _wide(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, np.result_type(array, float64))


class Tolerance(NamedTuple):
    """A value may be off by `atol + rtol * |reference|`."""

    atol: float
    rtol: float

    def allowed(self, reference: np.ndarray) -> np.ndarray:
        finite = np.nan_to_num(reference, posinf=0, neginf=0)
        return self.atol + self.rtol * np.abs(_wide(finite))

    def excess(self, found: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Measure how far each element is out of tolerance: positive if it is. NaN equals NaN."""
        same = (found == reference) | ((found != found) & (reference != reference))
        if not is_inexact(reference.dtype):
            return np.where(same, 0.0, 1.0)
        with np.errstate(all="ignore"):
            over = np.abs(_wide(found) - _wide(reference)) - self.allowed(reference)
        return np.where(same, 0.0, np.where(np.isnan(over), np.inf, over))


class NamedValues(NamedTuple):
    """Values, and the name of what computed them."""

    name: str
    values: np.ndarray


def require_close(
    where: str, found: NamedValues, reference: NamedValues, tolerance: Tolerance, note: str = ""
) -> None:
    """Raise an `AssertionError` that shows the worst element, unless the two sides agree."""
    if found.values.shape != reference.values.shape:
        raise AssertionError(
            f"{where}: {found.name} gives shape {list(found.values.shape)}, "
            f"but {reference.name} gives {list(reference.values.shape)}."
        )
    excess = tolerance.excess(found.values, reference.values)
    if wrong := np.count_nonzero(excess > 0):
        worst = int(np.argmax(excess))
        raise AssertionError(
            f"{where}: {found.name} and {reference.name} disagree in {wrong} of {excess.size} "
            f"elements. The worst is {element(worst, excess.shape)}: {found.name} gives "
            f"{found.values.flat[worst]} and {reference.name} gives "
            f"{reference.values.flat[worst]} ({describe(tolerance)}).{note}"
        )


def largest(array: np.ndarray) -> float:
    """Return the largest finite magnitude, or 0."""
    return float(np.max(np.abs(_wide(array)), where=np.isfinite(array), initial=0))


def element(position: int, shape: tuple[int, ...]) -> str:
    """Name an element in a message, given its position in row-major order."""
    return f"element {[int(index) for index in np.unravel_index(position, shape)]}"


def describe(tolerance: Tolerance) -> str:
    return f"atol={tolerance.atol:.3g}, rtol={tolerance.rtol:.3g}"


def require_tolerances(caller: str, atol: float | None, rtol: float | None) -> None:
    """Refuse a tolerance with which a check could not fail."""
    for name, value in (("atol", atol), ("rtol", rtol)):
        if value is not None and not 0 <= value < np.inf:
            raise ValueError(f"{caller}: {name} must be finite and at least 0, not {value}.")


def require_settings(
    caller: str, order: int, atol: float | None, rtol: float | None, eps: float | None
) -> None:
    """Refuse the settings of a check against differences that make no sense."""
    require_tolerances(caller, atol, rtol)
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"{caller}: order must be an integer of at least 1, not {order!r}.")
    if eps is not None and not 0 < eps < np.inf:
        raise ValueError(f"{caller}: eps must be positive and finite, not {eps}.")
