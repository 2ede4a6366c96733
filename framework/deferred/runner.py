"""Runs pending graphs: compiled if they repeat, and otherwise on the eager engine."""

from collections.abc import Hashable, Sequence
from typing import Any

from framework.compiler.decisions import Explanation
from framework.core.lru_cache import LRUCache
from framework.core.places import CPU
from framework.deferred.budget import Budget
from framework.deferred.gathering import Batch
from framework.deferred.journal import Journal, warn
from framework.deferred.plans import Constants, Plan
from framework.deferred.signatures import Signature
from prim.op import Flags, Op
from prim.operand import Attrs

_PLANS_KEPT = 256
_SIGNATURES_KEPT = 8192

# Both serve the whole process, so a block that is entered anew in a loop finds its code.
PLANS: LRUCache[Hashable, Plan] = LRUCache(_PLANS_KEPT)
SIGNATURES: dict[Hashable, Signature] = {}


class Runner:
    """The budget and the journal of one `auto_compile`, which threads may share."""

    def __init__(self, budget: Budget, warns: bool) -> None:
        self.journal = Journal(warns)
        self.budget = budget
        self._earlier_rests = budget.rests
        # Finding an op's line costs as much as recording it, so only what may be compiled has one.
        self.wants_lines = True

    def report(self) -> Explanation:
        return self.journal.report(self.budget.rests - self._earlier_rests)

    def new_signature(
        self, key: Hashable, op: Op, operands: Sequence[Any], attrs: Attrs, wanted: Flags
    ) -> Signature:
        """Make the signature for a key that `SIGNATURES` lacks, and enter it."""
        if len(SIGNATURES) >= _SIGNATURES_KEPT:
            _forget_signatures()
        signature = Signature(key, op, operands, attrs, wanted)
        self.budget.inferred(signature.cost)
        return SIGNATURES.setdefault(key, signature)

    def run(self, batch: Batch) -> None:
        """Compute at least the values that the batch asks for."""
        key = batch.key if batch.place is CPU else (batch.key, batch.place)
        plan = PLANS.get(key)
        if plan is None:
            plan = PLANS.put(key, Plan(batch))
        constants = plan.begin(batch)
        if plan.code is None and self.budget.affords(plan):
            _compile(plan, batch, constants)
            self.budget.compiled(plan)
        if plan.run_compiled(batch, constants):
            self.budget.ran_compiled(plan)
            self.journal.ran_compiled(plan)
            self.wants_lines = False
            return
        if plan.runs == 1:
            self.journal.met(plan)
        repeated = plan.repeated_cost(batch)
        plan.interpret(batch)
        self.budget.interpreted(plan, repeated)
        self.journal.interpreted += 1
        self.wants_lines = True


def _compile(plan: Plan, batch: Batch, constants: Constants) -> None:
    try:
        plan.compile(batch, constants)
    except Exception as error:  # The program is right as it stands, so it must go on.
        plan.can_compile = False
        warn(f"auto_compile: a graph runs eagerly, as compiling raised {error!r}.", RuntimeWarning)


def _forget_signatures() -> None:
    """Keep only those that compiled plans hold in their keys."""
    compiled = [plan for plan in PLANS.values() if plan.code is not None]
    kept = {node.signature.key: node.signature for plan in compiled for node in plan.nodes}
    SIGNATURES.clear()
    if len(kept) < _SIGNATURES_KEPT // 2:
        SIGNATURES.update(kept)
