"""`auto_compile` without its thrift, so that small and one-off programs test all of it."""

from contextlib import contextmanager

import framework as fw
from framework.deferred.budget import Budget


class _Unlimited(Budget):
    def __init__(self, journal, compiles_from):
        super().__init__(journal)
        self._compiles_from = compiles_from

    def affords(self, plan):
        return plan.can_compile and plan.runs >= self._compiles_from

    def _pay(self, amount, cost_per_op):
        return 0


@contextmanager
def always_deferring(compiles=True, from_run=1):
    """Never rest, and compile each graph when it comes for the `from_run`th time, or never."""
    block = fw.jit.auto_compile()
    runner = block._runner
    runner.budget = _Unlimited(runner.journal, from_run if compiles else float("inf"))
    with block:
        yield block
