"""What happened inside `auto_compile`, for its report."""

import warnings
from collections import Counter
from collections.abc import Hashable

from framework.compiler.decisions import Decision, Explanation, Reason
from framework.core.lru_cache import LRUCache
from framework.deferred.plans import Plan
from prim.errors import user_line

_GRAPHS_LISTED = 64
# So many different graphs of the same ops are taken never to repeat.
_VARIANTS = 24


class Deferral(Reason):
    """The lines of a report."""

    COMPILED = "a graph of {ops:op/ops} ran compiled {runs:time/times}"
    INTERPRETED = "{runs:run/runs} interpreted, as the graph was new or too small to compile"
    EARLY = "ran early {runs:time/times}, as elements were needed"
    EAGER_BACKWARD = "{runs:backward pass/backward passes} ran eagerly, because of {cause}"
    RESTED = "deferring stopped for a while {runs:time/times}, as it did not pay"


class Journal:
    """Counts runs by kind and by the user's line. Its size is bounded."""

    def __init__(self, warns: bool) -> None:
        self.interpreted = 0
        self._warns = warns
        self._compiled: Counter[Plan] = Counter()
        self._lines: dict[Plan, str] = {}
        self._early: Counter[str] = Counter()
        self._eager_backward: Counter[tuple[str, str]] = Counter()
        self._variants: LRUCache[Hashable, int] = LRUCache(_GRAPHS_LISTED)

    def ran_compiled(self, plan: Plan) -> None:
        if plan not in self._lines:
            if len(self._lines) >= _GRAPHS_LISTED:
                rarest = self._compiled.most_common()[-1][0]
                del self._compiled[rarest]
                self._lines.pop(rarest, None)
            self._lines[plan] = user_line()
        self._compiled[plan] += 1

    def ran_early(self) -> None:
        self._early[user_line()] += 1

    def walked_eagerly(self, cause: str) -> None:
        self._eager_backward[cause, user_line()] += 1

    def met(self, plan: Plan) -> None:
        """Note a new plan that is interpreted, and warn once if its ops keep coming anew."""
        if not self._warns:
            return
        ops = tuple(node.signature.op for node in plan.nodes)
        if self._variants.put(ops, (self._variants.get(ops) or 0) + 1) == _VARIANTS:
            self._warns = False
            warn(
                f"auto_compile: the ops that lead to {user_line()} keep coming with new shapes or "
                "attributes, such as an exponent, so they run at eager speed until those repeat.",
                UserWarning,
            )

    def report(self, rests: int) -> Explanation:
        """List the compiled graphs with the compiler's decisions, and then all other runs."""
        decisions = [
            Decision(
                Deferral.COMPILED,
                line=self._lines.get(plan),
                facts={"ops": len(plan.nodes), "runs": runs},
                inside=plan.decisions(),
            )
            for plan, runs in self._compiled.most_common()
        ]
        for line, runs in self._early.most_common():
            decisions.append(Decision(Deferral.EARLY, line=line, facts={"runs": runs}))
        for (cause, line), runs in self._eager_backward.most_common():
            facts = {"runs": runs, "cause": cause}
            decisions.append(Decision(Deferral.EAGER_BACKWARD, line=line, facts=facts))
        totals = {Deferral.INTERPRETED: self.interpreted, Deferral.RESTED: rests}
        decisions += [reason.about(runs=runs) for reason, runs in totals.items() if runs]
        return Explanation(decisions)


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's line, however deep in the engine this is."""
    filename, _, number = user_line().rpartition(":")
    warnings.warn_explicit(message, category, filename, int(number))
