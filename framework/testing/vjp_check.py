"""`check_vjp`: eager and compiled derivatives against each other and finite differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framework.testing.axis_map_check import check_declared_axes
from framework.testing.calls import CheckedCall, RealCall, isolated, setting
from framework.testing.comparison import (
    NamedValues,
    Tolerance,
    describe,
    element,
    largest,
    require_close,
    require_settings,
)
from framework.testing.derivative_chain import DerivativeChain, Orders
from framework.testing.differences import Differences, directions
from framework.testing.reference import Float64Reference
from prim.dtypes import float16, float32, float64

# `atol` as a fraction of the reference's largest magnitude, and `rtol`.
_DEFAULTS = {float64: (1e-6, 1e-5), float32: (1e-4, 1e-4), float16: (1e-2, 1e-2)}
_DEFAULT_STEP = 1e-5
# Rounding levels are estimates of the typical error; the worst of many elements is some times that.
_ROUNDING_MARGIN = 16
# Differences that are less exact than this fraction of what they estimate confirm nothing.
_USEFUL = 1e-3
# A derivative this small counts as flat, as in a saturated activation, and need not be resolved.
_FLAT = 1e-6
_VALUE_NOTE = (
    " An overflow, ill-conditioning, or a kernel that differs from its decomposition does this."
)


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

    At each order, with prim off and on, eager mode, a compiled Program and float64 central
    differences of the order below must agree to `atol + rtol * |reference|`.

    Args:
        func: A function of tensors that returns one or several. It must not branch in Python on
            their values. If it is an op, its axis map is tested too.
        args: Its positional arguments: tensors, arrays, lists of them, or plain values. A complex
            one is probed along both its parts, which messages number as a last axis.
        kwargs: Its keyword arguments.
        argnums: The positions of the arguments to differentiate. By default, all floating ones.
        order: The highest order to check.
        atol: The absolute tolerance. By default it follows the dtype and the reference's size.
        rtol: The relative tolerance. By default it follows the dtype.
        eps: The step of the differences, by default 1e-5.

    Raises:
        AssertionError: The results disagree, or differences are unreliable at this point. The
            message names the order, the argument and the element.

    Example:
        >>> x = np.array([0.3, 1.2])
        >>> fw.testing.check_vjp(lambda x: x * fw.tanh(x), [x], order=4)
        >>> fw.testing.check_vjp(lambda x: x * x.detach(), [x])  # Half of the slope is missing.
        Traceback (most recent call last):
        AssertionError: check_vjp failed at order 1, argument 0, ...
    """
    require_settings("check_vjp", order, atol, rtol, eps)
    given = CheckedCall(func, args, kwargs)
    call = RealCall(given)
    chain = DerivativeChain(call, call.variables("check_vjp", argnums), order)
    check_declared_axes(given)
    traces = {decompose: chain.trace(decompose) for decompose in (False, True)}

    with np.errstate(all="ignore"), isolated(decompose=False):
        reference = Float64Reference(traces[False])
        for variable, leaf in enumerate(chain.variables):
            if not reference.uses(variable):
                call.refuse_captured("check_vjp", leaf, traces[False].captured)
        judge = _Judge(chain, reference, atol, rtol, eps or _DEFAULT_STEP)
        results = {}
        for decompose, traced in traces.items():
            recorded, plain = chain.eager(decompose, traced.touched)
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
        chain: DerivativeChain,
        reference: Float64Reference,
        atol: float | None,
        rtol: float | None,
        step: float,
    ) -> None:
        self._chain = chain
        self._reference = reference
        self._atol = atol
        self._relative_atol, default_rtol = _DEFAULTS[reference.dtype]
        self._rtol = default_rtol if rtol is None else rtol
        self._sensitivities = reference.sensitivities()
        self._differences = Differences(reference, chain.cotangents, step)
        self._directions = [directions(array.shape) for array in chain.point]
        # For each variable, an estimate for each direction and order.
        self._estimates = []
        for variable, stack in enumerate(self._directions):
            estimates = [self._differences.along(variable, direction).value for direction in stack]
            self._estimates.append(np.array(estimates).reshape(-1, chain.order))

    def check(self, order: int, prim_switch: str, sides: Mapping[str, Orders]) -> None:
        expected = self._reference.values[order]
        count = len(sides["eager"][order])
        if count != len(expected):
            raise AssertionError(
                f"check_vjp: `func` has {count} results in eager mode but {len(expected)} compiled."
            )
        for entry, exact in enumerate(expected):
            what = f"forward output {entry}"
            if order:
                what = self._chain.call.name(self._chain.variables[entry])
            where = f"check_vjp failed at order {order}, {what}, {prim_switch}"
            found = [NamedValues(name, orders[order][entry]) for name, orders in sides.items()]
            eager, *others = found
            for side in found:
                _require_numbers(where, side, allow_infinite=order == 0)
            tolerance = self._tolerance(exact, self._rounding(order, entry))
            for other in others:
                if other.values.dtype != eager.values.dtype:
                    raise AssertionError(
                        f"{where}: {other.name} gives {other.values.dtype}, eager "
                        f"{eager.values.dtype}."
                    )
                require_close(where, other, eager, tolerance)
            if order:
                shape = self._chain.point[entry].shape
                if eager.values.shape != shape:
                    raise AssertionError(
                        f"{where}: the gradient has shape {list(eager.values.shape)}, not "
                        f"{list(shape)}."
                    )
                for side in found:
                    self._check_against_differences(where, order, entry, side)
            elif exact.dtype.kind == "f":
                decomposition = NamedValues("the decomposition in float64", exact)
                require_close(where, eager, decomposition, tolerance, _VALUE_NOTE)

    def _tolerance(self, reference: np.ndarray, floor: float) -> Tolerance:
        default = max(self._relative_atol * largest(reference), floor)
        return Tolerance(default if self._atol is None else self._atol, self._rtol)

    def _rounding(self, order: int, entry: int) -> float:
        """Estimate the error that the checked dtype explains."""
        level = self._sensitivities[order][entry] if order else self._value_level(0, entry)
        return _ROUNDING_MARGIN * float(np.finfo(self._reference.dtype).eps) * level

    def _value_level(self, order: int, entry: int) -> float:
        """Estimate an entry's error in epsilons: from its size, backward passes and inputs."""
        pairs = zip(self._sensitivities[order + 1], self._chain.point, strict=True)
        from_inputs = max(sensitivity * largest(array) for sensitivity, array in pairs)
        return (
            largest(self._reference.values[order][entry])
            + self._sensitivities[order][entry]
            + from_inputs
        )

    def _noise(self, order: int) -> float:
        """Estimate the error that rounding leaves in the differences."""
        weighted = [
            self._value_level(order - 1, entry) * float(np.linalg.norm(cotangent.astype(float64)))
            for (above, entry), cotangent in self._chain.cotangents.items()
            if above == order
        ]
        return 2 * float(np.finfo(float64).eps * np.linalg.norm(weighted)) / self._differences.step

    def _check_against_differences(
        self, where: str, order: int, variable: int, side: NamedValues
    ) -> None:
        stack = self._directions[variable]
        estimates = self._estimates[variable][:, order - 1]
        gradient = side.values.astype(float64)
        noise = self._noise(order)
        rounding = self._rounding(order, variable)
        tolerance = self._tolerance(estimates, noise + rounding)
        excess = tolerance.excess(np.tensordot(stack, gradient, gradient.ndim), estimates)
        verdicts = [
            self._verdict(order, variable, side, stack[k], tolerance)
            for k in np.argsort(-excess)[:8]
            if excess[k] > 0
        ]
        if verdicts:
            raise AssertionError(f"{where}: {max(verdicts, key=lambda verdict: verdict[0])[1]}")
        resolvable = noise / max(_USEFUL, self._rtol)
        if self._atol is None and max(_FLAT, rounding) < largest(gradient) < resolvable:
            raise AssertionError(
                f"{where}: the finite differences are unreliable. The function is ill-conditioned "
                f"here: rounding leaves {noise:.3g} in them, and the derivative is at most "
                f"{largest(gradient):.3g}. Pass a larger eps."
            )

    def _verdict(
        self,
        order: int,
        variable: int,
        side: NamedValues,
        direction: np.ndarray,
        tolerance: Tolerance,
    ) -> tuple[bool, str]:
        """Return whether the differences can be trusted where they disagree, and a message."""
        position = self._differences.culprit(variable, order, side.values, direction)
        unit = np.zeros(direction.shape)
        unit.flat[position] = 1
        estimate, doubt = (part[order - 1] for part in self._differences.along(variable, unit))
        longer_step = self._differences.along(variable, unit, stretch=3.7).value[order - 1]
        doubt = np.maximum(doubt, abs(longer_step - estimate))
        found = side.values.flat[position]
        exact = self._reference.values[order][variable].flat[position]
        values = (
            f"{element(position, unit.shape)}, where the argument is "
            f"{self._chain.point[variable].flat[position]}: {side.name} gives {found} and finite "
            f"differences give {estimate} ({describe(tolerance)})"
        )
        allowed = tolerance.allowed(estimate)
        scale = min(abs(found - estimate), largest(self._estimates[variable][:, order - 1]))
        is_narrow = self._reference.dtype != float64
        if not np.isfinite(doubt):
            cause = "The function overflows or is undefined within a step of this point"
        elif doubt > max(allowed, _USEFUL * scale):
            cause = (
                f"They vary by {doubt:.3g} with the step and the side, "
                "as at a kink or with ill-conditioning"
            )
        elif is_narrow and abs(exact - estimate) <= allowed < abs(found - estimate):
            return False, (
                f"the comparison is unreliable at {values}. In float64 the same rules agree with "
                f"the differences, so the function is ill-conditioned in {self._reference.dtype}. "
                "Check it in float64."
            )
        else:
            return True, f"{side.name} and finite differences disagree. The worst is {values}."
        return False, (
            f"the finite differences are unreliable at {values}. {cause}. Try another point, or "
            "another eps."
        )


def _require_numbers(where: str, side: NamedValues, allow_infinite: bool) -> None:
    bad = np.isnan(side.values) if allow_infinite else ~np.isfinite(side.values)
    if bad.any():
        position = int(np.argmax(bad))
        place = element(position, bad.shape)
        if np.isnan(side.values.flat[position]):
            raise AssertionError(f"{where}: {side.name} gives NaN at {place}.")
        raise AssertionError(
            f"{where}: {side.name} gives infinity at {place}. "
            "At an overflow or a pole, finite differences are unreliable."
        )
