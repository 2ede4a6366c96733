"""A gradient as one node of a graph. Left whole until the compiler sees everything, it can go either way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import prim
from framework.calculus.batching import Batched, unbatch
from framework.calculus.masks import unmasked
from framework.calculus.reverse import BackwardSlice, backpropagate
from framework.core.graph import Graph, trace
from framework.core.levels import new_level
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.symbol import GraphNode, Symbol
from prim.layout import batch_all, full
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.registry import add_engine_node
from prim.shapes import Type, type_of
from prim.value import Value


class GradientRequest(NamedTuple):
    """The sum over `outputs` of each one's seed times its Jacobian, for each of the `targets`.

    The Jacobian follows the graph's own dataflow, except into a `blocked` value from its users.
    The seeds, and so the results, have `stacked` more leading axes than what they stand for.
    """

    outputs: Sequence[Any]
    seeds: Sequence[Any]
    targets: Sequence[Any]
    blocked: Sequence[Any] = ()
    stacked: int = 0

    @staticmethod
    def of(operands: Sequence[Any], attrs: Attrs) -> "GradientRequest":
        """The request that a `gradient` node's operands spell."""
        m, n = attrs["outputs"], attrs["targets"]
        return GradientRequest(
            operands[:m],
            operands[m : 2 * m],
            operands[2 * m : 2 * m + n],
            operands[2 * m + n :],
            attrs["stacked"],
        )

    def defer(self) -> Sequence[Value]:
        """Record the request as one node."""
        counts = {
            "outputs": len(self.outputs),
            "targets": len(self.targets),
            "stacked": self.stacked,
        }
        return gradient(*self.outputs, *self.seeds, *self.targets, *self.blocked, **counts)

    def path(self) -> BackwardSlice:
        """The nodes between the targets and the outputs, all of which are symbols."""
        return BackwardSlice(
            [y.source for y in self.outputs],
            [x.source for x in self.targets],
            {b.source for b in self.blocked},
        )

    def in_reverse(self) -> list[Value]:
        """Record the ops of a reverse sweep."""
        levels = [new_level() for _ in range(self.stacked)]
        seeds = list(self.seeds)
        for level in levels:
            seeds = [Batched(seed, level) for seed in seeds]
        sources = [y.source for y in self.outputs]
        found = backpropagate(
            self.path(), zip(sources, seeds, strict=True), lambda node: (node.inputs, node.outputs)
        )
        results = [
            unmasked(found[x.source]) if x.source in found else full(x.shape, 0, x.dtype)
            for x in self.targets
        ]
        for depth, level in reversed(list(enumerate(levels))):
            results = [unbatch(result, level, self.seeds[0].shape[depth]) for result in results]
        # Two results may be one value, yet each can be the target of a later gradient.
        return [prim.identity(result) for result in results]


class Gradient(Op):
    """Not a function of its operands alone, so it is no registered op: it must be expanded before it runs."""

    multiple = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        request = GradientRequest.of(types, attrs)
        stack = request.seeds[0].shape[: request.stacked]
        return tuple(Type((*stack, *x.shape), x.dtype) for x in request.targets)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        request, moving = GradientRequest.of(operands, attrs), GradientRequest.of(tangents, attrs)
        assert all(t is None for t in (*moving.outputs, *moving.targets, *moving.blocked)), (
            "only seeds can move"
        )
        outputs, seeds = zip(
            *((y, t) for y, t in zip(request.outputs, moving.seeds, strict=True) if t is not None),
            strict=True,
        )
        return request._replace(outputs=outputs, seeds=seeds).defer()

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        request, flags = GradientRequest.of(operands, attrs), GradientRequest.of(batched, attrs)
        assert not any((*flags.outputs, *flags.targets, *flags.blocked)), (
            "only seeds vary over one forward pass"
        )
        return request._replace(
            seeds=batch_all(request.seeds, tuple(flags.seeds)), stacked=request.stacked + 1
        ).defer()

    def __reduce__(self) -> Any:
        return "gradient"


def _unexpanded(*_: Any, **__: Any) -> None:
    raise AssertionError("a gradient node must be expanded before its graph runs")


gradient = Gradient("gradient", doc="A derivative that is yet to be expanded.", kernel=_unexpanded)
add_engine_node(gradient.name)


def expand_gradients(graph: Graph) -> Graph:
    """An equivalent graph without `gradient` nodes or dead code, by reverse mode."""
    graph = prune(graph)
    if not any(node.op is gradient for node in graph.nodes):
        return graph
    used = {symbol for node in graph.nodes for symbol in node.inputs} | set(graph.outputs)

    def rebuild(*inputs: Value) -> list[Value]:
        replay = Replay(graph, inputs)
        for node in graph.nodes:
            if node.op is gradient:
                kept, request = used_part(node, replay.operands(node), used)
                replay.bind(kept, request.in_reverse())
            else:
                replay.step(node)
        return [replay.values[symbol] for symbol in graph.outputs]

    expanded = trace(rebuild, map(type_of, graph.inputs))
    return prune(expanded)


def used_part(
    node: GraphNode, operands: Sequence[Value], used: set[Symbol]
) -> tuple[list[Symbol], GradientRequest]:
    """The results of a `gradient` node that are used, and the request for those alone."""
    request = GradientRequest.of(operands, node.attrs)
    kept = [k for k, out in enumerate(node.outputs) if out in used]
    return [node.outputs[k] for k in kept], request._replace(
        targets=[request.targets[k] for k in kept]
    )
