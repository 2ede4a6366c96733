"""`auto_compile` without its thrift, so that small and one-off programs test all of it."""

from contextlib import contextmanager

from framework.deferred.budget import Budget
from framework.jit.auto import AutoCompile


class _Unlimited(Budget):
    def __init__(self, compiles_from):
        super().__init__()
        self._compiles_from = compiles_from

    def affords(self, plan):
        return plan.can_compile and plan.runs >= self._compiles_from

    def _pay(self, amount, cost_per_op):
        return 0


@contextmanager
def always_deferring(compiles=True, from_run=1):
    """Never rest, and compile each graph when it comes for the `from_run`th time, or never."""
    with AutoCompile(_Unlimited(from_run if compiles else float("inf")), warns=False) as block:
        yield block
