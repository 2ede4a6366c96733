"""Runs a function along curves while it is recorded, and leaves its derivatives pending."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from framework.calculus.derivative_op import derivative
from framework.calculus.excerpts import Excerpt, Restated, is_repeatable
from framework.calculus.jets import Jet, Seed
from framework.calculus.notes import Cause, note_expansion
from framework.calculus.operators import Operator
from framework.core.taped import PAUSED_UP_TO
from prim.families import Composite
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value


class PendingJet(Jet):
    """A jet that only notes the ops applied, and in the end leaves `derivative` nodes.

    Their bodies apply those ops again. From the first that cannot be repeated there, the
    derivatives are taken at once instead.
    """

    def __init__(self, level: int, operators: Sequence[Operator], transform: str) -> None:
        super().__init__(level, operators)
        self._transform = transform
        self._paused_up_to = PAUSED_UP_TO.get()
        self._is_pending = True

    def start(self, primals: Sequence[Value], seeds: Mapping[Seed, Value]) -> list[Value]:
        self._seeds = seeds
        self._arguments = super().start(primals, seeds)
        return self._arguments

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if self._is_pending and (not isinstance(op, Composite) or op.is_pending):
            if PAUSED_UP_TO.get() != self._paused_up_to:
                self._catch_up(Cause.TAPE)
            elif is_repeatable(op) and op.has_jvp(attrs):
                return self.record(op, operands, attrs)
            else:
                self._catch_up(Cause.OPAQUE_OP, op.name)
        return super().apply(op, operands, attrs)

    def finish(self, results: Sequence[Value]) -> list[list[Value]]:
        excerpt = Excerpt(dict.fromkeys(self.producers.values()), self.owns)
        if self._is_pending and excerpt.has_hooks:
            self._catch_up(Cause.TAPE)
        reads = excerpt.tangent_reads()
        groups = defaultdict(list)
        for y in dict.fromkeys(filter(self._is_computed, results)):
            groups[reads[id(y)]].append(y)
        columns = {}
        for read, group in groups.items():
            found = self._record_node(excerpt.restate(group, read))
            columns.update({id(y): found[k :: len(group)] for k, y in enumerate(group)})
        self.forget()
        for y in results:
            if id(y) not in columns:
                columns[id(y)] = [row[0] for row in super().finish([y])]
        return [[columns[id(y)][k] for y in results] for k in range(len(self.operators))]

    def _is_computed(self, value: Any) -> bool:
        return self.owns(value) and value in self.producers

    def _catch_up(self, cause: Cause, op: str | None = None) -> None:
        """Take the derivatives of the ops so far, in the tape mode that they were applied in."""
        note_expansion(self._transform, cause, op)
        self._is_pending = False
        token = PAUSED_UP_TO.set(self._paused_up_to)
        try:
            self.settle(list(self.producers))
        finally:
            PAUSED_UP_TO.reset(token)

    def _record_node(self, restated: Restated) -> Sequence[Value]:
        body, operands, positions, unread = restated
        seeds = {
            seed._replace(argument=positions[key]): value
            for seed, value in self._seeds.items()
            if (key := id(self._arguments[seed.argument])) in positions
        }
        return derivative(
            *operands,
            *seeds.values(),
            body=body,
            seeds=tuple(seeds),
            operators=tuple(self.operators),
            unread=unread,
            transform=self._transform,
        )
