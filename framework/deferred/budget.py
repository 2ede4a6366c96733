"""Decides when to compile, and when deferring does not pay at all.

All figures are estimates in microseconds, made from counts and sizes and never from a clock. So a
program takes the same decisions, and gives the same bits, on every run.
"""

from collections import defaultdict
from collections.abc import Hashable

from framework.deferred.plans import Plan
from prim.op import Op
from prim.operand import Attrs

# What deferring adds to eager code's time: for a run, and for each node of it.
_COMPILED_OVERHEAD = 40, 2
_INTERPRETED_OVERHEAD = 100, 22
_NEW_SIGNATURE = 25
# What compiling takes, in the same form, in full and for a further size of the same graph.
_COMPILING = 40_000, 3000
_RESIZING = 2000, 80
# The share of eager code's time that compiled code saves.
_SAVED = 0.7

# Overhead may be this share of interpreted work. Any more is followed by `_REST` times as long.
_TOLERATED = 0.1
_REST = 14
# Rests grow up to so many times as long while nothing runs compiled.
_LONGEST_STRETCH = 5
_FIRST_CREDIT = 16_000
_CREDIT_AFTER_REST = 4000
_MOST_CREDIT = 50_000
# What the early runs of a training step may owe, so that the step reaches its end.
_OVERDRAFT = 30_000
# The most ops that wait for a run, until there have been more. It then grows by `_GROWTH`.
_FIRST_LONGEST = 320
_GROWTH = 6

# What may go into compiling before it has paid: enough for a few training steps.
_ALLOWANCE = 1_200_000
# The most that this gives towards one plan. Training goes on for long, and an evaluation may not.
_ADVANCE_FOR_TRAINING = 0.99
_ADVANCE = 0.75
# A plan that has come so often is taken to go on coming.
_REGULAR = 4
# So many values of a floating attribute are compiled in. A schedule has more.
_CONSTANTS = 8


