import pytest

from framework.deferred.families import FAMILIES
from framework.deferred.runner import PLANS
from framework.jit.auto import _BUDGETS


@pytest.fixture(autouse=True)
def nothing_seen_before(monkeypatch):
    """What one test's graphs have taught must not decide how another's run."""
    for cache in (PLANS, FAMILIES, _BUDGETS):
        monkeypatch.setattr(cache, "_items", type(cache._items)())
