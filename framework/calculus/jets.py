"""Runs a function along curves, taking each op's derivatives as soon as the op is applied."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from framework.calculus.operators import Direction, Operator, with_lower_orders
from framework.calculus.streams import Stream, total
from framework.calculus.taylor import Series, Taylor, weighted
from framework.core.graph import Graph
from framework.core.levels import new_level
from framework.core.placement import zeros_beside
from framework.core.replay import evaluate
from prim.families import Composite
from prim.kernel_context import KernelSettings
from prim.observers import OBSERVERS, Activity, observe
from prim.op import Op
from prim.operand import Attrs
from prim.value import Value

# All the arguments of a function count as one variable, which moves along several curves.
_ARGUMENTS = frozenset({0})


class Seed(NamedTuple):
    """Names a given derivative: of which argument, along which curve, and of which order."""

    argument: int
    curve: int
    order: int


def along(curve: int, order: int) -> tuple[Direction, ...]:
    """Give the directions of the derivative of that order along a curve."""
    return ((0, curve),) * order


class Jet(Taylor):
    """Carries `operators` through a function. Each of their terms lies along one curve."""

    def __init__(self, level: int, operators: Sequence[Operator]) -> None:
        super().__init__(level)
        self.operators = operators
        self._carried = with_lower_orders(operators)
        self._is_deriving = False

    def start(self, primals: Sequence[Value], seeds: Mapping[Seed, Value]) -> list[Value]:
        """Give the arguments their derivatives. Those that are not among the seeds are zero."""
        arguments = list(primals)
        for k in {seed.argument for seed in seeds}:
            streams = {}
            for operator in self._carried:
                terms = []
                for term in operator:
                    given = seeds.get(Seed(k, term.directions[0][1], len(term.directions)))
                    if given is not None:
                        terms.append(weighted(Stream(given), term, given.ndim))
                streams[operator] = total(terms)
            arguments[k] = Series(primals[k], self, _ARGUMENTS, streams)
        return arguments

    def finish(self, results: Sequence[Value]) -> list[list[Value]]:
        """List what each operator makes of the results."""
        rows = []
        for operator in self.operators:
            streams = [self.stream(result, operator) for result in results]
            pairs = zip(streams, results, strict=True)
            rows.append([stream.value if stream else zeros_beside(y) for stream, y in pairs])
        return rows

    def apply(self, op: Op, operands: Sequence[Any], attrs: Attrs) -> Any:
        if self._is_deriving or isinstance(op, Composite):
            return super().apply(op, operands, attrs)
        result = self.record(op, operands, attrs)
        results = result if op.multiple else [result]
        if OBSERVERS:
            inputs = [list(map(self.primal, operands)), self._streams_of(operands)]
            observe(Activity("jvp", op.name, inputs), self.settle, results)
        else:
            self.settle(results)
        # A value with no derivative left is a constant again, and costs nothing from here on.
        results = [x.inner if self.owns(x) and not any(x.streams.values()) else x for x in results]
        return tuple(results) if op.multiple else results[0]

    def settle(self, values: Sequence[Any]) -> list[Stream | None]:
        """Work out and return every stream of the values, in order, and free all else."""
        self._is_deriving = True
        try:
            with KernelSettings():
                for value in filter(self.owns, values):
                    value.streams = {op: self.stream(value, op) for op in self._carried}
        finally:
            self._is_deriving = False
            self.forget()
        return self._streams_of(values)

    def _streams_of(self, values: Sequence[Any]) -> list[Stream | None]:
        return [stream for x in filter(self.owns, values) for stream in x.streams.values()]


def differentiate_graph(
    body: Graph, operands: Sequence[Value], seeds: Sequence[Seed], operators: Sequence[Operator]
) -> list[list[Value]]:
    """List what each operator makes of the results of `body`.

    The operands are the inputs of `body`, and then the derivatives of those that `seeds` name.
    """
    count = len(body.inputs)
    jet = Jet(new_level(), operators)
    arguments = jet.start(operands[:count], dict(zip(seeds, operands[count:], strict=True)))
    return jet.finish(evaluate(body, arguments))