class Budget:
    """Two accounts, which savings from compiled code fill.

    Overhead is paid from `credit`. When that runs out, the next `rest` ops run eagerly. Compiling
    is paid from `allowance`; without that, a plan waits until it has lost as much as it would take.

    Attributes:
        rests: How often a rest has begun.
        longest: How many ops may be recorded without a run.
        read_in_a_row: The ops that gave a number which was read, though an early run had just
            passed it over.
    """

    def __init__(self) -> None:
        self.rest = 0
        self.rests = 0
        self._rests_in_a_row = 0
        # How much of a rest is only there to wait for the end of a step.
        self._grace = 0
        # How many ops of a rest the latest step took, if it was all inside one.
        self._step_length = 0
        self.longest = _FIRST_LONGEST
        self.read_in_a_row: set[Op] = set()
        self._credit: float = _FIRST_CREDIT
        self._is_training = False
        self._compiled_steps = 0
        self._allowance: float = _ALLOWANCE
        self._constants: defaultdict[Hashable, set[float]] = defaultdict(set)

    def keeps_changing(self, op: Op, attrs: Attrs) -> bool:
        """Note an op's floating attributes, and say whether they have had too many values."""
        for name, value in attrs.items():
            if type(value) is float:
                known = self._constants[op, name]
                if len(known) < _CONSTANTS:
                    known.add(value)
                elif value not in known:
                    return True
        return False

    def affords(self, plan: Plan) -> bool:
        """Say whether to compile a plan now."""
        if not _is_worth_compiling(plan):
            return False
        family = plan.family
        resizing = _price(_RESIZING, plan)
        if family.resizes:
            return plan.spent + _saving(plan) >= resizing
        spent = plan.spent
        if plan.runs < 2:
            # A batch that keeps growing is worth a few tries, if each size alone would then pay.
            is_growing = family.size >= _REGULAR and family.full_compilations < _REGULAR
            if not is_growing or _saving(plan) < 2 * resizing:
                return False
            spent = family.spent
        price = _price(_COMPILING, plan)
        # What comes in one step after another goes on for as long as the training does.
        is_training = plan.trains or plan.last_step == self._compiled_steps - 1
        advance = (_ADVANCE_FOR_TRAINING if is_training else _ADVANCE) * price
        return spent + min(self._allowance, advance) >= price

    def compiled(self, plan: Plan) -> None:
        """Pay for compiling a plan."""
        if plan.family.resizes:
            self._pay(_price(_RESIZING, plan) - _saving(plan), plan.cost / len(plan.nodes))
        else:
            price = _price(_COMPILING, plan) - (plan.spent if plan.runs > 1 else plan.family.spent)
            self._allowance = max(self._allowance - max(price, 0), 0)
        plan.spent = plan.family.spent = 0

    def ran_compiled(self, plan: Plan) -> None:
        saving = _saving(plan)
        self._is_training |= plan.trains
        self._compiled_steps += plan.trains
        self._rests_in_a_row = 0
        self._credit = min(self._credit + saving, _MOST_CREDIT)
        self._allowance = min(self._allowance + saving / 2, _ALLOWANCE)

    def interpreted(self, plan: Plan, repeated: float) -> None:
        """Pay for an interpreted run, of which `repeated` was work that had been done before."""
        lost = _price(_INTERPRETED_OVERHEAD, plan) + repeated
        plan.spent += lost + plan.cost
        plan.family.spent += lost + plan.cost
        plan.last_step = self._compiled_steps
        self._is_training |= plan.trains
        if plan.runs >= _REGULAR and _is_worth_compiling(plan) and self._allowance > lost:
            self._allowance -= lost  # A rest would only put off compiling it.
            return
        overhead = lost - _TOLERATED * plan.cost
        if self._is_training and not plan.trains:
            # A rest from here would cut the step in two, and its graph might never come again.
            self._is_training = self._credit - overhead > -_OVERDRAFT
            if self._is_training:
                self._credit = min(self._credit - overhead, _MOST_CREDIT)
                return
        rested = self._pay(overhead, plan.cost / len(plan.nodes))
        # What comes again is taken to go on coming while ops run eagerly.
        plan.spent += rested if plan.runs > 1 else 0
        plan.family.spent += rested

    def replayed(self, count: int, cost: float, repeated: float) -> None:
        """Pay for `count` ops that went to the eager tape after all."""
        self._is_training = True
        self._pay(count * _INTERPRETED_OVERHEAD[1] + repeated, cost / count)

    def inferred(self, cost: float) -> None:
        """Pay for a new signature. A first step has many, and is let run to its end."""
        self._credit -= _NEW_SIGNATURE
        if self._credit < -(_OVERDRAFT if self._is_training else _CREDIT_AFTER_REST):
            self._pay(0, cost)

    def outgrown(self, cost: float) -> None:
        """Allow longer graphs than one of this cost, after a rest if it may have been a loss.

        A long computation that never repeats is thus mostly eager.
        """
        at_risk = self.longest * _INTERPRETED_OVERHEAD[1]
        # A backward pass will at least triple the cost.
        self._pay(at_risk - 3 * _TOLERATED * cost, 3 * cost / self.longest)
        self.longest *= _GROWTH

    def rests_through_step(self) -> bool:
        """Count a whole step against the rest, if its ops need not be counted one by one."""
        if not 0 < self._step_length < self.rest - self._grace:
            return False
        self.rest -= self._step_length
        return True

    def step_began_at(self, rest: int) -> None:
        """Learn a step's length from what `rest` was before it."""
        self._step_length = rest - self.rest if self.rest else 0

    def step_ends(self) -> None:
        """End a rest that is nearly over. A step that began eagerly would be deferred in vain."""
        if self.rest <= self._grace:
            self.rest = 0

    def _pay(self, amount: float, cost_per_op: float) -> float:
        """Return the time for which ops now run eagerly."""
        self._credit = min(self._credit - amount, _MOST_CREDIT)
        if self._credit >= 0:
            return 0
        self._rests_in_a_row += 1
        stretch = min(max(self._rests_in_a_row - 3, 1), _LONGEST_STRETCH)
        duration = (_CREDIT_AFTER_REST - self._credit) * _REST * stretch
        count = int(duration / cost_per_op) + 1
        self._grace = max(count // 2, self.longest)
        self.rest = count + self._grace
        self.rests += 1
        self._credit = _CREDIT_AFTER_REST
        return duration


def _price(rate: tuple[int, int], plan: Plan) -> float:
    return rate[0] + rate[1] * len(plan.nodes)


def _is_worth_compiling(plan: Plan) -> bool:
    return plan.can_compile and _saving(plan) > 0


def _saving(plan: Plan) -> float:
    return _SAVED * plan.cost - _price(_COMPILED_OVERHEAD, plan)
