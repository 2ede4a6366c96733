"""The passes, in order: specialise shapes, expand gradients, simplify, cut out row tiles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from framework.calculus.gradient_op import expand_gradients, gradient
from framework.compiler.decisions import Decision, as_decisions
from framework.compiler.options import Options
from framework.compiler.passes.batches import split_joined_batches
from framework.compiler.passes.derivatives import expand_derivatives
from framework.compiler.passes.grids import flatten_grids
from framework.compiler.passes.simplify import Simplifier
from framework.compiler.passes.variables import replay_with_variables
from framework.compiler.passes.verify import verify
from framework.compiler.tiles import cut_row_tiles
from framework.core.graph import Graph
from framework.core.replay import evaluate
from framework.core.rewriting import rebuild
from prim.shapes import Type, is_concrete


class Optimised(NamedTuple):
    """A graph of primitives, and an account of what was decided.

    The last `conditions` results are extra. Unless all are true, the others are to be computed without "hoist".
    """

    graph: Graph
    decisions: list[Decision]
    conditions: int


def optimise(graph: Graph, types: Sequence[Type], options: Options) -> Optimised:
    """Specialise `graph` for inputs of these types."""
    rewriting = "simplify" not in options.disabled
    results = len(graph.outputs)
    account: list[Any] = []

    def checked(new: Graph, after: str) -> Graph:
        if options.verify:
            verify(new, graph, after)
        return new

    if any(node.op is gradient for node in graph.nodes):
        marked = rebuild(
            lambda *inputs: replay_with_variables(graph, inputs), types, Simplifier(rewriting)
        )
        graph = checked(marked, "specialising")
        if "taylor" in options.disabled or not has_fixed_shapes(graph):
            expanded, account = (
                expand_gradients(graph),
                ["every gradient: reverse: Taylor mode is off or cannot apply"],
            )
        else:
            if rewriting:
                graph = checked(
                    split_joined_batches(flatten_grids(graph)), "laying points out as rows"
                )
            expanded, account = expand_derivatives(
                graph, lambda: Simplifier(rewriting), "collapse" not in options.disabled
            )
        graph = checked(expanded, "expanding gradients")
    simplified = rebuild(
        lambda *inputs: evaluate(graph, inputs), types, Simplifier(rewriting, final=True)
    )
    graph = checked(simplified, "simplifying")
    if "tiles" not in options.disabled and has_fixed_shapes(graph):
        tiled, tile_account = cut_row_tiles(graph, hoist="hoist" not in options.disabled)
        graph, account = checked(tiled, "cutting row tiles"), [*account, *tile_account]
    return Optimised(graph, as_decisions(account), len(graph.outputs) - results)


def has_fixed_shapes(graph: Graph) -> bool:
    """False if a size depends on data, as that of `nonzero` does."""
    return all(is_concrete(out.shape) for node in graph.nodes for out in node.outputs)
