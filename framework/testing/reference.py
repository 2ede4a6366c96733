"""A derivative chain in float64: what differences are taken of, and how much it rounds."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import prim
from framework.compiler import CompiledGraph
from framework.control.graph_op import GraphOp
from framework.core.graph import Graph, trace
from framework.core.placement import on_host, on_place
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.symbol import GraphNode, Symbol
from framework.programs.copying import in_primitives
from framework.testing.comparison import largest
from framework.testing.derivative_chain import Orders, TracedChain
from prim.dtypes import DType, float64, is_inexact, real_dtype
from prim.op import Op
from prim.operand import Attrs, recording
from prim.shapes import Type, type_of
from prim.value import Value

_NUDGE = 1e-9
_TRIALS = 3


class Float64Reference:
    """A traced chain, widened as a whole: casts, constants and captured parameters too."""

    def __init__(self, traced: TracedChain) -> None:
        narrow = in_primitives(traced.plan.graph)
        inputs = traced.inputs()
        self._graph = _widened(narrow)
        self._by_order = traced.by_order
        self._place = traced.place
        twins = dict(zip(traced.plan.graph.inputs, self._graph.inputs, strict=True))
        self._inputs = {twins[symbol]: _wide(array) for symbol, array in inputs.items()}
        # None for a variable that the function ignores.
        self._variables = [twins.get(symbol) for symbol in traced.named("variable")]
        self._cotangents = [
            twins[symbol] for symbol in traced.named("cotangent") if symbol in twins
        ]

        # The first run also learns the sizes that the data decide.
        self._base = Replay(self._graph, [self._inputs[symbol] for symbol in self._graph.inputs])
        with recording(None):
            self.values: Orders = self._by_order(self._base.run(self._run_kernel))
        self._lower = self._graph.outputs[: -len(self._variables)]
        lower_nodes = prune(self._graph, self._lower).nodes
        self._moved_by = [_downstream(lower_nodes, [variable]) for variable in self._variables]

        variables = [
            x
            for x, twin in zip(narrow.inputs, self._graph.inputs, strict=True)
            if twin in self._variables
        ]
        downstream = _downstream(narrow.nodes, variables)
        results = [*narrow.outputs, *(out for node in downstream for out in node.outputs)]
        # The coarsest precision that the function passes its variables through.
        dtypes = [real_dtype(x.dtype) for x in results if is_inexact(x.dtype)]
        self.dtype: DType = min(dtypes, key=lambda dtype: dtype.itemsize)

    def uses(self, variable: int) -> bool:
        """Tell whether the function reads that variable at all."""
        return bool(self._moved_by[variable]) or self._variables[variable] in self._lower

    def moved(self, variable: int, offset: np.ndarray) -> Orders:
        """Compute all orders but the last, with one variable moved."""
        replay = self._fork()
        symbol = self._variables[variable]
        if symbol is not None:
            replay.values[symbol] = replay.values[symbol] + offset
        _rerun(replay, self._moved_by[variable], self._run_kernel)
        return self._by_order([replay.values[symbol] for symbol in self._lower])

    def sensitivities(self) -> list[list[float]]:
        """Measure how far each entry moves per unit relative error in every backward step.

        Times a dtype's epsilon, that is its rounding level, also where large terms cancel. Those
        steps are linear in the cotangents, so nudging them crosses no kink.
        """
        rng = np.random.default_rng(1)
        nodes = _downstream(self._graph.nodes, self._cotangents)

        def nudge(node: GraphNode, replay: Replay) -> list[np.ndarray]:
            return [
                x * rng.normal(1, _NUDGE, x.shape) if real_dtype(x.dtype) == float64 else x
                for x in self._run_kernel(node, replay)
            ]

        trials = [self._fork() for _ in range(_TRIALS)]
        for trial in trials:
            _rerun(trial, nodes, nudge)

        def sensitivity(out: Symbol) -> float:
            base = np.asarray(self._base.values[out], float64)
            errors = [np.asarray(trial.values[out], float64) - base for trial in trials]
            return max(map(largest, errors)) / _NUDGE

        return self._by_order([sensitivity(out) for out in self._graph.outputs])

    def _run_kernel(self, node: GraphNode, replay: Replay) -> Sequence[np.ndarray]:
        # The operands are arrays, so the search for an engine can be skipped.
        assert node.op is not None
        operands = replay.operands(node)
        if isinstance(node.op, GraphOp):
            # It may call the user's Python, whose other tensors are in the place of the call.
            operands = [on_place(x, self._place) for x in operands]
            return list(map(on_host, node.op.run(operands, replay.attrs(node))))
        result = node.op.run(operands, replay.attrs(node))
        return result if node.op.multiple else [result]

    def _fork(self) -> Replay:
        """Copy the first run, so that a part of it can be run again."""
        replay = copy.copy(self._base)
        replay.values = dict(replay.values)
        return replay


def _rerun(
    replay: Replay, nodes: Iterable[GraphNode], visit: Callable[[GraphNode, Replay], Sequence[Any]]
) -> None:
    # Not `replay.step`, which would learn the sizes again in each of hundreds of probes.
    with recording(None):
        for node in nodes:
            replay.values.update(zip(node.outputs, visit(node, replay), strict=True))


class _Deduplicated(Graph):
    """A graph that records equal nodes once.

    Repeated backward passes compute most values many times, and this graph runs hundreds of times.
    """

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
    types = [_wide(type_of(symbol)) for symbol in graph.inputs]
    return trace(lambda *inputs: Replay(graph, inputs).run(_widen_node), types, _Deduplicated())


def _widen_node(node: GraphNode, replay: Replay) -> Sequence[Value]:
    assert node.op is not None
    if node.op in (prim.random_uniform, prim.random_normal):
        # Draws in another dtype would be other numbers.
        return [prim.cast(result, dtype=float64) for result in replay.apply(node)]
    attrs = {name: _wide(value) for name, value in replay.attrs(node).items()}
    result = node.op(*replay.operands(node), **attrs)
    return result if node.op.multiple else [result]


def _wide(item: Any) -> Any:
    if isinstance(item, np.dtype):
        return np.promote_types(item, float64) if is_inexact(item) else item
    if isinstance(item, np.ndarray):
        return item.astype(_wide(item.dtype), copy=False)
    if isinstance(item, Type):
        return Type(item.shape, _wide(item.dtype))
    if isinstance(item, Graph):
        return _widened(item)
    if isinstance(item, CompiledGraph):
        return CompiledGraph(_widened(in_primitives(item.graph)))
    return tuple(map(_wide, item)) if type(item) is tuple else item


def _downstream(nodes: Iterable[GraphNode], symbols: Iterable[Symbol | None]) -> list[GraphNode]:
    reached = set(symbols)
    found = []
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found
