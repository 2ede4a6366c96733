"""Compares the engines on one program, and cuts a failing program down."""

import traceback
from functools import partial
from typing import NamedTuple

import numpy as np

import framework as fw
import prim
from prim.families import Elementwise
from prim.families.elementwise import INEXACT
from tests.fuzz import engines
from tests.places import in_place

# By the narrowest float in the program. Relative to a result's largest finite element, or to 1.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 3e-2}
TOLERANCES |= {"complex128": TOLERANCES["float64"], "complex64": TOLERANCES["float32"]}
AGREED, UNSTABLE, REFUSED, FAILED = "agreed", "unstable", "refused", "failed"


class Verdict(NamedTuple):
    """How a program fared.

    UNSTABLE: the engines differ only where rounding alone changes eager's answer.
    REFUSED: eager code raises.
    """

    outcome: str
    detail: str = ""


def judge(program, only=None, place="cpu"):
    """Compare each engine in `place`, or `only` one, with eager code on the CPU without prim."""
    dtypes = set()
    try:
        expected = engines.eager(program, lambda value: dtypes.add(value.dtype.name) or value)
    except np.linalg.LinAlgError as error:
        return Verdict(REFUSED, str(error))
    except Exception:
        return Verdict(FAILED, f"eager raised {traceback.format_exc(-3)}")
    tolerance = max(TOLERANCES.get(name, 0) for name in dtypes)
    verdict, odd = Verdict(AGREED), bool(program.seed % 2)
    runs = [
        (engines.eager, True),
        (engines.interpreted, odd),
        (engines.compiled, not odd),
        (engines.dynamic, not odd),
        (engines.deferred, odd),
    ]
    for engine, decomposes in runs:
        if only not in (None, engine.__name__):
            continue
        name = f"{engine.__name__} with prim {'on' if decomposes else 'off'}"
        try:
            with prim.prim_guard(decomposes), in_place(place):
                found = engine(program)
        except Exception:
            return Verdict(FAILED, f"{name} raised {traceback.format_exc(-3)}")
        for level, k, want, got in _pairs(expected, found):
            if (want.shape, want.dtype) != (got.shape, got.dtype):
                return Verdict(
                    FAILED,
                    f"{name}: {level}.{k} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}",
                )
            # Another way of taking a derivative may avoid eager's inf - inf, but must not add one.
            compared = np.isfinite(want) if level or program.strict else True
            wrong = _differs(program, want, got, tolerance) & compared
            if wrong.any():
                verdict = Verdict(UNSTABLE)
                excused = unstable_elements(program, level, k, want, tolerance)
                wrong &= ~(excused & np.isfinite(got) if program.strict else excused)
            if wrong.any():
                return Verdict(
                    FAILED,
                    f"{name}: result {level}.{k} has {got[wrong][:4]}, not {want[wrong][:4]}",
                )
    return verdict


def shrink(program, place="cpu"):
    """Return the shortest failing part of a program, at its lowest order, and its verdict."""
    parts = [
        program._replace(outputs=[k], order=order, transform=transform)
        for k in program.used()
        if program.steps[k].function is not None
        for transform in dict.fromkeys([None, program.transform])
        for order in range(program.order + 1)
    ]
    verdicts = ((part, judge(part, place=place)) for part in parts)
    return next(
        ((part, verdict) for part, verdict in verdicts if verdict.outcome == FAILED),
        (program, judge(program, place=place)),
    )


def _pairs(expected, found):
    for level, (wanted, given) in enumerate(zip(expected, found, strict=True)):
        for k, (want, got) in enumerate(zip(wanted, given, strict=True)):
            yield (
                level,
                k,
                np.atleast_1d(want) if want.shape == got.shape else want,
                np.atleast_1d(got) if want.shape == got.shape else got,
            )


def _differs(program, want, got, tolerance):
    if want.dtype.kind not in INEXACT:
        return want != got
    limits = np.finfo(want.dtype)
    least = float(limits.tiny / limits.eps) if program.strict else 1
    wide = np.promote_types(want.dtype, "float64")
    want, got = want.astype(wide), got.astype(wide)
    scale = np.abs(want[np.isfinite(want)]).max(initial=least)
    return ~np.isclose(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)


_scale_derivative = Elementwise(
    "scale_slope",
    doc="The first operand as it is, with the second as its slope.",
    kernel=lambda x, _slope: x,
    partials=[lambda _x, slope, _out: slope, None],
    accepts=INEXACT,
)


def unstable_elements(program, level, k, want, tolerance):
    """Mark the elements of a result that move when values or derivatives are a few ulps off."""
    rng, moved = np.random.default_rng(0), np.zeros(want.shape, bool)

    def disturb(scale, value):
        if value.dtype.kind not in INEXACT:
            return value
        noise = 1 + np.finfo(value.dtype).eps * rng.integers(-4, 5, value.shape)
        return scale(value, fw.to_tensor(np.asarray(noise, value.dtype)))

    # Moving the values breaks ties, which hides the cancellation in a gradient that a tie splits.
    for scale in [fw.multiply] * 12 + [_scale_derivative] * 4:
        found = engines.eager(program, partial(disturb, scale))[level][k]
        moved |= _differs(program, want, found.reshape(want.shape), tolerance / 4)
    return moved
