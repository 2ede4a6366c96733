"""`check_vjp`: eager and compiled derivatives against each other and against finite differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framework.testing.axis_map_check import check_declared_axes
from framework.testing.calls import Call, isolated, setting
from framework.testing.comparison import (
    Side,
    Tolerance,
    describe,
    element,
    largest,
    require_close,
    require_settings,
)
from framework.testing.differences import Differences, directions
from framework.testing.ladder import Ladder, Orders
from framework.testing.reference import Reference
from prim.dtypes import float16, float32, float64

# `atol` as a fraction of the reference's largest magnitude, and `rtol`.
_DEFAULTS = {float64: (1e-6, 1e-5), float32: (1e-4, 1e-4), float16: (1e-2, 1e-2)}
_DEFAULT_STEP = 1e-5
# Rounding levels are estimates of the typical error; the worst of many elements is some times that.
_ROUNDING_MARGIN = 16
# Differences that are less exact than this fraction of what they estimate confirm nothing.
_USEFUL = 1e-3
# A slope this small counts as flat, as in a saturated activation, and need not be resolved.
_FLAT = 1e-6


def check_vjp(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    argnums: int | Sequence[int] | None = None,
    order: int = 2,
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Check the values and the derivatives of `func(*args, **kwargs)`, up to `order`.

    At each order, with prim off and on, eager mode, a compiled Program and float64 central differences
    of the order below, with step `eps`, must agree to `atol + rtol * |reference|`. `argnums` picks the
    arguments to differentiate; by default, all floating ones. A failure is an `AssertionError`.
    """
    require_settings("check_vjp", order, atol, rtol, eps)
    call = Call(func, args, kwargs)
    ladder = Ladder(call, call.variables("check_vjp", argnums), order)
    check_declared_axes(call)
    traces = {decompose: ladder.trace(decompose) for decompose in (False, True)}

    with np.errstate(all="ignore"), isolated(decompose=False):
        reference = Reference(traces[False])
        for variable, leaf in enumerate(ladder.variables):
            if not reference.uses(variable):
                call.refuse_captured("check_vjp", leaf, traces[False].captured)
        judge = _Judge(ladder, reference, atol, rtol, eps or _DEFAULT_STEP)
        results = {}
        for decompose, traced in traces.items():
            recorded, plain = ladder.eager(decompose, traced.touched)
            with isolated(decompose):
                results[decompose] = {
                    "eager": recorded,
                    "compiled": traced.compiled(),
                    "eager (no create_graph)": plain,
                }
        for level in range(order + 1):
            for decompose, sides in results.items():
                judge.check(level, setting(decompose), sides)


