"""`check_jvp`: forward mode against finite differences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framework import static
from framework.core.levels import innermost
from framework.core.pruning import prune
from framework.core.symbol import Symbol
from framework.core.tensor import Tensor, wrap
from framework.func import jvp
from framework.testing.axis_map_check import check_declared_axes
from framework.testing.calls import CheckedCall, RealCall, isolated, setting
from framework.testing.comparison import (
    NamedValues,
    Tolerance,
    largest,
    require_close,
    require_settings,
)
from prim.dtypes import float16, float32, float64, is_inexact
from prim.errors import NotConcreteError

# For the least exact dtype among the arguments: the step, and the error allowed relative to the
# largest derivative.
_DEFAULTS = {float64: (1e-4, 1e-6), float32: (1e-2, 2e-3), float16: (1e-1, 5e-2)}
_ROUNDING_MARGIN = 8

_Function = Callable[[Tensor], list[Tensor]]


def check_jvp(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    argnums: int | Sequence[int] | None = None,
    order: int = 2,
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Check the forward derivatives of `func(*args, **kwargs)` up to `order`, prim off and on.

    Along random directions of each argument, and of all together, each order must agree with
    central differences of the order below.

    Args:
        func, kwargs, argnums, order: As for `check_vjp`.
        args: The differences are taken in these arguments' dtype, so pass float64.
        atol, rtol: The tolerances. By default `rtol` is 1e-6 in float64 and 2e-3 in float32.
        eps: The step of the differences. By default it follows the dtype.

    Raises:
        AssertionError: The results disagree.

    Example:
        >>> fw.testing.check_jvp(lambda x: x * fw.tanh(x), [np.array([0.3, 1.2])], order=3)
    """
    require_settings("check_jvp", order, atol, rtol, eps)
    given = CheckedCall(func, args, kwargs)
    call = RealCall(given)
    rng = np.random.default_rng(0)
    variables = call.variables("check_jvp", argnums)
    check_declared_axes(given)
    touched = _touched(call, variables)
    dtype = min((call.arrays[leaf].dtype for leaf in variables), key=lambda dtype: dtype.itemsize)
    default_step, relative = _DEFAULTS[dtype]
    step = eps or default_step

    def compare(where: str, found: np.ndarray, near: Sequence[np.ndarray]) -> None:
        if not np.isfinite(found).all():
            raise AssertionError(f"{where}: forward mode gives NaN or infinity.")
        far_left, left, right, far_right = near
        estimate = (8 * _rise(left, right) - _rise(far_left, far_right)) / (12 * step)
        noise = _ROUNDING_MARGIN * float(np.finfo(dtype).eps) * max(largest(left), 1) / step
        floor = relative * largest(estimate) + noise
        tolerance = Tolerance(floor if atol is None else atol, relative if rtol is None else rtol)
        note = " Differences are unreliable at a kink; if there is one, try another point."
        differences = NamedValues("finite differences", estimate)
        require_close(where, NamedValues("jvp", found), differences, tolerance, note)

    choices = [[leaf] for leaf in variables] + ([variables] if len(variables) > 1 else [])
    for leaves in choices:
        what = call.name(leaves[0]) if len(leaves) == 1 else "all arguments together"
        tangents = {leaf: rng.uniform(-1, 1, call.arrays[leaf].shape) for leaf in leaves}
        below = _along(call, tangents)
        for level in range(1, order + 1):
            above = _derivative(below)
            for decompose in (False, True):
                samples = [_values(below, k * step, decompose, touched) for k in (-2, -1, 1, 2)]
                derivatives = _values(above, 0, decompose, touched)
                for k, (found, *near) in enumerate(zip(derivatives, *samples, strict=True)):
                    where = f"order {level}, output {k}, along {what}, {setting(decompose)}"
                    compare(f"check_jvp failed at {where}", found, near)
            below = above


def _touched(call: CheckedCall, variables: Sequence[int]) -> list[Tensor]:
    """Find the tensors that a call changes, such as running statistics, by tracing it."""
    program = static.Program()
    with isolated(decompose=False), static.program_guard(program, static.Program()):
        inputs = {
            k: static.data(str(k), call.arrays[k].shape, call.arrays[k].dtype) for k in variables
        }
        try:
            results = call({k: _variable(x) for k, x in inputs.items()})
        except NotConcreteError:
            return list(program.written)
    outputs = [x for y in results if isinstance(x := innermost(y.value), Symbol)]
    read = {symbol for node in prune(program, outputs).nodes for symbol in node.inputs}
    for leaf in variables:
        if program.feeds[str(leaf)] not in read:
            call.refuse_captured("check_jvp", leaf, program.captured_tensors())
    return list(program.written)


def _variable(x: Tensor) -> Tensor:
    """Make a tensor that the function may differentiate for, and may change in place."""
    x.stop_gradient = False
    return x.clone()


def _along(call: CheckedCall, directions: Mapping[int, np.ndarray]) -> _Function:
    """Make a function from the distance moved along a line to the floating results."""

    def on_line(t: Tensor) -> list[Tensor]:
        moved = {
            k: (t.to(call.place) * call.tensor(v) + call.tensor(call.arrays[k])).astype(
                call.arrays[k].dtype
            )
            for k, v in directions.items()
        }
        outputs = call({k: _variable(x) for k, x in moved.items()})
        results = [output for output in outputs if is_inexact(output.dtype)]
        if not results:
            raise ValueError("check_jvp: `func` has no floating result to differentiate.")
        return results

    return on_line


def _derivative(function: _Function) -> _Function:
    return lambda t: jvp(function, (t,), (1.0,))[1]


def _values(
    function: _Function, t: float, decompose: bool, touched: Sequence[Tensor]
) -> list[np.ndarray]:
    with isolated(decompose, touched):
        return [result.numpy().astype(float64) for result in function(wrap(np.asarray(t, float64)))]


def _rise(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Subtract, counting a mask's constant -inf as no change."""
    with np.errstate(invalid="ignore"):
        return np.where(low == high, 0, high - low)
