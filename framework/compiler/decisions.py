"""The record of what the compiler decided. Each pass adds to it, and `explain` prints it."""

from __future__ import annotations

import string
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

from framework.core.symbol import GraphNode

_LABELS_LISTED = 40


class Reason(Enum):
    """The base of each pass's outcomes. A value is a sentence, with fields for op and facts.

    A field such as `{launches:launch/launches}` gives a number with its noun.
    """

    def about(self, node: GraphNode | None = None, /, **facts: Any) -> Decision:
        """Record this outcome, with the node that caused it."""
        if node is None:
            return Decision(self, facts=facts)
        return Decision(self, node.type, node.line, facts)


class _Sentences(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        singular, is_noun, plural = format_spec.partition("/")
        if is_noun:
            return f"{value} {singular if value == 1 else plural}"
        return format(value, format_spec)


class Decision(NamedTuple):
    """One outcome, the op and the user's line that caused it, and the figures behind it.

    `inside` holds the decisions about the bodies of a loop or a branch.
    """

    reason: Reason
    op: str | None = None
    line: str | None = None
    facts: Mapping[str, Any] = MappingProxyType({})
    inside: tuple[Decision, ...] = ()

    def __str__(self) -> str:
        sentence = _Sentences().format(self.reason.value, op=self.op, **self.facts)
        if self.line:
            sentence += f" (at {self.line})"
        if self.inside:
            sentence += "\n" + textwrap.indent(Explanation(self.inside), "    ")
        return sentence


class Listed(Reason):
    """The lines inside a backend's summary."""

    LAUNCH = "{label}"
    MORE_LAUNCHES = "and {count} more"


def list_launches(labels: Iterable[str]) -> tuple[Decision, ...]:
    """Make a decision for each launch of the first few kinds, and one for the rest."""
    counts = Counter(labels)
    first = islice(counts.items(), _LABELS_LISTED)
    listed = [Listed.LAUNCH.about(label=label) for label, count in first for _ in range(count)]
    if unlisted := counts.total() - len(listed):
        listed.append(Listed.MORE_LAUNCHES.about(count=unlisted))
    return tuple(listed)


class Explanation(str):
    """The text of some decisions, a line for each kind, which also holds the `decisions`."""

    decisions: tuple[Decision, ...]

    def __new__(cls, decisions: Iterable[Decision]) -> Explanation:
        decisions = tuple(decisions)
        counts = Counter(map(str, decisions))
        lines = [text if count == 1 else f"{count} x {text}" for text, count in counts.items()]
        explanation = super().__new__(cls, "\n".join(lines))
        explanation.decisions = decisions
        return explanation

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def of(self, *reasons: Reason | type[Reason]) -> list[Decision]:
        """List the decisions that have one of these reasons, or one of these passes' reasons."""
        return [d for d in self.decisions if d.reason in reasons or type(d.reason) in reasons]
