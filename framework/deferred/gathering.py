"""Finds the applications that some values need, and describes their graph as a key."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from framework.core.lazy import Lazy
from framework.core.placement import Array
from framework.core.places import Place
from framework.deferred.applications import Application, Operands, Variable

_serial = attrgetter("serial")


class Batch(NamedTuple):
    """The work of one run.

    The `key` lists each application's signature followed by its operands, and ends with the values
    that are asked for. Results are numbered in order from 0, and `inputs[k]` is `~k`.
    """

    key: tuple[Any, ...]
    applications: list[Application]
    inputs: list[Array]

    @property
    def place(self) -> Place:
        return self.applications[0].place


def gather(
    needed: Sequence[Lazy], others: Iterable[Lazy], step: Application | None = None
) -> Batch:
    """Collect what computes `needed`, and each of the `others` that nothing before it uses.

    All the results of a `step` are asked for too.
    """
    included: dict[Application, Operands] = {}
    if step is not None and step.operands is not None:
        included[step] = step.operands
        _include(step.operands, included)
    roots = list(needed)
    _include(roots, included)
    for lazy in others:
        has_siblings = len(lazy.application.results) > 1
        if lazy.is_pending and (has_siblings or lazy.application not in included):
            roots.append(lazy)
            _include([lazy], included)

    applications = sorted(included, key=_serial)
    first_results: dict[Application, int] = {}
    input_numbers: dict[int, int] = {}
    inputs: list[Array] = []
    key: list[Any] = []
    count = 0
    next_input = ~0
    x: Any
    for application in applications:
        key.append(application.signature)
        for x in included[application]:
            kind = type(x)
            if kind is Lazy and (first := first_results.get(x.application)) is not None:
                key.append(first + x.index)
                continue
            number = input_numbers.setdefault(id(x), next_input)
            if number == next_input:
                next_input -= 1
                inputs.append(x.array if kind is Variable else x.array() if kind is Lazy else x)
            key.append(number)
        first_results[application] = count
        count += len(application.results)
    asked = [first_results[x.application] + x.index for x in roots if x.application in included]
    if step is not None:
        asked += range(first_results[step], first_results[step] + len(step.results))
    key.append(tuple(asked))
    return Batch(tuple(key), applications, inputs)


def _include(roots: Sequence[Any], included: dict[Application, Operands]) -> None:
    stack: list[Sequence[Any]] = [roots]
    while stack:
        for x in stack.pop():
            if type(x) is not Lazy:
                continue
            application = x.application
            if application in included or application.results[x.index] is not None:
                continue
            # In this order, since another thread may finish it meanwhile.
            history = application.history
            operands = application.operands
            if operands is None:
                continue
            included[application] = operands
            stack.append(operands)
            if history is not None:
                stack += map(history.__getitem__, history.keys() - included.keys())
                included.update(history)
