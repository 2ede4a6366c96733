"""A float becomes the same integer in every mode, at every position and on every processor."""

import math

import numpy as np
import pytest

import framework as fw
from framework import testing
from prim.casting import truncate

FLOATS = ["float16", "float32", "float64"]
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
MAGNITUDES = [0, 0.9, 1.5, 128, 200, 256, 300, 4e4, 7e4, 2**31 - 0.5, 2**31, 2**31 + 300, 3e9, 5e9]
MAGNITUDES += [2**63 - 1024, 2**63, 1e19, 1e30, math.inf, math.nan]


def awkward(dtype):
    """Return each value several times, to fall both in a vector loop's body and after it."""
    with np.errstate(over="ignore"):
        return np.resize([sign * x for x in MAGNITUDES for sign in (1, -1)], 143).astype(dtype)


def as_integer(number, dtype):
    limit = 2**63 if dtype == "int64" else 2**31
    whole = math.trunc(number) if abs(number) < limit else -limit
    limits = np.iinfo(dtype)
    return (whole - limits.min) % 2**limits.bits + limits.min


def expected(floats, dtype):
    return [as_integer(number, dtype) for number in floats.tolist()]


@pytest.mark.parametrize("source", FLOATS)
@testing.variants(without_jit=True, with_static=True, with_jit=True)
def test_a_cast_truncates_and_wraps(variant, source):
    cast_to_each = variant(lambda x: [x.astype(dtype) for dtype in INTEGERS])
    floats = awkward(source)
    for dtype, found in zip(INTEGERS, cast_to_each(floats), strict=True):
        assert found.tolist() == expected(floats, dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
def test_every_way_to_an_integer_agrees(source, dtype):
    floats = awkward(source)
    integers = expected(floats, dtype)
    assert truncate(floats, np.dtype(dtype)).tolist() == integers
    assert fw.to_tensor(floats, dtype).tolist() == integers
    assert fw.to_tensor(floats)[::3].astype(dtype).tolist() == integers[::3]
    assert [fw.to_tensor(x).astype(dtype).item() for x in floats] == integers
