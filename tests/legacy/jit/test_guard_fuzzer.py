"""A sample of the guard fuzzer's programs."""

import collections

import pytest

from framework.jit.tracing import Attempt
from tests.fuzz import guards


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("GUARD_FUZZ", "1")


def test_random_programs_do_the_same_compiled():
    modes = collections.Counter(map(guards.check, range(150)))
    assert modes["traced"] > 50 and modes["deferred"] > 30


def test_the_fuzzer_notices_guards_that_always_hold(monkeypatch):
    monkeypatch.setattr(Attempt, "holds", lambda self, tensors: True)
    with pytest.raises(AssertionError, match="eager, compiled"):
        list(map(guards.check, range(50)))
