"""A tape serves exactly those inputs for which the traced code would do the same again."""

import math

import numpy as np
import pytest

from framework.compiler.resizing import computed, computed_items
from framework.compiler.resizing.plans import Plans
from framework.compiler.resizing.template import make_template
from framework.compiler.resizing.traced import Tape
from framework.core.graph import Graph


def planned(function):
    """Wrap a function of one size in plans. Also return the sizes that it really ran for."""
    plans = Plans()
    ran = []

    def call(n):
        def trace(tape, stand_ins):
            ran.append(n)
            return make_template(function(*stand_ins), tape, Graph())

        return plans.result([n], {0}, trace, lambda: (ran.append(n), function(n))[1])

    return call, ran


class Box:
    def __init__(self, n):
        self.n = n

    def __eq__(self, other):
        return self.n == other.n


SIZES = [5, 6, 7, 0, 1, 2, 3, 4, 8, 9, 16, 17, 6]

# Each with the sizes for which it has to run.
FOLLOWED = {
    "arithmetic": (lambda n: (2 * n - 1, -n // 3, n % 4, n**2, abs(3 - n), n / 4), [5]),
    "containers": (lambda n: {"shape": (n, 3), "parts": [[n + 1]]}, [5]),
    "threshold": (lambda n: n - 8 if n >= 8 else "few", [5, 8]),
    "truth": (lambda n: 10 // n if n else None, [5, 0]),
    "minimum": (lambda n: min(n, 3), [5, 0]),
    "membership": (lambda n: n in (1, 16), [5, 1, 16]),
    "type": (lambda n: n + 1 if isinstance(n, int) else None, [5]),
    "array": (lambda n: computed(np.ndarray.tolist, computed(np.ones, (n, 2))), [5]),
    "array's shape": (lambda n: computed(np.ones, (n, 2)).shape, [5]),
    "items": (lambda n: computed_items(lambda k: [k] * (1 + (k > 8)), n), [5, 9]),
}

# Each reads the size in a way that no tape can follow.
PINNED = {
    "int": int,
    "float": float,
    "range": lambda n: list(range(n)),
    "repeat": lambda n: [1] * n,
    "slice": lambda n: "abcdefghijklmnopqrstuvwxyz"[:n],
    "text": lambda n: f"{n} rows",
    "maths": math.sqrt,
    "NumPy shape": lambda n: np.zeros(n).size,
    "NumPy operand": lambda n: (np.arange(3) * n).tolist(),
    "NumPy scalar": lambda n: float(np.float32(0.5) * n),
    "NumPy function": lambda n: float(np.sum(computed(np.ones, n))),
    "method": lambda n: n.bit_length(),
    "object": Box,
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_code_runs_once_for_each_path(name):
    function, paths = FOLLOWED[name]
    call, ran = planned(function)
    assert [call(n) for n in SIZES] == [function(n) for n in SIZES]
    assert ran == paths


@pytest.mark.parametrize("name", PINNED)
def test_a_size_that_is_read_outright_is_never_stale(name):
    call, _ = planned(PINNED[name])
    assert [call(n) for n in SIZES] == [PINNED[name](n) for n in SIZES]


def test_an_error_for_one_size_is_raised_and_spoils_no_other():
    call, ran = planned(lambda n: 12 // n)
    assert call(3) == 4
    with pytest.raises(ZeroDivisionError):
        call(0)
    ran.clear()
    assert call(4) == 3
    assert not ran


def test_a_size_that_outlives_its_tape_is_a_plain_number():
    tape = Tape([6])
    stale = tape.traced(0)
    tape.close()
    assert type(stale + 1) is int
    call, _ = planned(lambda n: (n + stale, stale))
    assert [call(1), call(2)] == [(7, 6), (8, 6)]
