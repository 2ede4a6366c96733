"""A seeded slice of the differential fuzzer, and proof that it can fail. `make fuzz` runs more."""

import numpy as np
import pytest

import prim
from tests.fuzz import engines
from tests.fuzz.edges import generate_edge_case
from tests.fuzz.judge import AGREED, FAILED, UNSTABLE, judge, shrink, unstable_elements
from tests.fuzz.native import generate_native_case
from tests.fuzz.programs import Program, Step, generate


@pytest.mark.parametrize(
    ("generator", "start"),
    [
        *((generate, start) for start in range(0, 160, 40)),
        (generate_edge_case, 0),
        (generate_native_case, 0),
    ],
)
def test_the_engines_agree(generator, start):
    outcomes = []
    for program in map(generator, range(start, start + 40)):
        outcomes.append(judge(program).outcome)
        if outcomes[-1] == FAILED:
            smallest, verdict = shrink(program)
            pytest.fail(f"{smallest}\n{verdict.detail}")
    assert outcomes.count(AGREED) >= 36


def test_programs_reach_nearly_every_op():
    used = {
        step.text.partition("{")[0].partition("[")[0]
        for seed in range(700)
        for step in generate(seed).steps
    }
    assert len(used & prim.ops().keys()) > 0.9 * len(prim.ops())


def test_a_small_error_in_one_engine_is_caught(monkeypatch):
    def skewed(program):
        return [[y * y.dtype.type(1.001) for y in level] for level in engines.eager(program)]

    monkeypatch.setattr(engines, "compiled", skewed)
    assert [judge(generate(seed)).outcome for seed in range(10)].count(FAILED) >= 6


def test_cancellation_in_a_gradient_that_a_tie_shares_out_is_unstable():
    x = np.random.default_rng(0).uniform(0.5, 2, (2, 400))
    x[0, 0] = 1e-30
    steps = [Step("x", array=x), Step("max of x / x", lambda x, y: (x / y).max(1), (0, 0))]
    program = Program(0, steps, [1], 1, None)
    (slopes,) = engines.eager(program)[1]
    moved = unstable_elements(program, 1, 0, slopes, 1e-9)
    assert np.argwhere(moved).tolist() == [[0, 0]]


def test_a_nan_at_an_edge_is_caught_though_rounding_explains_it(monkeypatch):
    x = np.linspace(0.1, 2, 50)
    steps = [Step("x", array=x), Step("rim", lambda r, x: (r * r - x * x).sqrt(), (0, 0))]
    program = Program(0, steps, [1], 0, None)
    monkeypatch.setattr(engines, "compiled", lambda _: [[x * np.nan]])
    assert judge(program).outcome == UNSTABLE
    assert judge(program._replace(strict=True)).outcome == FAILED
