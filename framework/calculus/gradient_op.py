"""A gradient as one node of a graph.

Left whole until the compiler sees everything, it can be expanded in either direction.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import prim
from framework.calculus.batching import Batched, unbatch
from framework.calculus.masks import unmasked
from framework.calculus.reverse import BackwardSlice, backpropagate
from framework.core.graph import Graph
from framework.core.levels import new_level
from framework.core.pruning import prune
from framework.core.replay import Replay
from framework.core.rewriting import map_nodes
from framework.core.symbol import GraphNode, Symbol
from prim.layout import batch_all, zeros_like
from prim.op import Flags, Op
from prim.operand import Attrs
from prim.registry import add_engine_node
from prim.shapes import Type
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
        """Read the request from a `gradient` node's operands and attributes."""
        outputs = attrs["outputs"]
        first_target = 2 * outputs
        first_blocked = first_target + attrs["targets"]
        return GradientRequest(
            operands[:outputs],
            operands[outputs:first_target],
            operands[first_target:first_blocked],
            operands[first_blocked:],
            attrs["stacked"],
        )

    def defer(self) -> Sequence[Value]:
        """Record the request as one node."""
        return gradient(
            *self.outputs,
            *self.seeds,
            *self.targets,
            *self.blocked,
            outputs=len(self.outputs),
            targets=len(self.targets),
            stacked=self.stacked,
        )

    def path(self) -> BackwardSlice:
        """Find the nodes between the targets and the outputs, all of which are symbols."""
        return BackwardSlice(
            [y.source for y in self.outputs],
            [x.source for x in self.targets],
            {x.source for x in self.blocked},
        )

    def in_reverse(self) -> list[Value]:
        """Record the ops of a backward pass, and return the targets' gradients."""
        sources = [y.source for y in self.outputs]

        def pull_back(seeds: Sequence[Value]) -> list[Value]:
            found = backpropagate(self.path(), zip(sources, seeds, strict=True), read_node)
            return [
                unmasked(found[x.source]) if x.source in found else zeros_like(x)
                for x in self.targets
            ]

        results = over_stacked_seeds(pull_back, self.seeds, self.stacked)
        # Two results may be one value, yet each can be the target of a later gradient.
        return [prim.identity(result) for result in results]


def over_stacked_seeds(
    pull_back: Callable[[Sequence[Value]], list[Value]], seeds: Sequence[Value], stacked: int
) -> list[Value]:
    """Run one backward pass for seeds that have `stacked` leading axes, which its results get."""
    levels = {new_level(): seeds[0].shape[depth] for depth in range(stacked)}
    for level in levels:
        seeds = [Batched(seed, level) for seed in seeds]
    results = pull_back(seeds)
    for level, size in reversed(levels.items()):
        results = [unbatch(result, level, size) for result in results]
    return results


def read_node(node: GraphNode) -> tuple[Sequence[Value], Sequence[Value]]:
    """Give a rule the node's own symbols, for a backward pass that is recorded in its graph."""
    return node.inputs, node.outputs


class Gradient(Op):
    """Not a function of its operands alone, so it is not registered, and is expanded, never run."""

    multiple = True

    def infer(self, types: Sequence[Type], attrs: Attrs) -> tuple[Type, ...]:
        request = GradientRequest.of(types, attrs)
        stack = request.seeds[0].shape[: request.stacked]
        return tuple(Type((*stack, *x.shape), x.dtype) for x in request.targets)

    def jvp(
        self, tangents: Sequence[Any], operands: Sequence[Value], out: Any, attrs: Attrs
    ) -> Any:
        request = GradientRequest.of(operands, attrs)
        given = GradientRequest.of(tangents, attrs)
        others = (*given.outputs, *given.targets, *given.blocked)
        assert all(tangent is None for tangent in others), "only seeds can have tangents"
        kept = [k for k, tangent in enumerate(given.seeds) if tangent is not None]
        outputs = [request.outputs[k] for k in kept]
        return request._replace(outputs=outputs, seeds=[given.seeds[k] for k in kept]).defer()

    def batch(self, operands: Sequence[Value], batched: Flags, attrs: Attrs) -> Any:
        request = GradientRequest.of(operands, attrs)
        flags = GradientRequest.of(batched, attrs)
        others = (*flags.outputs, *flags.targets, *flags.blocked)
        assert not any(others), "only seeds vary over one forward pass"
        seeds = batch_all(request.seeds, tuple(flags.seeds))
        return request._replace(seeds=seeds, stacked=request.stacked + 1).defer()

    def __reduce__(self) -> Any:
        return "gradient"


def _unexpanded(*_: Any, **__: Any) -> None:
    raise AssertionError("a gradient node must be expanded before its graph runs")


gradient = Gradient("gradient", doc="A derivative that is yet to be expanded.", kernel=_unexpanded)
add_engine_node(gradient.name)


def expand_gradients(graph: Graph) -> Graph:
    """Replace the `gradient` nodes by reverse mode, and remove the dead code."""
    graph = prune(graph)
    if not any(node.op is gradient for node in graph.nodes):
        return graph
    used = {symbol for node in graph.nodes for symbol in node.inputs} | set(graph.outputs)

    def visit(node: GraphNode, replay: Replay) -> list[Value | None] | None:
        if node.op is not gradient:
            return None
        kept, request = used_part(node, replay.operands(node), used)
        return list(map(dict(zip(kept, request.in_reverse(), strict=True)).get, node.outputs))

    return map_nodes(graph, visit)


def used_part(
    node: GraphNode, operands: Sequence[Value], used: set[Symbol]
) -> tuple[list[Symbol], GradientRequest]:
    """List the results of a `gradient` node that are used, with the request for those alone."""
    request = GradientRequest.of(operands, node.attrs)
    kept = [k for k, out in enumerate(node.outputs) if out in used]
    targets = [request.targets[k] for k in kept]
    return [node.outputs[k] for k in kept], request._replace(targets=targets)
