"""`check_op`: an op's values, in every engine, against a reference function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from framework import static
from framework.core import tree
from framework.testing.axis_map_check import check_declared_axes
from framework.testing.calls import CheckedCall, isolated, setting
from framework.testing.comparison import (
    NamedValues,
    Tolerance,
    largest,
    require_close,
    require_tolerances,
)
from prim.dtypes import DType, float16, float32, float64, real_dtype

_DEFAULTS = {float64: 1e-10, float32: 1e-5, float16: 2e-3}


def check_op(
    func: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    atol: float | None = None,
    rtol: float | None = None,
) -> None:
    """Check `func(*args, **kwargs)` on tensors against `reference` on NumPy arrays.

    It runs eagerly, interpreted and compiled, with prim off and on.

    Args:
        func: A function of tensors. If it is an op, its axis map is tested too.
        reference: The same function, of NumPy arrays.
        args: The positional arguments. Each run gets its own copies, so it may update them.
        kwargs: The keyword arguments.
        atol: The absolute tolerance. By default it follows the dtype and the reference's size.
        rtol: The relative tolerance. By default it follows the dtype.

    Raises:
        AssertionError: The results disagree.

    Example:
        >>> fw.testing.check_op(fw.expm1, lambda x: np.exp(x) - 1, [np.array([0.3, 1.2])])
    """
    require_tolerances("check_op", atol, rtol)
    call = CheckedCall(func, args, kwargs)
    with isolated(decompose=False):
        copies = {leaf: array.copy() for leaf, array in call.arrays.items()}
        outputs = reference(*call.arguments(copies), **call.kwargs)
        expected = [np.asarray(x) for x in tree.flatten(outputs)[0]]
    if not expected:
        raise ValueError("check_op: `reference` returns nothing, so there is nothing to compare.")
    check_declared_axes(call)

    for decompose in (False, True):
        sides = _results(call, decompose)
        for name, results in sides.items():
            if len(results) != len(expected):
                raise AssertionError(
                    f"check_op: {name} gives {len(results)} results, the reference {len(expected)}."
                )
            for k, (found, wanted) in enumerate(zip(results, expected, strict=True)):
                where = f"check_op failed at output {k}, {setting(decompose)}"
                _require_dtype(
                    where, NamedValues(name, found), sides["eager"][k].dtype, wanted.dtype
                )
                default = _DEFAULTS.get(real_dtype(found.dtype), 0)
                tolerance = Tolerance(
                    default * largest(wanted) if atol is None else atol,
                    default if rtol is None else rtol,
                )
                require_close(
                    where, NamedValues(name, found), NamedValues("the reference", wanted), tolerance
                )


def _require_dtype(where: str, found: NamedValues, eager: DType, reference: DType) -> None:
    dtype = found.values.dtype
    if dtype != eager:
        raise AssertionError(f"{where}: {found.name} gives {dtype}, but eager gives {eager}.")
    # A reference may well compute in a wider dtype of the same kind.
    if _kind(dtype) != _kind(reference):
        raise AssertionError(
            f"{where}: {found.name} gives {dtype}, but the reference gives {reference}."
        )


def _kind(dtype: DType) -> str:
    return dtype.kind.replace("u", "i")


def _results(call: CheckedCall, decompose: bool) -> dict[str, list[np.ndarray]]:
    program = static.Program()
    program.place = call.place
    feed = {str(leaf): array for leaf, array in call.arrays.items()}
    with isolated(decompose), static.program_guard(program, static.Program()):
        inputs = {k: static.data(str(k), x.shape, x.dtype) for k, x in call.arrays.items()}
        fetches = call(inputs)
    sides = {}
    with isolated(decompose, program.written):
        sides["eager"] = [result.numpy() for result in call({})]
    for name in ("interpreted", "compiled"):
        with isolated(decompose, program.written):
            executor = static.Executor(call.place, compile=name == "compiled")
            sides[name] = executor.run(program, feed, fetches)
    return sides
