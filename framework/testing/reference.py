"""A traced ladder in float64: what the differences are taken of, and how much rounding it suffers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import prim
from framework.core.graph import Graph, trace
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.symbol import GraphNode, Symbol
from framework.parallel.on_threads import Body
from framework.static.rewriting import in_primitives
from framework.testing.comparison import largest
from framework.testing.ladder import Orders, Traced
from prim.dtypes import DType, float64
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import Type, type_of
from prim.value import Value

_NUDGE = 1e-9
_TRIALS = 3


class Reference:
    """The graph is widened as a whole, so casts, constants and captured parameters are float64 too."""

    def __init__(self, traced: Traced) -> None:
        narrow, inputs = in_primitives(traced.plan.graph), traced.inputs()
        self._graph, self._by_order = _widened(narrow), traced.by_order
        twins = dict(zip(traced.plan.graph.inputs, self._graph.inputs, strict=True))
        self._inputs = {twins[symbol]: _wide(array) for symbol, array in inputs.items()}
        # None for a variable that the function ignores.
        self._variables = [twins.get(symbol) for symbol in traced.named("variable")]
        self._cotangents = [
            twins[symbol] for symbol in traced.named("cotangent") if symbol in twins
        ]

        # Learns, on the first run, the sizes that the data decide.
        self._replay = Replay(self._graph, [self._inputs[symbol] for symbol in self._graph.inputs])
        self._base = self._run(self._graph.nodes, dict(self._inputs))
        self.values: Orders = self._by_order([self._base[symbol] for symbol in self._graph.outputs])
        self._lower = self._graph.outputs[: -len(self._variables)]
        lower_nodes = prune(self._graph, self._lower).nodes
        self._moved_by = [_downstream(lower_nodes, [variable]) for variable in self._variables]

        variables = [
            x
            for x, twin in zip(narrow.inputs, self._graph.inputs, strict=True)
            if twin in self._variables
        ]
        results = [
            *narrow.outputs,
            *(out for node in _downstream(narrow.nodes, variables) for out in node.outputs),
        ]
        # The coarsest precision that the function passes its variables through.
        self.dtype: DType = min(
            (x.dtype for x in results if x.dtype.kind == "f"), key=lambda dtype: dtype.itemsize
        )

    def uses(self, variable: int) -> bool:
        """Whether the function reads that variable at all."""
        return bool(self._moved_by[variable]) or self._variables[variable] in self._lower

    def moved(self, variable: int, change: np.ndarray) -> Orders:
        """All orders but the last, with one variable moved."""
        values, symbol = dict(self._base), self._variables[variable]
        if symbol is not None:
            values[symbol] = values[symbol] + change
        self._run(self._moved_by[variable], values)
        return self._by_order([values[symbol] for symbol in self._lower])

    def sensitivities(self) -> list[list[float]]:
        """For each entry, how far it moves when every step of the backward passes is off by a unit fraction.

        Times a dtype's epsilon, that is its rounding level, also where large terms cancel. Those steps are
        linear in the cotangents, so nudging them crosses no kink.
        """
        rng, nodes = np.random.default_rng(1), _downstream(self._graph.nodes, self._cotangents)

        def nudged(result: np.ndarray) -> np.ndarray:
            return (
                result * rng.normal(1, _NUDGE, result.shape) if result.dtype == float64 else result
            )

        trials = [self._run(nodes, dict(self._base), nudged) for _ in range(_TRIALS)]
        return self._by_order(
            [
                max(
                    largest(np.subtract(trial[out], self._base[out], dtype=float64))
                    for trial in trials
                )
                / _NUDGE
                for out in self._graph.outputs
            ]
        )

    def _run(
        self,
        nodes: Sequence[GraphNode],
        values: dict[Symbol, Any],
        after: Callable[[Any], Any] | None = None,
    ) -> dict[Symbol, Any]:
        with recording(None):
            for node in nodes:
                assert node.op is not None
                result = node.op.run([values[x] for x in node.inputs], self._replay.attrs(node))
                arrays = result if node.op.multiple else [result]
                if node.outputs and node.outputs[0] not in values:
                    self._replay.bind(node.outputs, arrays)
                values.update(
                    zip(node.outputs, arrays if after is None else map(after, arrays), strict=True)
                )
        return values


class _Deduplicated(Graph):
    """Repeated reverse passes compute most values many times, and this graph runs hundreds of times."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Any, Value] = {}

    def append(self, op: Op, inputs: Sequence[Symbol], attrs: Attrs) -> Any:
        if op.effectful:
            return super().append(op, inputs, attrs)
        key = op, tuple(inputs), tuple((name, _identity(value)) for name, value in attrs.items())
        if key not in self._seen:
            self._seen[key] = super().append(op, inputs, attrs)
        return self._seen[key]


def _identity(attribute: Any) -> Any:
    if isinstance(attribute, np.ndarray):
        return attribute.dtype, attribute.shape, attribute.tobytes()
    return type(attribute), attribute


def _widened(graph: Graph) -> Graph:
    def rebuild(*inputs: Value) -> list[Value]:
        replay = Replay(graph, inputs)
        for node in graph.nodes:
            assert node.op is not None
            operands, attrs = replay.operands(node), replay.attrs(node)
            if node.op in (prim.random_uniform, prim.random_normal):
                # Draws in another dtype would be other numbers.
                result = prim.cast(node.op(*operands, **attrs), dtype=float64)
            else:
                result = node.op(*operands, **{name: _wide(value) for name, value in attrs.items()})
            replay.bind(node.outputs, result if node.op.multiple else [result])
        return [replay.values[symbol] for symbol in graph.outputs]

    return trace(rebuild, [_wide(type_of(symbol)) for symbol in graph.inputs], _Deduplicated())


def _wide(item: Any) -> Any:
    if isinstance(item, np.dtype):
        return float64 if item.kind == "f" else item
    if isinstance(item, np.ndarray):
        return item.astype(_wide(item.dtype), copy=False)
    if isinstance(item, Type):
        return Type(item.shape, _wide(item.dtype))
    if isinstance(item, Graph):
        return _widened(item)
    if isinstance(item, Body):
        return Body(_widened(in_primitives(item.graph)))
    return tuple(map(_wide, item)) if type(item) is tuple else item


def _downstream(nodes: Iterable[GraphNode], symbols: Iterable[Symbol | None]) -> list[GraphNode]:
    reached, found = set(symbols), []
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found