class _Judge:
    """Compares the sides at one order, and says what is to blame when they part."""

    def __init__(
        self,
        ladder: Ladder,
        reference: Reference,
        atol: float | None,
        rtol: float | None,
        step: float,
    ) -> None:
        self._ladder, self._reference, self._atol = ladder, reference, atol
        self._relative_atol, default_rtol = _DEFAULTS[reference.dtype]
        self._rtol = default_rtol if rtol is None else rtol
        self._sensitivities = reference.sensitivities()
        self._differences = Differences(reference, ladder.cotangents, step)
        self._directions = [directions(array.shape) for array in ladder.point]
        self._slopes = [
            np.array([self._differences.along(k, direction).value for direction in stack]).reshape(
                -1, ladder.order
            )
            for k, stack in enumerate(self._directions)
        ]

    def check(self, order: int, switch: str, sides: Mapping[str, Orders]) -> None:
        expected = self._reference.values[order]
        if (count := len(sides["eager"][order])) != len(expected):
            raise AssertionError(
                f"check_vjp: `func` has {count} results in eager mode but {len(expected)} compiled."
            )
        for entry, exact in enumerate(expected):
            what = (
                self._ladder.call.name(self._ladder.variables[entry])
                if order
                else f"forward output {entry}"
            )
            where = f"check_vjp failed at order {order}, {what}, {switch}"
            eager, *others = found = [
                Side(name, orders[order][entry]) for name, orders in sides.items()
            ]
            for side in found:
                _require_numbers(where, side, allow_infinite=order == 0)
            tolerance = self._tolerance(exact, self._rounding(order, entry))
            for other in others:
                if other.values.dtype != eager.values.dtype:
                    raise AssertionError(
                        f"{where}: {other.name} gives {other.values.dtype}, eager {eager.values.dtype}."
                    )
                require_close(where, other, eager, tolerance)
            if order:
                if eager.values.shape != (shape := self._ladder.point[entry].shape):
                    raise AssertionError(
                        f"{where}: the gradient has shape {list(eager.values.shape)}, not {list(shape)}."
                    )
                for side in found:
                    self._check_against_differences(where, order, entry, side)
            elif exact.dtype.kind == "f":
                note = " An overflow, ill-conditioning, or a kernel that differs from its decomposition does this."
                require_close(
                    where, eager, Side("the decomposition in float64", exact), tolerance, note
                )

    def _tolerance(self, reference: np.ndarray, floor: float) -> Tolerance:
        default = max(self._relative_atol * largest(reference), floor)
        return Tolerance(default if self._atol is None else self._atol, self._rtol)

    def _rounding(self, order: int, entry: int) -> float:
        """The error that the checked dtype explains."""
        level = self._sensitivities[order][entry] if order else self._value_level(0, entry)
        return _ROUNDING_MARGIN * float(np.finfo(self._reference.dtype).eps) * level

    def _value_level(self, order: int, entry: int) -> float:
        """The error of an entry, in epsilons: from its own size, its backward passes and its rounded inputs."""
        slopes = zip(self._sensitivities[order + 1], self._ladder.point, strict=True)
        from_inputs = max(slope * largest(array) for slope, array in slopes)
        return (
            largest(self._reference.values[order][entry])
            + self._sensitivities[order][entry]
            + from_inputs
        )

    def _noise(self, order: int) -> float:
        """The error that rounding leaves in the differences."""
        weighted = [
            self._value_level(order - 1, entry) * float(np.linalg.norm(cotangent.astype(float64)))
            for (above, entry), cotangent in self._ladder.cotangents.items()
            if above == order
        ]
        return 2 * float(np.finfo(float64).eps * np.linalg.norm(weighted)) / self._differences.step

    def _check_against_differences(self, where: str, order: int, variable: int, side: Side) -> None:
        stack, estimates = self._directions[variable], self._slopes[variable][:, order - 1]
        gradient, noise, rounding = (
            side.values.astype(float64),
            self._noise(order),
            self._rounding(order, variable),
        )
        tolerance = self._tolerance(estimates, noise + rounding)
        excess = tolerance.excess(np.tensordot(stack, gradient, gradient.ndim), estimates)
        verdicts = [
            self._verdict(order, variable, side, stack[k], tolerance)
            for k in np.argsort(-excess)[:8]
            if excess[k] > 0
        ]
        if verdicts:
            raise AssertionError(f"{where}: {max(verdicts, key=lambda verdict: verdict[0])[1]}")
        if self._atol is None and max(_FLAT, rounding) < largest(gradient) < noise / max(
            _USEFUL, self._rtol
        ):
            raise AssertionError(
                f"{where}: the finite differences are unreliable. The function is ill-conditioned here: rounding "
                f"leaves {noise:.3g} in them, and the derivative is at most {largest(gradient):.3g}. Pass a larger eps."
            )

    def _verdict(
        self, order: int, variable: int, side: Side, direction: np.ndarray, tolerance: Tolerance
    ) -> tuple[bool, str]:
        """Whether the differences can be trusted at the element that is off, and what to tell the user."""
        position = self._differences.culprit(variable, order, side.values, direction)
        unit = np.zeros(direction.shape)
        unit.flat[position] = 1
        estimate, doubt = (part[order - 1] for part in self._differences.along(variable, unit))
        doubt = np.maximum(
            doubt,
            abs(self._differences.along(variable, unit, stretch=3.7).value[order - 1] - estimate),
        )
        found, exact = (
            side.values.flat[position],
            self._reference.values[order][variable].flat[position],
        )
        values = (
            f"{element(position, unit.shape)}, where the argument is {self._ladder.point[variable].flat[position]}: "
            f"{side.name} gives {found} and finite differences give {estimate} ({describe(tolerance)})"
        )
        allowed = tolerance.allowed(estimate)
        scale = min(abs(found - estimate), largest(self._slopes[variable][:, order - 1]))
        if not np.isfinite(doubt):
            cause = "The function overflows or is undefined within a step of this point"
        elif doubt > max(allowed, _USEFUL * scale):
            cause = f"They vary by {doubt:.3g} with the step and the side, as at a kink or with ill-conditioning"
        elif self._reference.dtype != float64 and abs(exact - estimate) <= allowed < abs(
            found - estimate
        ):
            return False, (
                f"the comparison is unreliable at {values}. In float64 the same rules agree with the differences, "
                f"so the function is ill-conditioned in {self._reference.dtype}. Check it in float64."
            )
        else:
            return True, f"{side.name} and finite differences disagree. The worst is {values}."
        return (
            False,
            f"the finite differences are unreliable at {values}. {cause}. Try another point, or another eps.",
        )


def _require_numbers(where: str, side: Side, allow_infinite: bool) -> None:
    bad = np.isnan(side.values) if allow_infinite else ~np.isfinite(side.values)
    if bad.any():
        position = int(np.argmax(bad))
        found = f"{where}: {side.name} gives %s at {element(position, bad.shape)}."
        if np.isnan(side.values.flat[position]):
            raise AssertionError(found % "NaN")
        raise AssertionError(
            found % "infinity" + " At an overflow or a pole, finite differences are unreliable."
        )
